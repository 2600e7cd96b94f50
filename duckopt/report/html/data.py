"""What the page's scripts know about a tree."""

import json
from functools import partial
from typing import Any

import msgspec

from duckopt.model.heads import CURVE_ERRORS
from duckopt.model.model import Model
from duckopt.model.schema import Feature
from duckopt.model.splits import surrogates_of
from duckopt.predict.conditions import Wording, steps_to
from duckopt.report.nodes import exposure_values, formulas_of, observed_values, output_values
from duckopt.report.phrases import figure, formula_text, level_text, percent, printable, split_text
from duckopt.report.plot.diagram import GAP_ACROSS, GAP_DOWN, Diagram, depth_for

# A larger tree opens with its deepest splits collapsed.
_OPEN_LEAVES = 64
_MOST_STATISTICS = 16


def script_data(diagram: Diagram) -> str:
    """JSON that can stand inside a script element."""
    model, wording = diagram.model, Wording(diagram.model.features)
    nodes = [
        {
            "split": _exact(msgspec.to_builtins(node.split)),
            "upper": node.upper,
            "depth": diagram.depths[index],
            "test": diagram.test(index)[:2],
            "result": diagram.result(index)[:2],
            "ribbon": [diagram.ribbon_colour(index), round(diagram.thickness(index), 1)],
            "branch": printable(str(diagram.branches[index])),
            "conditions": list(map(printable, wording.conditions(steps))),
            "statistics": statistics,
        }
        for index, (node, steps, statistics) in enumerate(
            zip(diagram.tree.nodes, steps_to(diagram.tree), _statistics(model), strict=True)
        )
    ]
    data = {
        "nodes": nodes,
        "features": {index: _feature(model.features[index]) for index in model.used_features()},
        "lefts": [diagram.left(depth) for depth in range(len(diagram.widths) + 1)],
        "gaps": [GAP_ACROSS, GAP_DOWN],
        "isTall": diagram.is_tall(diagram.tree.depth()),
        "openDepth": depth_for(diagram.tree, _OPEN_LEAVES),
    }
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _exact(value: Any) -> Any:
    """Whole numbers that a JavaScript number would round become text for a BigInt."""
    if isinstance(value, dict):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_exact, value))
    return {"digits": str(value)} if isinstance(value, int) and abs(value) > 2**53 else value


def _feature(feature: Feature) -> dict[str, Any]:
    return {
        "name": printable(feature.name),
        "type": feature.type,
        "isListed": feature.scale != "numeric",
        "levels": _exact(feature.levels),
        "labels": [printable(level_text(level)) for level in feature.levels],
        "refusesMissing": feature.refuses_missing,
        "refusesUnknown": feature.refuses_unknown,
    }


def _statistics(model: Model) -> list[list[tuple[str, str]]]:
    """Per node, its counts and outputs by name."""
    nodes = list(model.trees[0].nodes)
    values, root = output_values(model, nodes), nodes[0]
    observed, exposures = observed_values(model, nodes), exposure_values(model, nodes)
    is_weighted = abs(root.weight - root.n_rows) > 1e-6 * root.n_rows
    by_node = []
    for index, node in enumerate(nodes):
        statistics = [("rows", f"{node.n_rows:,} ({percent(node.n_rows / max(root.n_rows, 1))})")]
        statistics += [("weight", figure(node.weight))] * (is_weighted and not exposures)
        statistics += [(name, figure(round(own[index], 6))) for name, own in exposures.items()]
        for name, position, score in model.columns()[:_MOST_STATISTICS]:
            head = model.heads[position]
            if score is None:
                statistics.append((name, level_text(head.labels[node.choices[position]])))
                continue
            text = percent if head.is_classification else partial(figure, digits=5)
            if name in observed:
                statistics.append((name, text(values[name][index])))
            value = observed.get(name, values[name])[index]
            is_counted = head.is_classification and not is_weighted
            count = f"{round(value * node.n_rows):,} · " if is_counted else ""
            statistics.append(("observed" if name in observed else name, count + text(value)))
        for name, numbers in (node.details or {}).items():
            if len(numbers) <= _MOST_STATISTICS and name not in ("mean", "observed", CURVE_ERRORS):
                statistics.append(
                    (name, ", ".join("none" if n is None else figure(n) for n in numbers))
                )
        for one in surrogates_of(node.split) if node.split else ():
            agreement = f"agrees on {percent(one.agreement)}"
            statistics.append(("surrogate", f"{split_text(model, one.split)}, {agreement}"))
        for position in range(len(model.heads)):
            statistics += [
                (f"{f.name} =", formula_text(f)) for f in formulas_of(model, node, position)
            ]
        by_node.append([(printable(name), printable(text)) for name, text in statistics])
    return by_node
