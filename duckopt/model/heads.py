"""Heads: what a run of a model's scores means, and the output columns that it gives."""

from bisect import bisect_right
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from duckopt.errors import DuckoptError
from duckopt.model.schema import Level, Record

# An Ibis type name. Labels that JSON has no type for are stored as text.
LabelType = Annotated[
    str,
    Meta(
        pattern=r"^(string|boolean|u?int(8|16|32|64)|float(32|64)|date"
        r"|decimal\([0-3]?\d, [0-3]?\d\))\Z"
    ),
]


class Output(NamedTuple):
    """An output column: one of a head's scores, or with `score` None, its chosen label."""

    name: str
    score: int | None


def label_text(label: Level) -> str:
    """A label as it appears in a column's name, and as a key in JSON."""
    return str(label).lower() if isinstance(label, bool) else str(label)


class ValueHead(Record, frozen=True, tag_field="kind", tag="value"):
    """One score: the predicted number, or its logarithm."""

    target: str
    link: Literal["identity", "exp"] = "identity"

    @property
    def width(self) -> int:
        return 1

    def outputs(self) -> list[Output]:
        return [Output(f"predicted_{self.target}", 0)]


class ClassHead(Record, frozen=True, tag_field="kind", tag="class"):
    """A score per class: its probability, or an input to softmax. `logistic` has one score.

    The choice is the likeliest class, or the cheapest by `costs[true][predicted]`. Ties go to the
    first class in `labels`.
    """

    target: str
    label_type: LabelType
    labels: tuple[Level, ...]
    link: Literal["identity", "softmax", "logistic"] = "identity"
    costs: tuple[tuple[float, ...], ...] = ()
    # Tells one task's probabilities from another's.
    infix: str = ""

    @property
    def width(self) -> int:
        return 1 if self.link == "logistic" else len(self.labels)

    def outputs(self) -> list[Output]:
        names = [f"proba_{self.infix}{label_text(label)}" for label in self.labels]
        shares = [Output(name, index) for index, name in enumerate(names)]
        return [Output(f"predicted_{self.target}", None), *shares]


class TreatmentHead(Record, frozen=True, tag_field="kind", tag="treatment"):
    """A score per treatment: its outcome. The choice is the treatment to prescribe."""

    label_type: LabelType
    labels: tuple[Level, ...]
    maximize: bool
    # For a policy that estimated its own rewards, the column of the treatments that were given.
    observed_in: str | None = None

    @property
    def width(self) -> int:
        return len(self.labels)

    def outputs(self) -> list[Output]:
        names = [f"outcome_{label_text(label)}" for label in self.labels]
        outcomes = [Output(name, index) for index, name in enumerate(names)]
        return [Output("prescribed_treatment", None), *outcomes]


class SurvivalHead(Record, frozen=True, tag_field="kind", tag="survival"):
    """The hazard ratio, and with a curve: the expected time, 1, and survival after each time."""

    times: tuple[float, ...] = ()
    horizons: tuple[int | float, ...] = ()
    has_curve: bool = True

    @property
    def width(self) -> int:
        return 3 + len(self.times) if self.has_curve else 1

    def outputs(self) -> list[Output]:
        if not self.has_curve:
            return [Output("hazard", 0)]
        return [Output("hazard", 0), Output("expected_time", 1), *map(self.at, self.horizons)]

    def require_curve(self) -> None:
        """Raise if the leaves have no curves."""
        if not self.has_curve:
            raise DuckoptError(
                "This tree has no survival curves, since it was fitted with skip_curve_fitting. "
                "Call refit_leaves with the data to add them."
            )

    def at(self, time: float) -> Output:
        """The probability of surviving beyond a time."""
        return Output(f"survival_at_{time}", 2 + bisect_right(self.times, time))


Head = ValueHead | ClassHead | TreatmentHead | SurvivalHead
LabelledHead = ClassHead | TreatmentHead
