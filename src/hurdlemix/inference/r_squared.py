"""Marginal and conditional R-squared and the intraclass correlation, on the response scale."""

from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import take_rows
from hurdlemix.inference.effects import list_problems, list_reported_kinds
from hurdlemix.inference.expectations import SECOND_MOMENT, SQUARED_POSITIVE_MEAN, Expectations
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.problem_warnings import warn_of_problems
from hurdlemix.inference.rows import split_row_indices
from hurdlemix.inference.sample_set import SampleSet
from hurdlemix.runtime.threads import map_blocks


def r2(fit: Fitted, data: Any = None) -> pd.DataFrame:
    """The fractions of the model's own variance that the predictors x and the random effects b explain.

    Args:
        fit: The fit.
        data: The rows that give the distribution of x; by default those that `marginal_means` averages.

    Returns:
        A row for each `part`: `overall` for Y, `occurrence` for whether Y > 0 (if it can be 0), and `count` for Y
        given Y > 0. `marginal` is Var(E[Y | x]) / Var(Y), `conditional` is Var(E[Y | x, b]) / Var(Y), and `icc` is
        (conditional - marginal) / (1 - marginal).
    """
    samples = SampleSet(fit, "r2", data)
    sample, distribution = samples.first, fit.spec.distribution

    def sum_block(row_indices: Ints) -> Floats:
        """Return, by part, the sums of P(row counts), Z, E[Z | x]^2, E[Z | x, b]^2 and Z^2."""
        predictors = sample.scope(take_rows(sample.rows, row_indices)).drop_auxiliary_derivatives()
        expectations, squares = Expectations(distribution, predictors), Expectations(distribution, predictors, power=2)
        kinds = "mean", "occurrence", SECOND_MOMENT, SQUARED_POSITIVE_MEAN
        mean, occurrence, second_moment, squared_positive = (expectations.compute_average(kind).value for kind in kinds)
        ones = np.ones(len(mean))
        moments = [
            [ones, mean, mean**2, squares.compute_average("mean").value, second_moment],
            [ones, occurrence, occurrence**2, squares.compute_average("occurrence").value, occurrence],
            [occurrence, mean, np.where(occurrence == 0, 0, mean**2 / occurrence), squared_positive, second_moment],
        ]
        return np.array(moments) @ sample.weights[row_indices]

    sums = np.sum(map_blocks(sum_block, split_row_indices(sample.rows.row_count)), axis=0).T
    with np.errstate(all="ignore"):
        variances = np.maximum(sums[2:] / sums[0] - (sums[1] / sums[0]) ** 2, 0)
        marginal, conditional = variances[:2] / variances[2]
        conditional = np.maximum(conditional, marginal) if sample.scope.has_effects else marginal
        columns = {"marginal": marginal, "conditional": conditional, "icc": (conditional - marginal) / (1 - marginal)}
    table = pd.DataFrame({"part": ["overall", "occurrence", "count"], **columns})
    warn_of_problems(list_problems(samples, ["mean"]))
    return table if "occurrence" in list_reported_kinds(distribution) else table.drop(index=1).reset_index(drop=True)
