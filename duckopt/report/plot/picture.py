"""A finished picture, and the formats that it can take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duckopt.errors import DuckoptError
from duckopt.files import PathLike, replacing, write_text
from duckopt.report.phrases import printable
from duckopt.report.plot import svg
from duckopt.report.plot.shapes import Group
from duckopt.report.terminal import for_stdout

FORMATS = ("svg", "png", "pdf")


@dataclass(frozen=True, repr=False)
class Picture:
    """A notebook shows it inline."""

    title: str
    shapes: Group

    def to_svg(self) -> str:
        """The text of an SVG image."""
        return svg.document(self.shapes, printable(self.title))

    def to_figure(self) -> Any:
        """A Matplotlib figure."""
        from duckopt.report.plot import raster

        return raster.figure_of(self.shapes)

    def save(self, path: PathLike, format: str | None = None) -> None:
        """Write SVG, PNG or PDF: by default, what the name ends in."""
        kind = format or Path(path).suffix.lower().removeprefix(".")
        if kind not in FORMATS:
            raise DuckoptError(f"Cannot write {path}: a picture is an .svg, .png or .pdf file.")
        if kind == "svg":
            write_text(path, self.to_svg() + "\n")
            return
        from duckopt.report.plot import raster

        with replacing(path) as temporary:
            raster.save(self.shapes, temporary, kind)

    def saved(self, path: PathLike | None) -> "Picture":
        """The picture, after saving it if there is a path."""
        if path is not None:
            self.save(path)
        return self

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __repr__(self) -> str:
        return for_stdout(f"<Picture: {printable(self.title)}>")
