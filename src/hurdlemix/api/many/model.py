"""The model that all outcomes have in common, and each outcome's design."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hurdlemix.design import Design, build_design, replace_response


@dataclass(frozen=True)
class CommonModel:
    """A model without a response.

    Attributes:
        design: The design of all rows whose predictors are complete.
        table: Every row of the columns that the model uses.
    """

    design: Design
    table: pd.DataFrame

    def make_design(self, name: str, values: np.ndarray) -> Design:
        """Return the design that `hm.fit` would build for an outcome, given its value in every row of `table`."""
        if pd.isna(values).any():  # levels, knots and scales depend on which rows remain
            return self.rebuild_design(name, values, self.table)
        return replace_response(self.design, values[self.design.row_indices], name)

    def rebuild_design(self, name: str, values: np.ndarray, table: pd.DataFrame) -> Design:
        """Build the design from `table`, with `values` added as the response column."""
        column = name.replace("`", "'") or "y"
        while column in self.table.columns:  # a gene can have the name of a predictor
            column += "_"
        options = self.design.spec.options
        response = column if column.isidentifier() else f"`{column}`"
        table = table.drop(columns=column, errors="ignore")
        table[column] = values
        return build_design(replace(options, formula=f"{response} {options.formula.strip()}"), table)
