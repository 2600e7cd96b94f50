"""Optimal prescriptive trees: treatments chosen from the outcomes of those that were given."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.learners.parameters.declaration import COUNT_OR_SHARE, number, one_of, parameter
from duckopt.learners.parameters.linear_leaves import LassoParameters
from duckopt.model.heads import TreatmentHead

if TYPE_CHECKING:
    from duckopt.metrics.base import Metrics
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.sqlgen.dialects import Dialect
    from duckopt.tasks.linear import LinearLeaves
    from duckopt.tasks.rows import Labels, Rows
    from duckopt.tasks.task import Task


def given_treatments(rows: "Rows") -> "Labels":
    """The treatments in the rows, of which there must be several."""
    [target] = rows.targets["treatments"]
    labels = rows.labels(target, "Group the doses into a few treatments.")
    if len(labels.values) < 2:
        raise DuckoptError(
            f"Column {target.name!r} has only the treatment {labels.values[0]!r}. "
            "No other was ever seen, so there is nothing to choose."
        )
    return labels


@learner
class TreatmentLearner(OptimalTreeLearner):
    """A tree whose `predict` gives a treatment."""

    head_type = TreatmentHead

    @property
    def treatments_(self) -> Any:
        """The treatments."""
        return self._labels()

    def predict_outcomes(self, data: Any) -> Any:
        """The expected outcome of each treatment, in the order of `treatments_`."""
        return self._scores(data)


@learner
class PrescriptionLearner(TreatmentLearner, LassoParameters):
    """Each leaf fits the outcome of each treatment, and prescribes the best."""

    task = "prescription"
    roles: ClassVar[Mapping[str, bool]] = {"treatments": False, "outcomes": False}

    criterion: str = parameter(
        "combined_performance", one_of("combined_performance"), "The loss that the tree minimises."
    )
    ls_warmstart_criterion: str | None = parameter(
        None,
        one_of("combined_performance", "mse"),
        "The loss that greedy starts minimise. None: the criterion.",
    )
    prescription_factor: float = parameter(
        0.5,
        number(0, 1),
        "How much the loss counts the prescribed outcomes. The rest is the error of their fit.",
    )
    treatment_minbucket: float | None = parameter(
        None,
        COUNT_OR_SHARE,
        "The fewest rows with a treatment for a leaf to prescribe it. "
        "None: 1 if cp is given, else chosen from the number of rows.",
    )

    def fit(  # type: ignore[override]
        self,
        data: Any,
        treatments: Any = None,
        outcomes: Any = None,
        sample_weight: Any = None,
        *,
        features: Sequence[str] | None = None,
    ) -> Self:
        """Fit to the treatment that each row was given, and the outcome that followed."""
        targets = {"treatments": treatments, "outcomes": outcomes}
        return self._fit(data, targets, sample_weight, features)

    def score(  # type: ignore[override]
        self,
        data: Any,
        treatments: Any = None,
        outcomes: Any = None,
        sample_weight: Any = None,
        *,
        criterion: str | None = None,
    ) -> float:
        """The mean outcome under the prescriptions, which a minimizer wants low. Or `r2`."""
        targets = {"treatments": treatments, "outcomes": outcomes}
        return self._score(data, targets, sample_weight, criterion)

    def evaluate(  # type: ignore[override]
        self, data: Any, treatments: Any = None, outcomes: Any = None, sample_weight: Any = None
    ) -> Any:
        """An Arrow table of `metric` and `value`: the outcomes, and how well they are fitted."""
        return self._evaluate(data, {"treatments": treatments, "outcomes": outcomes}, sample_weight)

    def _task(self, rows: "Rows") -> "Task":
        from duckopt.tasks.prescription import Choices, Prescription

        labels, [target] = given_treatments(rows), rows.targets["treatments"]
        counted = rows.table.aggregate(by=[target.column.name("key")], n=rows.table.count())
        most = max(rows.fetch(counted)["n"].to_pylist())
        least = self._leaf_minimum(self.treatment_minbucket, rows.n_rows)
        if self.treatment_minbucket is None:
            # The best of several means is flattered by chance, the more so the fewer rows each has.
            least = 1 if self.cp is not None else min(2 * least, most)
        elif least > most:
            raise DuckoptError(
                f"treatment_minbucket is {least:,}, but no treatment has more than {most:,} rows."
            )
        factor, is_normalized = float(self.prescription_factor), bool(self.normalize_y)
        return Prescription(
            rows, labels, Choices(bool(self.maximizes), factor, least, is_normalized)
        )

    def _linear_leaves(self, training: "TrainingData", task: "Task") -> "LinearLeaves | None":
        linear = super()._linear_leaves(training, task)
        if linear is None:
            return None
        least = round(task.terms(task.criterion)[0].floor)
        if self.treatment_minbucket is None:
            # A formula on fewer rows than it has terms promises outcomes that nobody had.
            rarest = int(given_treatments(training.rows).weights.min())
            least = max(min(max(least, 3 * (len(linear.inputs) + 1)), rarest // 2), 1)
        return linear._replace(treatment_rows=least)

    def _metrics(self, rows: "Rows", dialect: "Dialect") -> "Metrics":
        from duckopt.metrics.treatment import PrescriptionMetrics

        return PrescriptionMetrics(self.model_, rows, dialect)


@learner
class OptimalTreePrescriptionMinimizer(PrescriptionLearner):
    """Prescribes the treatment with the lowest outcome, from observed treatments and outcomes."""

    maximizes = False


@learner
class OptimalTreePrescriptionMaximizer(PrescriptionLearner):
    """Prescribes the treatment with the highest outcome, from observed treatments and outcomes."""

    maximizes = True
