"""HTML in which text is always escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from duckopt.report.phrases import printable
from duckopt.report.text import TextColumn


class Markup(str):
    """HTML that is safe as it stands."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """An element. `class_` and `data_x` stand for `class` and `data-x`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{joined(children)}</{name}>")


def joined(parts: Iterable[str]) -> Markup:
    """Markup and text, one after another."""
    return Markup("".join(one if isinstance(one, Markup) else escape(one) for one in parts))


def table(columns: Sequence[TextColumn], **attributes: str) -> Markup:
    """A table that scrolls sideways if it has to."""
    kinds = [{"class_": "number"} if column.is_number else {} for column in columns]

    def row(cell_tag: str, cells: Iterable[str]) -> Markup:
        texts = (one if isinstance(one, Markup) else printable(one) for one in cells)
        return tag("tr", *(tag(cell_tag, t, **kind) for t, kind in zip(texts, kinds, strict=True)))

    head = tag("thead", row("th", (column.title for column in columns)))
    body = [row("td", cells) for cells in zip(*(column.cells for column in columns), strict=True)]
    return tag("div", tag("table", head, tag("tbody", *body), **attributes), class_="scrolls")
