"""Interpolation tables for costly log-likelihood terms of counts out of trials.

At one d, a row's jet depends only on its count, its trials and c. With few trials there are few such pairs, so each is
evaluated along c once and interpolated (to about 1e-10) for all its rows and nodes.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.numerics.jets import Jet, Keys
from hurdlemix.distributions.numerics.piecewise import ChebyshevTiles, evaluate_polynomials, get_chebyshev_transform

Kernel = Callable[[Floats, Any, Keys, Floats], Jet]

_TILES = ChebyshevTiles(first=-8, last=4, width=2.0, interval_count=64)
_NODE_COUNT = 22
_KEYS = ("", "c", "cc", "ccc", "d", "cd", "ccd", "dd")
_MAX_PAIR_COUNT = 256


def compute_tabulated_jet(kernel: Kernel, y: Floats, eta: Any, keys: Keys, trials: Floats) -> Jet:
    """Return the jet of `kernel`, interpolated where building a table is cheaper than direct evaluation."""
    c, d = eta["c"], eta["d"]
    if np.ndim(d) or not c.size:
        return kernel(y, eta, keys, trials)
    min_trials, max_trials = int(trials.min()), int(trials.max())
    pair_count = _count_pairs_below(max_trials + 1) - _count_pairs_below(min_trials)
    # A fit evaluates several times at each d, which amortises a table that costs a few calls.
    if pair_count > _MAX_PAIR_COUNT or pair_count * (_TILES.last - _TILES.first + 1) * _NODE_COUNT > 3 * c.size:
        return kernel(y, eta, keys, trials)

    table = _build_table(kernel, float(d), min_trials, max_trials)
    interval, offset = _TILES.locate_intervals(c)
    interval += (
        _count_pairs_below(trials.astype(np.intp)) - _count_pairs_below(min_trials) + y.astype(np.intp)
    ) * table.intervals_per_pair
    jet = {key: evaluate_polynomials(table[key], interval, offset, 0)[0] for key in keys}
    outside = np.flatnonzero(np.abs(offset) > 0.51 * _TILES.width / _TILES.interval_count)
    if len(outside):
        rows = outside % len(y)
        for key, term in kernel(y[rows], {"c": c.take(outside), "d": d}, keys, trials[rows]).items():
            if key in keys:
                jet[key].put(outside, term)
    return jet


def _count_pairs_below(trials: Any) -> Any:
    return trials * (trials + 1) // 2


class _Table(dict[str, Floats]):
    """Polynomial coefficients by key, as (powers, pairs x intervals), each expanded lazily."""

    intervals_per_pair = (_TILES.last - _TILES.first + 1) * _TILES.interval_count

    def __init__(self, values: Jet) -> None:
        self._values = values

    def __missing__(self, key: str) -> Floats:
        self[key] = _TILES.convert_to_polynomials(
            self._values[key].reshape(-1, _NODE_COUNT) @ get_chebyshev_transform(_NODE_COUNT)
        )
        return self[key]


@lru_cache(maxsize=2)
def _build_table(kernel: Kernel, d: float, min_trials: int, max_trials: int) -> _Table:
    trials, y = (
        index[_count_pairs_below(min_trials) :, None].astype(float) for index in np.tril_indices(max_trials + 1)
    )
    trials = trials[:1] if min_trials == max_trials else trials  # f(0) is then computed once, not for each count.
    return _Table(kernel(y, {"c": _TILES.get_nodes(_NODE_COUNT).ravel(), "d": d}, _KEYS, trials))
