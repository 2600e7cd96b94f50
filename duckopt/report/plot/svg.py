"""Shapes as SVG. It uses no style sheet, so it looks the same inside any page."""

from html import escape

from duckopt.report.plot.shapes import FONTS, PAPER, Box, Group, Line, Shape, Text

FONT_FAMILY = ", ".join([*FONTS, "sans-serif"])


def document(picture: Group, title: str) -> str:
    """A whole image."""
    width, height = round(picture.width), round(picture.height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{FONT_FAMILY}" role="img" '
        f'aria-label="{escape(title)}">'
        f"{element(Box(0, 0, width, height, PAPER))}{element(picture)}</svg>"
    )


def element(shape: Shape) -> str:
    """One shape."""
    if isinstance(shape, Text):
        return _text(shape)
    if isinstance(shape, Line):
        return _line(shape)
    if isinstance(shape, Group):
        inner = "".join(map(element, shape.shapes))
        moved = f'<g transform="translate({shape.x:.1f} {shape.y:.1f})">{inner}</g>'
        return moved if shape.x or shape.y else inner
    more = f' stroke="{shape.stroke}"' if shape.stroke else ""
    more += f' rx="{shape.radius:g}"' if shape.radius else ""
    return (
        f'<rect x="{shape.x:.1f}" y="{shape.y:.1f}" width="{shape.width:.1f}" '
        f'height="{shape.height:.1f}" fill="{shape.fill}"{more}/>'
    )


def _text(text: Text) -> str:
    more = ' font-weight="bold"' if text.is_bold else ""
    more += f' text-anchor="{text.anchor}"' if text.anchor != "start" else ""
    tip = f"<title>{escape(text.full)}</title>" if text.full else ""
    return (
        f'<text x="{text.x:.1f}" y="{text.y:.1f}" font-size="{text.size:g}" '
        f'fill="{text.colour}"{more}>{escape(text.text)}{tip}</text>'
    )


def _line(line: Line) -> str:
    first, *rest = (f"{x:.1f} {y:.1f}" for x, y in line.points)
    dashes = ' stroke-dasharray="3 3"' if line.is_dashed else ""
    return (
        f'<path d="M{first}{"C" if line.is_curve else "L"}{" ".join(rest)}" fill="none" '
        f'stroke="{line.colour}" stroke-width="{line.width:.1f}" stroke-linejoin="round"{dashes}/>'
    )
