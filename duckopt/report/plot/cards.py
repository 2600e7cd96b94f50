"""The cards of a tree: the test that leads to a node, and what the node predicts."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from duckopt.model.heads import Curve, Head
from duckopt.model.model import Model
from duckopt.predict.node_predictions import predictions
from duckopt.report.nodes import Formula, formulas_of
from duckopt.report.phrases import (
    MISSING_MARK,
    TIMES,
    Branch,
    counted,
    figure,
    flowed,
    formula_terms,
    level_text,
    number_format,
    percent,
    printable,
)
from duckopt.report.plot.shapes import (
    EDGE,
    FAINT,
    INK,
    MUTED,
    PAPER,
    Box,
    Group,
    Line,
    Shape,
    Text,
    dot,
    fitted,
    label_colour,
    ramp_colour,
    text_width,
    tint,
    wrap,
)

_PAD, _LINE, _CORNER = 9, 14, 6
_WIDEST_TEST = 176
_RESULT_WIDTH = 264
_INNER = _RESULT_WIDTH - 2 * _PAD
_MOST_BARS, _MOST_TERMS = 6, 8
_SIGNS = {"<=": "≤", "<>": "≠"}


def test_text(branch: Branch) -> str:
    """A branch's test, with mathematical symbols."""
    sign, gap, rest = branch.test.partition(" ")
    return _SIGNS.get(sign, sign) + gap + rest + f" {MISSING_MARK}" * branch.takes_missing


