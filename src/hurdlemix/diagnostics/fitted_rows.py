"""The fitted rows as the diagnostics use them."""

import numpy as np

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design import Design, expand_weights
from hurdlemix.errors import DataError
from hurdlemix.inference import Fitted
from hurdlemix.inference.scope import compute_fixed_predictor

_MAX_EXPANDED_ROW_COUNT = 5_000_000


def get_expanded_design(fit: Fitted, method_name: str) -> Design:
    """Return the fit's design with each row repeated by its frequency weight."""
    design = fit.require_design(method_name)
    if design.weights is not None and design.nobs > max(_MAX_EXPANDED_ROW_COUNT, 2 * design.rows.row_count):
        raise DataError(
            f"{method_name} repeats each row by its frequency weight, and {design.nobs:,} rows are past its limit of "
            f"{_MAX_EXPANDED_ROW_COUNT:,}: check a fit to a sample of the groups."
        )
    return expand_weights(design)


def compute_relative_weights(design: Design) -> Floats:
    """Return each row's sampling weight over their mean, or ones."""
    if design.pseudo_weights is None:
        return np.ones(design.rows.row_count)
    return design.pseudo_weights.population / design.pseudo_weights.population.mean()


def get_estimable_mask(fit: Fitted, design: Design) -> Flags:
    """Return a mask of the rows whose count predictor is estimable and not +inf."""
    return compute_fixed_predictor(fit.estimate, design.rows, "count").value < np.inf
