"""Charts of a fit: the ROC, tuning and learning curves, and importance."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from duckopt.model.model import Model
from duckopt.report.phrases import percent, printable
from duckopt.report.plot.picture import Picture
from duckopt.report.plot.shapes import (
    EDGE,
    FAINT,
    MUTED,
    Box,
    Group,
    Line,
    Shape,
    Text,
    dot,
    fitted,
    label_colour,
    text_width,
)
from duckopt.report.text import ranked_importances

if TYPE_CHECKING:
    from duckopt.metrics.roc import Roc

_WIDTH, _LEFT, _TOP, _PLOT_WIDTH, _PLOT_HEIGHT = 420, 58, 58, 340, 240
_MOST_SERIES, _MOST_FEATURES = 12, 15


class Series(NamedTuple):
    """A line in a chart. One with no name is a guide."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float]


class Axis(NamedTuple):
    """A range with round ticks."""

    title: str
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    @classmethod
    def around(cls, title: str, values: Sequence[float], least_step: float = 0) -> "Axis":
        """The shortest round range that holds the values."""
        low, high = min(values), max(values)
        spread = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1
        unit = 10 ** math.floor(math.log10(spread / 6))
        step = max(next(n * unit for n in (1, 2, 5, 10) if n * unit >= spread / 6), least_step)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        ticks = [count * step for count in range(first, max(last, first + 1) + 1)]
        return cls(title, ticks[0], ticks[-1], ticks)

    @classmethod
    def logarithmic(cls, title: str, values: Sequence[float]) -> "Axis":
        """Whole powers of ten around the positive values. Zero stands at the lower end."""
        powers = [math.log10(value) for value in values if value > 0] or [0.0]
        first, last = max(math.ceil(min(powers)) - 1, -7), math.floor(max(powers)) + 1
        ticks = [10.0**power for power in range(min(first, last - 1), last + 1)]
        return cls(title, ticks[0], ticks[-1], ticks, is_log=True)

    def share(self, value: float) -> float:
        """How far along the axis a value lies."""
        value = min(max(value, self.low), self.high)
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _chart(
    title: str, x_axis: Axis, y_axis: Axis, series: Sequence[Series], note: str = ""
) -> Group:
    def x_of(value: float) -> float:
        return _LEFT + _PLOT_WIDTH * x_axis.share(value)

    def y_of(value: float) -> float:
        return _TOP + _PLOT_HEIGHT * (1 - y_axis.share(value))

    bottom, right = _TOP + _PLOT_HEIGHT, _LEFT + _PLOT_WIDTH
    shapes: list[Shape] = [
        fitted(Text(16, 24, title, 14, is_bold=True), _WIDTH - 32),
        Text(16, _TOP - 14, y_axis.title, 11, MUTED),
        Text(right, _TOP - 14, note, 11, MUTED, anchor="end"),
        Text(right, bottom + 33, x_axis.title, 11, MUTED, anchor="end"),
    ]
    for tick in y_axis.ticks:
        shapes.append(Line([(_LEFT, y_of(tick)), (right, y_of(tick))], FAINT))
        shapes.append(Text(_LEFT - 7, y_of(tick) + 4, f"{tick:.6g}", 10.5, MUTED, anchor="end"))
    for tick in x_axis.ticks:
        shapes.append(Line([(x_of(tick), _TOP), (x_of(tick), bottom)], FAINT))
        shapes.append(Text(x_of(tick), bottom + 16, f"{tick:.6g}", 10.5, MUTED, anchor="middle"))
    named, y = [one for one in series if one.name], bottom + 18.0
    for one in series:
        exact = ((x_of(x), y_of(y)) for x, y in zip(one.xs, one.ys, strict=True))
        points = list(dict.fromkeys((round(2 * x) / 2, round(2 * y) / 2) for x, y in exact))
        if not one.name:
            shapes.append(Line(points, MUTED, is_dashed=True))
            continue
        colour, y = label_colour(named.index(one)), y + 16
        shapes += [dot(*point, colour, 3) for point in points if len(points) <= 16]
        shapes += [Line(points, colour, 2)] * (len(points) > 1)
        shapes += [dot(_LEFT + 4, y - 4, colour), fitted(Text(_LEFT + 13, y, one.name, 11), 240)]
    return Group(_WIDTH, max(y, bottom + 34) + 14, shapes)