class Cards:
    """Draws the nodes of a single tree. Every card of one tree uses the same scales."""

    def __init__(self, model: Model) -> None:
        self.model, self._nodes = model, model.trees[0].nodes
        self._predictions = [predictions(model, node) for node in self._nodes]
        self._ranges, self._formats = [], list[Callable[[float], str]]()
        for index, head in enumerate(model.heads):
            width = len(head.labels) or 1
            values = [one for own in self._predictions for one in own[index].scores[:width]]
            self._ranges.append((min(values), max(values)))
            self._formats.append(number_format(values))

    def colour(self, node: int, head: int = 0) -> str:
        """That of the node's class or treatment, or of its place among the tree's numbers."""
        scores, choice = self._predictions[node][head]
        if self.model.heads[head].labels:
            return label_colour(choice)
        (low, high), middle = self._ranges[head], self._predictions[0][head].scores[0]
        reach = high - middle if scores[0] > middle else middle - low
        return ramp_colour(0.5 + (scores[0] - middle) / (2 * reach) if reach else 0.5)

    def test_width(self, node: int, branch: Branch) -> float:
        """The width that a node's test needs."""
        subject = max(text_width(printable(one), 11.5) for one in branch.terms or [branch.subject])
        test = text_width(printable(test_text(branch)), 12.5, True) + self._count_room(node)
        return min(max(subject, test, 50), _WIDEST_TEST) + 2 * _PAD

    def _count_room(self, node: int) -> float:
        return text_width(f"{self._nodes[node].n_rows:,}", 10.5) + 12

    def test(self, node: int, branch: Branch, width: float) -> Group:
        """The condition that leads to a node, with its rows and a strip of what they hold."""
        room, shapes, y = width - 2 * _PAD, list[Shape](), 2.0
        for line in _subject_lines(branch, room):
            y += _LINE
            shapes.append(fitted(Text(_PAD, y, line, 11.5, MUTED), room))
        count = f"{self._nodes[node].n_rows:,}"
        tests = wrap(test_text(branch), room, 12.5, True, 4) or [count]
        if tests[-1] == MISSING_MARK:
            tests = wrap(test_text(branch), room - 20, 12.5, True, 4)
        for line in tests:
            y += _LINE + 1
            shapes.append(fitted(Text(_PAD, y, line, 12.5, is_bold=True), room))
        if node:
            is_full = text_width(tests[-1], 12.5, True) + self._count_room(node) > room + 0.01
            y += _LINE * is_full
            shapes.append(Text(width - _PAD, y, count, 10.5, MUTED, anchor="end"))
        shapes += self._strip(node, 0, Box(_PAD, y + 5, room, 3, FAINT))
        return Group(width, y + 13, [Box(0, 0, width, y + 13, PAPER, EDGE, _CORNER), *shapes])

    def _strip(self, node: int, head: int, track: Box) -> list[Shape]:
        """A bar of the classes' shares, or from the number of all rows to the node's."""
        kind, scores = self.model.heads[head], self._predictions[node][head].scores
        if kind.labels and not kind.is_classification:
            return [track._replace(fill=self.colour(node, head))]
        if not kind.labels:
            root = self._predictions[0][head].scores[0]
            start, end = (
                track.x + track.width * self._place(head, one) for one in (root, scores[0])
            )
            bar = track._replace(
                x=min(start, end), width=abs(end - start), fill=self.colour(node, head)
            )
            return [track, bar, Box(start - 0.5, track.y - 1, 1, track.height + 2, MUTED)]
        parts, x = list[Shape]([track]), track.x
        for position, share in enumerate(scores):
            if share * track.width > 0.1:
                colour = label_colour(position)
                parts.append(track._replace(x=x, width=share * track.width, fill=colour))
            x += share * track.width
        return parts

    def _place(self, head: int, value: float) -> float:
        low, high = self._ranges[head]
        return (value - low) / (high - low) if high > low else 0.5

    def result(self, node: int) -> Group:
        """What a node predicts. For a split, that covers all the leaves below it."""
        own, colour = self._nodes[node], self.colour(node)
        name = f"{'leaf' if own.split is None else 'node'} {node}"
        note = f"{counted(own.n_rows, 'row')} · {name}"
        shapes: list[Shape] = [Text(_RESULT_WIDTH - _PAD, 18, note, 10.5, MUTED, anchor="end")]
        is_alone = len(self.model.heads) == 1
        y, room = (0.0, _INNER - text_width(note, 10.5) - 8) if is_alone else (20.0, _INNER)
        for head in range(len(self.model.heads)):
            for part in (self._headline(node, head, room), *self._figures(node, head)):
                shapes.append(part.at(_PAD, y))
                y += part.height
        fill, stroke = (tint(colour, 0.07), tint(colour, 0.6)) if is_alone else (PAPER, EDGE)
        frame = Box(0, 0, _RESULT_WIDTH, y + _PAD, fill, stroke, _CORNER)
        return Group(frame.width, frame.height, [frame, *shapes])

    def headline(self, node: int, head: int) -> tuple[str, str]:
        """A node's prediction, and a few words to go after it."""
        kind, (scores, choice) = self.model.heads[head], self._predictions[node][head]
        mean = "mean" if formulas_of(self.model, self._nodes[node], head) else ""
        if not kind.labels:
            return kind.value_prefix + self._formats[head](scores[0]), mean
        label = level_text(kind.labels[choice])
        if not kind.is_classification:
            return label, "on average" * bool(mean)
        return label, percent(scores[choice]) + " of rows" * bool(mean)

    def _headline(self, node: int, head: int, room: float) -> Group:
        (main, more), shapes, x = self.headline(node, head), list[Shape](), 0.0
        if len(self.model.heads) > 1:
            target = self.model.heads[head].target
            shapes.append(name := fitted(Text(0, 18, target, 11.5, MUTED), room / 2.2))
            x = text_width(name.text, 11.5) + 7
        shapes.append(dot(x + 4, 13.5, self.colour(node, head)))
        x += 13
        # A long label runs on below, where it has the card's whole width.
        first, *rest = wrap(main, room - x - text_width(more, 11.5) - 5, 13, True, 2) or [""]
        lines = [first, *wrap("".join(rest), _INNER - x - 45, 13, True, 2)]
        for row, line in enumerate(lines):
            y = 18 + 15 * row
            shapes.append(last := fitted(Text(x, y, line, 13, is_bold=True), _INNER - x - 45))
        shapes.append(Text(x + text_width(last.text, 13, True) + 5, y, more, 11.5, INK))
        return Group(_INNER, y + 7, shapes)

    def _figures(self, node: int, head: int) -> list[Group]:
        kind = self.model.heads[head]
        if kind.labels and not kind.is_classification:
            main = self._outcomes(node, head, kind)
        elif curve := kind.curve(self._predictions[node][head].scores):
            main = self._curve(node, head, curve)
        else:
            main = Group(_INNER, 8, self._strip(node, head, Box(0, 0, _INNER, 8, FAINT)))
        formulas = formulas_of(self.model, self._nodes[node], head)
        if len(formulas) == 1:
            return [main, _coefficients(formulas[0])]
        return [main, *map(_equation, formulas[:_MOST_BARS])]

    def _outcomes(self, node: int, head: int, kind: Head) -> Group:
        """A point per treatment on the tree's range of outcomes: the chosen and the next best."""
        scores, choice = self._predictions[node][head]
        sign, shapes = -1 if kind.maximize else 1, list[Shape]()
        ranked = sorted(range(len(scores)), key=lambda one: (one != choice, sign * scores[one]))
        shown = sorted(ranked[:_MOST_BARS])
        for row, one in enumerate(shown):
            y, is_chosen = 15 * row + 6, one == choice
            style = (11, INK if is_chosen else MUTED, is_chosen)
            colour = label_colour(one) if is_chosen else tint(label_colour(one), 0.55)
            shapes += [
                fitted(Text(0, y + 4, level_text(kind.labels[one]), *style), 88),
                Line([(96, y), (186, y)], EDGE),
                dot(96 + 90 * self._place(head, scores[one]), y, colour, 4.5 if is_chosen else 3.5),
                Text(_INNER, y + 4, self._formats[head](scores[one]), *style, anchor="end"),
            ]
        return Group(_INNER, 15 * len(shown) - 3, shapes)

    def _curve(self, node: int, head: int, curve: Curve) -> Group:
        """A node's curve over that of all rows, with its main outputs beside it."""
        kind, scores = self.model.heads[head], self._predictions[node][head].scores
        left, width, height = 27, 110, 48
        last = max(curve.times, default=0) or 1

        def steps(values: Sequence[float]) -> list[tuple[float, float]]:
            points = [(float(left), 0.0)]
            for time, (before, after) in zip(curve.times, pairwise(values), strict=True):
                x = left + width * time / last
                # Steps too small to see only make the file larger.
                if after != before and x - points[-1][0] + height * (1 - after) - points[-1][1] > 1:
                    points += [(x, points[-1][1]), (x, height * (1 - after))]
            return [*points, (left + width, height * (1 - values[-1]))]

        overall = kind.curve(self._predictions[0][head].scores) or curve
        shapes: list[Shape] = [
            Box(left, 0, width, height, PAPER, FAINT),
            Line(steps(overall.values), EDGE, 1.2),
            Line(steps(curve.values), self.colour(node), 2),
            Text(left - 4, 7, "100%", 9, MUTED, anchor="end"),
            Text(left - 4, height, "0%", 9, MUTED, anchor="end"),
            Text(left, height + 11, "0", 9, MUTED),
            Text(left + width, height + 11, figure(last, 3), 9, MUTED, anchor="end"),
        ]
        for row, (caption, time, score) in enumerate(curve.captions[:4]):
            name = caption if time is None else f"{caption} {figure(time)}"
            text = (
                percent(scores[score]) if kind.is_probability(score) else figure(scores[score], 3)
            )
            shapes.append(Text(left + width + 10, 9 + 14 * row, name, 10.5, MUTED))
            shapes.append(Text(_INNER, 9 + 14 * row, text, 10.5, anchor="end"))
        return Group(_INNER, height + 10, shapes)


