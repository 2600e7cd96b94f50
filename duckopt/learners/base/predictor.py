"""Scoring with a fitted learner."""

from typing import Any

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import Estimator, learner
from duckopt.model.heads import LabelledHead


@learner
class Predictor(Estimator):
    """Results are NumPy arrays in row order, or lazy columns if the data is an Ibis table."""

    def predict(self, data: Any) -> Any:
        """Each row's class, value or treatment. Several targets give a column each."""
        from duckopt.predict import outputs

        model = self.model_
        firsts = {column.head: column for column in reversed(model.columns())}
        found = outputs.compute(model, data, [firsts[head] for head in range(len(model.heads))])
        return found[0] if len(found) == 1 else outputs.side_by_side(found)

    def apply(self, data: Any) -> Any:
        """The id of each row's leaf."""
        from duckopt.predict import outputs

        self._require_single_tree("apply")
        return outputs.leaf_ids(self.model_, data)

    def predict_table(self, data: Any, *, prefix: str = "") -> Any:
        """The data with the output columns added: lazy for an Ibis table, and else in Arrow."""
        from duckopt.predict import outputs

        return outputs.table(self.model_, data, prefix)

    def to_sql(self, source: str, dialect: str = "duckdb", *, prefix: str = "") -> str:
        """The SELECT that gives `predict_table` of the table named `source`."""
        from duckopt.predict.sql.statements import select_sql

        return select_sql(self.model_, source, dialect, prefix)

    def deploy(self, con: Any, name: str, *, prefix: str = "") -> None:
        """Store the model in a DuckDB database, where `FROM name('table')` needs no Python.

        `con` is a DuckDB connection or an Ibis one. A macro of that name is replaced.
        """
        import duckdb

        from duckopt.io.backends.duckdb import plain_errors
        from duckopt.predict.sql.statements import macro_sql

        connection = getattr(con, "con", con)
        if not isinstance(connection, duckdb.DuckDBPyConnection):
            raise DuckoptError("deploy needs a connection to DuckDB. Elsewhere, use to_sql.")
        with plain_errors():
            connection.execute(macro_sql(self.model_, name, prefix)).fetchall()

    def _scores(self, data: Any, head: int = 0) -> Any:
        """A head's scores: a matrix, or a list of lazy columns."""
        from duckopt.predict import outputs

        columns = [
            one for one in self.model_.columns() if one.head == head and one.score is not None
        ]
        return outputs.side_by_side(outputs.compute(self.model_, data, columns))

    def _labels(self, head: int = 0) -> Any:
        from duckopt.predict.arrays.rows import label_array

        found = self.model_.heads[head]
        assert isinstance(found, LabelledHead)
        return label_array(found)

    def _require_single_tree(self, what: str) -> None:
        if self.model_.is_ensemble:
            raise DuckoptError(f"{what} needs a single tree, and this model has many.")