def roc_chart(curves: Sequence["Roc"]) -> Picture:
    """A line per class, and the diagonal of chance."""
    series = [
        Series(f"AUC {one.auc:.3f}: {one.label}", *(rates.tolist() for rates in one[2:]))
        for one in curves[:_MOST_SERIES]
    ]
    axes = [Axis.around(f"{kind} positive rate", [0, 1]) for kind in ("False", "True")]
    lines = [Series("", [0, 1], [0, 1]), *series]
    return Picture("ROC curve", _chart("ROC curve", axes[0], axes[1], lines))


def _finite(name: str, xs: Sequence[float], ys: Sequence[float]) -> Series:
    pairs = sorted(pair for pair in zip(xs, ys, strict=True) if all(map(math.isfinite, pair)))
    return Series(name, [x for x, _ in pairs], [y for _, y in pairs])


def tuning_chart(model: Model) -> Picture | None:
    """The validation loss by cp and by depth, where each was tuned, with the chosen value."""
    summary, curves, panels = model.summary, model.summary.curves or {}, []
    for key, losses, chosen in (
        ("cp", "validation_loss", summary.cp),
        ("depth", "depth_validation_loss", summary.max_depth or 0),
    ):
        curve = _finite("validation", curves.get(key, ()), curves[losses] if key in curves else ())
        if curve.xs:
            xs, y_axis = [*curve.xs, chosen], Axis.around("Loss", curve.ys)
            x_axis = Axis.logarithmic(key, xs) if key == "cp" else Axis.around(key, xs, 1)
            series = [Series("", [chosen] * 2, [y_axis.low, y_axis.high]), curve]
            panels.append(
                _chart(f"Tuning of {key}", x_axis, y_axis, series, f"chosen: {chosen:.3g}")
            )
    if not panels:
        return None
    placed = [panel.at(_WIDTH * index, 0) for index, panel in enumerate(panels)]
    return Picture("Tuning curve", Group(_WIDTH * len(panels), panels[0].height, placed))


def learning_chart(model: Model) -> Picture | None:
    """A boosted model's loss after each round."""
    curves = model.summary.curves or {}
    if not curves.get("train_loss"):
        return None
    series = [
        _finite(name, range(1, len(curves[key]) + 1), curves[key])
        for name, key in (("training", "train_loss"), ("validation", "validation_loss"))
        if curves.get(key)
    ]
    x_axis = Axis.around("Round", [0, *series[0].xs], 1)
    y_axis = Axis.around("Loss", [loss for one in series for loss in one.ys])
    return Picture("Learning curve", _chart("Learning curve", x_axis, y_axis, series))


def importance_chart(model: Model) -> Picture:
    """A bar for each of the features that lower the loss most."""
    ranked = ranked_importances(model)
    shapes: list[Shape] = [Text(16, 24, "Importance", 14, is_bold=True)]
    widths = [text_width(printable(name), 11.5) for name, _ in ranked[:_MOST_FEATURES]]
    y, room = 30, min(max(widths, default=0), 320)
    left = room + 24
    for name, share in ranked[:_MOST_FEATURES]:
        y, length = y + 22, 190 * share / ranked[0][1]
        shapes += [
            fitted(Text(left - 8, y, name, 11.5, anchor="end"), room),
            Box(left, y - 11, length, 14, label_colour(0)),
            Text(left + 6 + length, y, percent(share), 11, MUTED),
        ]
    shapes.append(Line([(left, 36), (left, y + 8)], EDGE))
    hidden = len(ranked) - _MOST_FEATURES
    if hidden > 0 or not ranked:
        y += 22
        shapes.append(Text(16, y, f"and {hidden:,} more" if ranked else "No splits", 11, MUTED))
    return Picture("Importance", Group(left + 250, y + 20, shapes))
