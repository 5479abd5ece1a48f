"""Adjustment of p-values for multiple testing."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.errors import validate_choice


def adjust_p_values(p_values: Floats, method: str) -> Floats:
    """Return adjusted p-values. A NaN stays NaN and does not count as a test.

    Args:
        p_values: Shape (test_count,).
        method: `"bonferroni"`, `"holm"`, `"bh"` (Benjamini-Hochberg), `"by"` (Benjamini-Yekutieli) or `"none"`.
    """
    validate_choice("adjustment", method, ("bonferroni", "holm", "bh", "by", "none"))
    adjusted = np.array(p_values, dtype=float)
    test_count = np.count_nonzero(~np.isnan(adjusted))
    order = np.argsort(adjusted)[:test_count]
    ascending, ranks = adjusted[order], np.arange(1, test_count + 1)
    if method == "bonferroni":
        adjusted[order] = ascending * test_count
    elif method == "holm":
        adjusted[order] = np.maximum.accumulate(ascending * ranks[::-1])
    elif method in ("bh", "by"):  # importing scipy.stats for this would cost as much as 50 small fits
        factor = test_count * (np.sum(1 / ranks) if method == "by" else 1)
        adjusted[order] = np.minimum.accumulate((ascending * factor / ranks)[::-1])[::-1]
    return np.minimum(adjusted, 1)
