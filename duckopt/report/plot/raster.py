"""Shapes as a Matplotlib figure, for PNG and PDF."""

import math
from pathlib import Path
from typing import Any

from duckopt.errors import DuckoptError
from duckopt.report.plot.shapes import FONTS, PAPER, Box, Group, Line, Shape, Text, text_width

try:
    import matplotlib
    from matplotlib import font_manager, patches, path, textpath
    from matplotlib.figure import Figure
except ImportError:
    raise DuckoptError('PNG and PDF need Matplotlib: pip install "duckopt[plot]".') from None

# A unit of the picture is a point of the figure.
_POINTS = 72
_SHARPNESS, _LONGEST_SIDE, _MOST_PIXELS = 2, 2**16 - 1, 10**8
_SAMPLE = "The quick_brown fox 0.125, 97%"


def figure_of(picture: Group) -> Any:
    """A figure that pyplot does not track."""
    figure = Figure((picture.width / _POINTS, picture.height / _POINTS), facecolor=PAPER)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, picture.width), ylim=(picture.height, 0))
    axes.set_axis_off()
    _Painter(axes).paint(picture, 0, 0)
    return figure


def save(picture: Group, target: Path, kind: str) -> None:
    """Write a PNG or PDF file, less sharply if it would be too large to open."""
    scale = min(
        _SHARPNESS,
        _LONGEST_SIDE / max(picture.width, picture.height),
        math.sqrt(_MOST_PIXELS / (picture.width * picture.height)),
    )
    figure_of(picture).savefig(target, format=kind, dpi=_POINTS * scale)


class _Painter:
    def __init__(self, axes: Any) -> None:
        self._axes = axes
        with matplotlib.rc_context({"font.sans-serif": [*FONTS, "DejaVu Sans"]}):
            self._font = font_manager.get_font(font_manager.findfont("sans")).family_name
        # Boxes were sized for Helvetica, so a wider font is drawn smaller.
        font = font_manager.FontProperties(family=[self._font], size=100)
        drawn = textpath.text_to_path.get_text_width_height_descent(_SAMPLE, font, False)[0]
        self._shrink = min(1, text_width(_SAMPLE, 100) / drawn)

    def paint(self, shape: Shape, x: float, y: float) -> None:
        if isinstance(shape, Group):
            for part in shape.shapes:
                self.paint(part, x + shape.x, y + shape.y)
        elif isinstance(shape, Text):
            self._text(shape, x + shape.x, y + shape.y)
        else:
            patch = _line(shape, x, y) if isinstance(shape, Line) else _box(shape, x, y)
            self._axes.add_artist(patch)

    def _text(self, text: Text, x: float, y: float) -> None:
        self._axes.text(
            x,
            y,
            text.text,
            color=text.colour,
            family=[self._font, "DejaVu Sans"],
            size=text.size * self._shrink,
            weight="bold" if text.is_bold else "normal",
            ha={"start": "left", "middle": "center", "end": "right"}[text.anchor],
            parse_math=False,
            usetex=False,
        )


def _box(box: Box, x: float, y: float) -> Any:
    return patches.FancyBboxPatch(
        (x + box.x, y + box.y),
        box.width,
        box.height,
        patches.BoxStyle.Round(pad=0, rounding_size=box.radius),
        facecolor=box.fill,
        edgecolor=box.stroke or "none",
        linewidth=1 if box.stroke else 0,
    )


def _line(line: Line, x: float, y: float) -> Any:
    step = path.Path.CURVE4 if line.is_curve else path.Path.LINETO
    codes = [path.Path.MOVETO] + [step] * (len(line.points) - 1)
    return patches.PathPatch(
        path.Path([(x + own_x, y + own_y) for own_x, own_y in line.points], codes),
        fill=False,
        edgecolor=line.colour,
        linewidth=line.width,
        linestyle=(0, (3, 3)) if line.is_dashed else "solid",
        capstyle="butt",
        joinstyle="round",
    )
