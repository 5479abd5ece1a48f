"""The object that `fit_many` returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hurdlemix.api.fit import Fit, make_fit
from hurdlemix.api.many.model import CommonModel
from hurdlemix.api.many.outcomes import Outcomes
from hurdlemix.api.many.records import Record, compute_digest, concatenate_tables
from hurdlemix.errors import DataError, suggest_name, validate_choice
from hurdlemix.inference.multiplicity import adjust_p_values
from hurdlemix.presentation.plots.volcano import plot_volcano
from hurdlemix.tables import to_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The columns that each table has even if no outcome was fitted.
_ESTIMATE_COLUMNS = ["estimate", "std_error", "conf_low", "conf_high"]
_MINIMAL_COLUMNS = {
    "coefficients": ["part", "term", *_ESTIMATE_COLUMNS, "p_value"],
    "test_terms": ["part", "term", "statistic", "p_value"],
    "variance_components": ["group", "kind", "term", *_ESTIMATE_COLUMNS],
    "marginal_effects": ["variable", "contrast", *_ESTIMATE_COLUMNS, "p_value"],
}


class ManyFits:
    """The results of [`fit_many`][hurdlemix.fit_many]. `fits[outcome]` refits one outcome and returns its `Fit`."""

    def __init__(self, model: CommonModel, outcomes: Outcomes, records: list[Record], effects: tuple[str, ...]) -> None:
        self._model, self._outcomes, self._records, self._effects = model, outcomes, records, effects

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._outcomes.names)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.status["status"].value_counts().items())
        return f"<hurdlemix.ManyFits {self._model.design.spec.options.formula!r}: {len(self):,} outcomes; {counts}>"

    def __getitem__(self, outcome: Any) -> Fit:
        names, design = self._outcomes.names, self._model.design
        if outcome not in names:
            raise KeyError(f"There is no outcome {outcome!r}.{suggest_name(outcome, names)}")
        index = names.index(outcome)
        values = self._outcomes.get_column(index)
        if compute_digest(values[design.row_indices]) != self._records[index].digest:
            raise DataError(f"The values of {outcome!r} have changed since they were fitted: call fit_many again.")
        table = self._model.table if design.source is None else to_frame(design.source)  # pickling omits the source
        return make_fit(self._model.rebuild_design(str(outcome), values, table))

    @property
    def status(self) -> pd.DataFrame:
        """One row for every outcome.

        `status` is `ok`, `not_converged`, `refused` (the outcome cannot be modelled, as when it has only zeros) or
        `failed` (an error in the fit). `problems` lists the kinds of a fit's problems, and `message` explains either.
        """
        fields = ["status", "loglik", "aic", "n_params", "nobs", "problems", "message"]
        table = pd.DataFrame({name: [getattr(record, name) for record in self._records] for name in fields})
        table.insert(0, "outcome", self._outcomes.names)
        table.insert(2, "converged", table["status"] == "ok")
        return table.astype({"n_params": "Int64", "nobs": "Int64"})

    def coefficients(self, adjust: str = "bh") -> pd.DataFrame:
        """Each fitted outcome's coefficients, with 95% intervals and false-discovery-rate adjusted p-values.

        Args:
            adjust: `"bh"` (Benjamini-Hochberg) or `"by"` (Benjamini-Yekutieli, valid under any dependence). It is
                applied to each part's term separately, across the outcomes that converged, and gives `p_adjusted`.
        """
        return _add_adjusted_p_values(self._make_long_table("coefficients"), ["part", "term"], adjust)

    def test_terms(self, adjust: str = "bh") -> pd.DataFrame:
        """Each fitted outcome's tests of each term: in each part, and in both at once.

        Args:
            adjust: As for `coefficients`.
        """
        return _add_adjusted_p_values(self._make_long_table("test_terms"), ["part", "term"], adjust)

    def variance_components(self) -> pd.DataFrame:
        """Each fitted outcome's standard deviations, correlations and loadings."""
        return self._make_long_table("variance_components")

    def marginal_effects(self, adjust: str = "bh") -> pd.DataFrame:
        """Each fitted outcome's ratio of population means (fold change), for the predictors named in `effects=`.

        Args:
            adjust: As for `coefficients`, applied to each contrast of each variable separately.
        """
        if not self._effects:
            raise ValueError("No marginal effects were computed: pass their predictors to fit_many as effects=[...].")
        return _add_adjusted_p_values(self._make_long_table("marginal_effects"), ["variable", "contrast"], adjust)

    def plot(self, kind: str = "volcano", *, adjust: str = "bh", **options: Any) -> "Figure":
        """Draw a volcano plot of `marginal_effects()`: each converged outcome's p-value against its fold change.

        Args:
            kind: `"volcano"`.
            adjust: As for `coefficients`.
            **options: `variable` and `contrast` select panels; outcomes with `p_adjusted` up to `alpha` (0.05) are
                highlighted, and `label_count` (10) of them are named; `ax` is the Matplotlib axes for one panel.
        """
        validate_choice("kind", kind, ["volcano"])
        return plot_volcano(self.marginal_effects(adjust).query("status == 'ok'"), **options)

    def _make_long_table(self, name: str) -> pd.DataFrame:
        indices = [index for index, record in enumerate(self._records) if name in record.tables]
        if not indices:
            return pd.DataFrame(columns=["outcome", *_MINIMAL_COLUMNS[name], "status"])
        tables = [self._records[index].tables[name] for index in indices]
        status = self.status.iloc[np.repeat(indices, [table.numbers.shape[1] for table in tables])]
        table = concatenate_tables(tables).assign(status=status["status"].array)
        table.insert(0, "outcome", status["outcome"].array)
        return table


def _add_adjusted_p_values(table: pd.DataFrame, family_columns: list[str], adjust: str) -> pd.DataFrame:
    """Adjust the converged outcomes' p-values within each combination of `family_columns`."""
    validate_choice("adjust", adjust, ["bh", "by"])
    families = table[table["status"] == "ok"].groupby(family_columns)["p_value"]
    adjusted = families.transform(adjust_p_values, adjust)
    table.insert(table.columns.get_loc("p_value") + 1, "p_adjusted", adjusted.astype(float))
    return table
