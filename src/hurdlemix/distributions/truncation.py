"""A parent given Y > 0. A parent without mass at zero is unchanged; any other is truncated."""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.families.base import CountFamily, Family, ZeroMassFamily
from hurdlemix.distributions.numerics.jets import VALUE_KEYS

# Counts up to the last edge are summed term by term, in bins so that small counts stop early.
_BIN_EDGES = (0, 1, 2, 4, 8, 16, 32, 64)
# The term-by-term sum starts from f(0), which must not underflow.
_MAX_RECURSION_HAZARD = 600


def compute_hazard(parent: Family) -> Floats:
    """Return -log f(0)."""
    return parent.hazard(VALUE_KEYS)[""] if isinstance(parent, ZeroMassFamily) else np.inf + 0 * parent.c


def compute_positive_probability(parent: Family) -> Floats:
    """Return 1 - f(0)."""
    return -np.expm1(-compute_hazard(parent))


def compute_positive_cdf(parent: Family, y: Floats) -> Floats:
    """Return P(Y <= y | Y > 0), for 1-d arrays and y in the support."""
    if not isinstance(parent, ZeroMassFamily):
        return parent.cdf(y)
    mass = _compute_count_mass(parent, y) if isinstance(parent, CountFamily) else parent.compute_positive_mass(y)
    return np.clip(mass / compute_positive_probability(parent), 0, 1)


def sample_positive(parent: Family, rng: np.random.Generator) -> Floats:
    """Return one draw given Y > 0 for each element of 1-d arrays."""
    return parent.sample_positive(rng) if isinstance(parent, ZeroMassFamily) else parent.sample(rng)


def _compute_count_mass(parent: CountFamily, y: Floats) -> Floats:
    mass, last_bin = np.zeros(len(y)), len(_BIN_EDGES)
    bins = np.where(compute_hazard(parent) < _MAX_RECURSION_HAZARD, np.searchsorted(_BIN_EDGES, y), last_bin)
    for index in range(1, last_bin + 1):
        rows = np.flatnonzero(bins == index)
        if len(rows):
            subset = parent.select_rows(rows)
            mass[rows] = _sum_masses(subset, y[rows]) if index < last_bin else subset.compute_positive_mass(y[rows])
    return mass


def _sum_masses(parent: CountFamily, y: Floats) -> Floats:
    mass, total, min_count = np.exp(-compute_hazard(parent)), np.zeros(len(y)), y.min()
    for count in range(1, int(y.max()) + 1):
        mass = parent.compute_next_mass(mass, count)
        total += mass if count <= min_count else mass * (count <= y)
    return total
