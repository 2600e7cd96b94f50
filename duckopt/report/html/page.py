"""The sections of the page."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import TYPE_CHECKING

from duckopt.model.model import Model
from duckopt.predict.conditions import Wording, steps_to
from duckopt.predict.node_predictions import observed
from duckopt.predict.reasons.attribution import main_columns
from duckopt.report.html.data import script_data
from duckopt.report.html.markup import Markup, joined, table, tag
from duckopt.report.nodes import member
from duckopt.report.phrases import figure, level_text, percent, printable
from duckopt.report.plot import charts, svg
from duckopt.report.plot.diagram import Diagram, heading
from duckopt.report.summary import summary_lines, weighting
from duckopt.report.text import TextColumn, prediction_columns

if TYPE_CHECKING:
    from duckopt.metrics.base import Metrics
    from duckopt.metrics.intervals import Interval
    from duckopt.metrics.roc import Roc
    from duckopt.report.holdout import Holdout

_SCRIPTS = ("routing.js", "tree.js", "questions.js", "print.js", "page.js")
_LEGEND_WIDTH = 640
_ONE_OF_MANY = "The model combines all its trees. The picture, case and rules show only this one."


@dataclass(frozen=True)
class Report:
    """What a page shows. `holdout`, `metrics` and `rocs` come from labelled rows, if any."""

    model: Model
    tree: int
    title: str | None
    # None if the model is too large for a page to hold its SQL.
    sql: str | None
    holdout: "Holdout | None" = None
    metrics: Sequence[tuple[str, float]] = ()
    rocs: Sequence["Roc"] = ()
    # What to add to a heading of held-out figures: see `weighting`.
    weighting: str = ""
    is_grouped: bool = False

    def measured(self, metrics: "Metrics") -> "Report":
        """The report with the figures of held-out rows."""
        from duckopt.metrics.roc import roc_curves
        from duckopt.report.holdout import measure_holdout

        model, rows = self.model, metrics.unscored
        figures = {"n_rows": rows.n_rows, **metrics.report()}
        # There is an AUC exactly when the rows hold more than one class.
        has_roc = figures.get("auc", -1) >= 0
        return replace(
            self,
            holdout=None if model.is_ensemble else measure_holdout(model, metrics, 0.95),
            metrics=list(figures.items()),
            rocs=roc_curves(model, metrics, None, None) if has_roc else (),
            weighting=weighting(model, rows.weight is not None),
            is_grouped=rows.group is not None,
        )


def page_html(report: Report) -> str:
    """The whole document. Its policy lets it run its own script, and fetch nothing."""
    model, diagram = report.model, Diagram(member(report.model, report.tree))
    title = printable(report.title or heading(model, report.tree)[0])
    script = "".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    summary = [tag("p", printable(line)) for line in summary_lines(model)]
    body = [
        tag("header", tag("h1", title), *summary),
        _explorer(report, diagram),
        _section("Rules", *_rules(report, diagram.model)),
        _metrics(report),
        tag("div", *_charts(report), class_="panels"),
        _section("Parameters", _parameters(model)),
        _section("SQL", *_sql(report.sql)),
        tag("script", Markup(script_data(diagram)), type="application/json", id="model"),
        tag("script", Markup(script)),
    ]
    top = tag("head", head, tag("title", title), tag("style", Markup(_asset("page.css"))))
    return "<!doctype html>\n" + tag("html", top, tag("body", *body), lang="en")


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _section(title: str, *parts: str) -> Markup:
    return tag("section", tag("h2", title), *parts, id=title.lower())


def _button(name: str, text: str, hint: str = "") -> Markup:
    return tag("button", text, type="button", id=name, **({"aria_label": hint} if hint else {}))


def _explorer(report: Report, diagram: Diagram) -> Markup:
    """The tree with its cards not yet placed, the chosen node, and the questionnaire."""
    cards = [
        tag("g", Markup(svg.element(draw(node))), class_=kind, data_node=str(node))
        for node in range(len(diagram.tree.nodes))
        for kind, draw in (("test", diagram.test), ("result", diagram.result))
    ]
    layers = tag("g", id="ribbons"), tag("g", *cards, id="cards")
    buttons = [
        _button("fewer", "Fewer levels"),
        _button("more", "More levels"),
        _button("zoom-out", "\N{MINUS SIGN}", "Zoom out"),
        _button("zoom-in", "+", "Zoom in"),
        _button("fit", "Fit"),
    ]
    count = len(report.model.trees)
    name = f"Tree {report.tree} of {count:,}" if report.model.is_ensemble else "Tree"
    tree = tag(
        "section",
        tag("div", tag("h2", name), tag("nav", *buttons), class_="bar"),
        tag("div", Markup(svg.document(diagram.legend(_LEGEND_WIDTH, []), "Key")), id="key"),
        *([tag("p", _ONE_OF_MANY, class_="note")] if report.model.is_ensemble else []),
        tag("noscript", "The picture needs JavaScript. The rules below say the same."),
        tag("div", tag("svg", *layers, id="picture", font_family=svg.FONT_FAMILY), id="viewport"),
        tag("div", id="sheets"),
        id="tree",
    )
    case = tag(
        "section",
        tag("div", tag("h2", "Try a case"), _button("restart", "Start again"), class_="bar"),
        tag("div", id="questions"),
        tag("div", id="outcome", aria_live="polite"),
    )
    return tag("div", tree, tag("aside", case, tag("section", id="node")), id="explorer")


def _rules(report: Report, model: Model) -> list[Markup]:
    tree, wording = model.trees[0], Wording(model.features)
    leaves, paths = tree.leaves(), steps_to(tree)
    rules = [
        joined(tag("span", printable(one), class_="condition") for one in wording.conditions(path))
        for path in map(paths.__getitem__, leaves)
    ]
    links = [tag("a", str(leaf), href="#tree", data_node=str(leaf)) for leaf in leaves]
    columns = [
        TextColumn("leaf", links),
        TextColumn("all of these hold", rules, is_number=False),
        TextColumn("rows", [f"{tree.nodes[leaf].n_rows:,}" for leaf in leaves]),
        *prediction_columns(model, leaves),
    ]
    if report.holdout is None:
        return [table(columns)]
    note = f"Held-out figures{report.weighting}, with 95% confidence intervals"
    note += " in which a group of rows counts as one unit." if report.is_grouped else "."
    return [table(columns + _held_out(model, report.holdout)), tag("p", note, class_="note")]


def _held_out(model: Model, holdout: "Holdout") -> list[TextColumn]:
    """Per head, the figure that each leaf predicts."""
    tree = model.trees[0]
    leaves = tree.leaves()
    columns = [TextColumn("held-out rows", [f"{holdout.n_rows.get(one, 0):,}" for one in leaves])]
    for index, head in enumerate(model.heads):
        main, cells = main_columns(model, index), []
        for leaf in leaves:
            name = main[tree.nodes[leaf].choices[index] if len(main) > 1 else 0].name
            cells.append(_interval(holdout.intervals[name].get(leaf), head.is_classification))
        title = main[0].name.removeprefix("predicted_")
        if head.is_classification:
            is_binary = len(head.labels) == 2
            title = (
                f"P({level_text(head.labels[head.main_scores()[0]])})"
                if is_binary
                else "share of its class"
            )
        elif head.labels:
            title = "outcome"
        columns.append(TextColumn(f"held-out {title}", cells))
    return columns


def _interval(interval: "Interval | None", is_share: bool) -> str:
    if interval is None or math.isnan(interval.value):
        return ""
    value, low, high = (
        "" if math.isnan(n) else (percent if is_share else figure)(n) for n in interval
    )
    return joined([value, tag("small", f"{low} to {high}")]) if low else value


def _metrics(report: Report) -> Markup:
    column = report.model.summary.weight_column
    training = "Training rows" + f", weighted by {column}" * (column is not None)
    parts = [_figures(training, _training_figures(report.model))]
    parts += (
        [_figures(f"Held-out rows{report.weighting}", report.metrics)] if report.metrics else []
    )
    return _section("Metrics", *parts)


def _figures(title: str, figures: Sequence[tuple[str, float]]) -> Markup:
    tiles = [
        tag("div", tag("dt", printable(name)), tag("dd", figure(value)))
        for name, value in figures
        if not math.isnan(value)
    ]
    return joined([tag("h3", printable(title)), tag("dl", *tiles)])


def _training_figures(model: Model) -> list[tuple[str, float]]:
    """Those that the model itself holds."""
    tree, summary = model.trees[0], model.summary
    figures: list[tuple[str, float]] = [("n_rows", summary.n_rows)]
    figures.append(("objective", summary.objective))
    figures += [
        (name, one[0]) for name, one in (summary.curves or {}).items() if name == "oob_score"
    ]
    leaves = [tree.nodes[leaf] for leaf in tree.leaves()]
    if not model.is_ensemble and (whole := tree.nodes[0].loss) > 0:
        figures.append(("share of loss saved", 1 - sum(leaf.loss for leaf in leaves) / whole))
    for index, head in enumerate(model.heads if model.is_lookup else ()):
        if head.is_classification and tree.nodes[0].weight > 0:
            by_leaf = [(leaf.weight, *observed(model, leaf)[index]) for leaf in leaves]
            right = sum(weight * shares[choice] for weight, shares, choice in by_leaf)
            name = "accuracy" + f" for {head.target}" * (len(model.heads) > 1)
            figures.append((name, right / tree.nodes[0].weight))
    return figures


def _charts(report: Report) -> list[Markup]:
    model = report.model
    pictures = [
        charts.importance_chart(model),
        charts.roc_chart(report.rocs) if report.rocs else None,
        charts.learning_chart(model),
        charts.tuning_chart(model),
    ]
    return [tag("figure", Markup(picture.to_svg())) for picture in pictures if picture]


def _parameters(model: Model) -> Markup:
    pairs = [
        tag("div", tag("dt", name), tag("dd", printable(json.dumps(value, ensure_ascii=False))))
        for name, value in sorted(model.parameters.items())
        if value is not None
    ]
    unset = ", ".join(sorted(name for name, value in model.parameters.items() if value is None))
    return joined([tag("dl", *pairs), tag("p", f"Not set: {unset}." * bool(unset), class_="note")])


def _sql(sql: str | None) -> list[Markup]:
    if sql is None:
        command = tag("code", "duckopt export model.json --format sql")
        return [tag("p", "This model is too large for the page to hold its SQL. Run ", command)]
    return [_button("copy", "Copy"), tag("pre", sql, id="query", tabindex="0")]