def _subject_lines(branch: Branch, room: float) -> Sequence[str]:
    """A name, or a hyperplane with a line for each of its terms."""
    if not branch.terms:
        return wrap(branch.subject, room, 11.5, False, 3)
    lines = [
        line for term in branch.terms[:_MOST_TERMS] for line in wrap(term, room, 11.5, False, 2)
    ]
    hidden = len(branch.terms) - _MOST_TERMS
    return lines + [f"+ {counted(hidden, 'more term')}"] * (hidden > 0)


def _coefficients(formula: Formula) -> Group:
    """A line per term, with the numbers lined up."""
    terms = list(formula.coefficients.items())
    lines = [
        (
            f"{formula.intercept:.6g}",
            formula.name if formula.name.startswith("log_") else "intercept",
        )
    ]
    lines += [(f"{slope:+.5g}", f"{TIMES} {name}") for name, slope in terms[:_MOST_TERMS]]
    if len(terms) > _MOST_TERMS:
        lines.append(("+", counted(len(terms) - _MOST_TERMS, "more term")))
    shapes = list[Shape]()
    for row, (value, name) in enumerate(lines, 1):
        shapes.append(Text(66, _LINE * row + 2, value, 11, is_bold=True, anchor="end"))
        shapes.append(fitted(Text(71, _LINE * row + 2, name, 11, MUTED), _INNER - 71))
    return Group(_INNER, _LINE * len(lines) + 3, shapes)


def _equation(formula: Formula) -> Group:
    """One of several formulas, as running text."""
    lines = flowed(formula_terms(formula, 4), lambda line: text_width(line, 10.5) <= _INNER - 8)
    lines[_MOST_BARS - 1 :] = [" ".join(lines[_MOST_BARS - 1 :])] * (len(lines) >= _MOST_BARS)
    shapes = [fitted(Text(0, _LINE + 2, f"{formula.name} =", 10.5, is_bold=True), _INNER)]
    for row, line in enumerate(lines, 2):
        shapes.append(fitted(Text(8, 13 * row + 3, line, 10.5, MUTED), _INNER - 8))
    return Group(_INNER, 13 * len(lines) + _LINE + 3, shapes)
