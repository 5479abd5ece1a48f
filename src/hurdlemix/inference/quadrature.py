"""Averages of smooth functions over a normal, with their derivatives.

These are trapezoid rules. Their error falls exponentially as the step shrinks, so the nodes needed grow only in
proportion to the SD, where Gauss-Hermite's grow with its square. A row's rule depends on that row alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.posterior.grids import MIN_SD

# The length scale of a function, set by its nearest complex pole to give a relative error of 1e-7.
COUNT_WIDTH = 0.55
LINK_WIDTHS = {"logit": 1.1, "probit": 0.9, "cloglog": 0.55, "poisson": 0.55, "cauchit": 0.42}

DIFFERENCE_STEP = 1e-4  # an SD below it counts as zero
_MAX_NODE = 6.5
_CHUNK_ELEMENT_COUNT = 1 << 14
_UNIT_SD_BIN = 5
_BIN_COUNT = 64

RowSelection = slice | Ints


@dataclass(frozen=True)
class TrapezoidRule:
    """Standard normal nodes, and weights for an average and for its first two derivatives in the mean."""

    nodes: Floats  # (node_count,)
    weights: Floats  # (3, node_count)
    center_index: int
    is_point: bool = False

    def compute_average(self, function: Callable[[Floats], Floats], mean: Floats, sd: Floats) -> Floats:
        """Return the average of `function` over each row's normal, and its two derivatives: (3, row_count)."""
        scale = DIFFERENCE_STEP if self.is_point else sd
        values = function(mean + self.nodes[:, np.newaxis] * scale)
        # Subtracting the central value makes a constant exact and its derivatives zero.
        result = self.weights @ (values - values[self.center_index])
        result[0] += values[self.center_index]
        result[1] /= scale
        result[2] /= scale * scale
        return result


POINT_RULE = TrapezoidRule(np.array([-1.0, 0, 1]), np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]]), 1, is_point=True)


def compute_sd_bin(sd: Floats) -> Ints:
    """Return the index of logarithmic bins, a factor of sqrt(2) wide, that each have one rule; 0 is an SD of 0."""
    sd_bin = np.clip(np.ceil(2 * np.log2(sd)) + _UNIT_SD_BIN, 1, _BIN_COUNT - 1)
    return np.where(sd > DIFFERENCE_STEP, sd_bin, 0).astype(np.intp)


def get_max_sd(sd_bin: int) -> float:
    return 2 ** ((sd_bin - _UNIT_SD_BIN) / 2)


@lru_cache(maxsize=256)
def make_normal_rule(
    sd_bin: int, width: float, tilt: float | None = None, min_step: float = 0.01, left_tilt: float = 0.0
) -> TrapezoidRule:
    """Return the rule for a bin of SDs.

    Args:
        sd_bin: From `compute_sd_bin`.
        width: The length scale of the function.
        tilt: How far the function's growth moves the integrand's mass to the right; `None` if it is bounded.
        min_step: Bounds the node count when an SD is so large that the function is a step.
        left_tilt: How far the function's growth can move that mass to the left.
    """
    if sd_bin == 0:
        return POINT_RULE
    sd = get_max_sd(sd_bin)
    step = max(1 / np.hypot(1, sd / width), min_step)
    tilt = min(sd, 3) if tilt is None else min(tilt, 30)
    center_index = round((_MAX_NODE + min(left_tilt, 30)) / step)
    nodes = step * np.arange(-center_index, round((_MAX_NODE + tilt) / step) + 1)
    density = np.exp(-nodes * nodes / 2)
    density /= density.sum()
    # Stein's identity: differentiating in the mean multiplies the density by a Hermite polynomial.
    return TrapezoidRule(nodes, density * np.array([np.ones_like(nodes), nodes, nodes * nodes - 1]), center_index)


def group_rows_by_bins(*bins: Ints) -> Iterator[tuple[Ints | None, list[int]]]:
    """Yield the indices of the rows (`None` for all) with each combination of bins, and that combination."""
    shape = (_BIN_COUNT,) * len(bins)
    keys = np.ravel_multi_index(bins, shape)
    distinct_keys = keys[:1] if len(keys) and keys.min() == keys.max() else np.unique(keys)
    for key in distinct_keys:
        combination = [int(index) for index in np.unravel_index(key, shape)]
        yield None if len(distinct_keys) == 1 else np.flatnonzero(keys == key), combination


def split_into_chunks(row_indices: Ints | None, row_count: int, node_count: int) -> Iterator[RowSelection]:
    """Yield chunks of `row_indices`, or of all rows, whose nodes fit in the cache."""
    size = max(_CHUNK_ELEMENT_COUNT // max(node_count, 1), 1)
    for start in range(0, row_count if row_indices is None else len(row_indices), size):
        yield slice(start, start + size) if row_indices is None else row_indices[start : start + size]


def compute_sd(variance: Floats) -> Floats:
    return np.sqrt(np.maximum(variance, 0))


def factorize_covariance(var_c: Floats, var_o: Floats, cov: Floats) -> tuple[Floats, Floats, Floats]:
    """Return (sd, slope, residual_sd), with c = sd z and o = slope z + residual_sd z' for independent normals."""
    sd, sd_o = compute_sd(var_c), compute_sd(var_o)
    slope = np.clip(np.where(sd > MIN_SD, cov / sd, 0.0), -sd_o, sd_o)
    return sd, slope, compute_sd(var_o - slope * slope)


def compute_joint_bin(sd: Floats, slope: Floats, residual_sd: Floats, link_width: float) -> Ints:
    """Return the bin that resolves both a function of c and the occurrence probability given c."""
    return compute_sd_bin(np.hypot(sd, slope * COUNT_WIDTH / np.hypot(link_width, 0.8 * residual_sd)))
