"""Adjusts the p-values and intervals of a family of contrasts for their number."""

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.errors import validate_choice
from hurdlemix.inference.correction import compute_t_quantile
from hurdlemix.inference.multiplicity import adjust_p_values

ADJUSTMENTS = ("tukey", "holm", "bonferroni", "none")
MAX_COMPARED_COUNT = 100
_BISECTION_COUNT = 30


def select_adjustment(adjust: str | None, is_pairwise: bool) -> str:
    """Validate `adjust`. The default is Tukey's method for all pairs, and none for other contrasts."""
    if adjust is None:
        return "tukey" if is_pairwise else "none"
    if validate_choice("adjust", adjust, ADJUSTMENTS) == "tukey" and not is_pairwise:
        raise ValueError("adjust='tukey' is for all pairs: add pairwise=True, or use 'holm' or 'bonferroni'.")
    return adjust


def adjust_family(method: str, p_values: Floats, inverse_df: Floats, level: float) -> tuple[Floats, Floats]:
    """Return the adjusted p-values and the critical values of t. A contrast with no p-value does not count."""
    tested = np.flatnonzero(np.isfinite(p_values))
    count, adjusted = len(tested), p_values.copy()
    if method == "none" or count < 2:
        return adjusted, compute_t_quantile(level, inverse_df)
    critical = compute_t_quantile(1 - (1 - level) / count, inverse_df)
    if method != "tukey":
        adjusted[tested] = adjust_p_values(p_values[tested], method)
        return adjusted, critical
    distribution = StudentizedRange(int(np.ceil((1 + np.sqrt(1 + 8 * count)) / 2)), inverse_df[tested])
    raw = p_values[tested]
    statistics = np.abs(special.stdtrit(1 / np.maximum(inverse_df[tested], 1e-10), raw / 2))
    # The exact value lies between these bounds, which also hold the far tail where the integral is coarse.
    adjusted[tested] = np.clip(distribution.compute_survival(statistics), raw, np.minimum(count * raw, 1))
    low, high = np.zeros(count), critical[tested]
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        is_below = distribution.compute_survival(middle) > 1 - level
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    critical[tested] = high
    return adjusted, critical


class StudentizedRange:
    """P(the largest pairwise |t| among `mean_count` means exceeds t), for many df at once.

    SciPy's studentised range takes a tenth of a second to invert for each df.
    """

    def __init__(self, mean_count: int, inverse_df: Floats) -> None:
        self._ranges = np.linspace(0, 40, 2001)
        z = np.linspace(-28, 8, 181)[:, np.newaxis]
        survival = special.ndtr(-z)
        # The lowest mean is at z, and some other lies beyond z + range.
        exceedance = -np.expm1((mean_count - 1) * special.log1p(-special.ndtr(-z - self._ranges) / survival))
        density = np.exp(-z * z / 2) * survival ** (mean_count - 1)
        self._log_tail = np.log((density * exceedance).sum(axis=0) / density.sum())
        # The estimated SD over the true one, at equally spaced normal scores.
        scores = np.linspace(-7, 5, 61)[:, np.newaxis]
        half_df = 0.5 / np.maximum(inverse_df, 1e-7)
        self._scales = np.sqrt(special.gammaincinv(half_df, special.ndtr(scores)) / half_df)
        self._weights = special.softmax(-(scores[:, 0] ** 2) / 2)

    def compute_survival(self, t: Floats) -> Floats:
        return self._weights @ np.exp(np.interp(2**0.5 * t * self._scales, self._ranges, self._log_tail))
