"""Observed and expected frequencies of each response value."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import get_source_column
from hurdlemix.diagnostics.expected_counts import compute_expected_counts
from hurdlemix.diagnostics.fitted_rows import compute_relative_weights, get_estimable_mask, get_expanded_design
from hurdlemix.diagnostics.predictive_counts import simulate_bin_counts
from hurdlemix.diagnostics.responses import allows_zeros
from hurdlemix.distributions import Family
from hurdlemix.inference import Fitted, Scope
from hurdlemix.inference.averages import index_subsets, normalize_names
from hurdlemix.inference.correction import require_level

_MAX_UNBINNED_COUNT = 40
_MAX_LARGEST = 1000
_WIDE_BIN_COUNT = 18


def frequencies(
    fit: Fitted,
    scope: str = "group",
    by: str | Iterable[str] | None = None,
    *,
    largest: int | None = None,
    level: float = 0.95,
    n: int = 200,
    seed: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Observed and expected numbers of 0, 1, 2, ... and of a pooled tail, with simulation bands.

    Amounts, and counts that extend far past 40, are put in bins. A row whose count part is not estimable adds only
    to the zeros. With sampling weights, a row counts as its weight over their mean.

    Args:
        fit: The fit.
        scope: `"group"` asks whether the model reproduces these groups, and `"population"` whether new groups
            would look like them. The other scopes of `predict` work too.
        by: Columns whose combinations of values are tabulated separately.
        largest: The largest count to have a separate row.
        level: The fraction of simulated data sets that each band holds.
        n: How many data sets to simulate. A long table reaches that precision with fewer.
        seed: Fixes the simulations.

    Returns:
        The `by` columns; `value`, a label; `up_to`, the greatest response in the row; `observed`; `expected`, which
        is exact for single values and the simulations' mean for bins; `band_low` and `band_high`.
    """
    design, tail_probability = get_expanded_design(fit, "frequencies"), (1 - require_level(level)) / 2
    row_scope, distribution = Scope(fit, scope), fit.spec.distribution
    if not isinstance(n, Integral) or n < 2:
        raise ValueError(f"n must be a whole number of simulations, at least 2, not {n!r}.")
    assert design.y is not None
    is_discrete = distribution.family.discrete
    upper_limits = _choose_upper_limits(design.y[design.y > 0], distribution.family, largest)
    cell_codes, cell_labels = index_subsets(
        {name: get_source_column(design, name) for name in normalize_names(by)}, design.rows.row_count
    )
    bin_count, estimable_mask = len(upper_limits), get_estimable_mask(fit, design) | (design.y > 0)

    def assign_bins(y: Floats) -> Ints:
        return np.where(estimable_mask | (y == 0), np.searchsorted(upper_limits, y), bin_count)

    def sample_bins(rng: np.random.Generator, eta: dict[str, Floats]) -> Ints:
        return assign_bins(distribution.sample(rng, eta, design.rows.trials))

    single_count = int(np.sum(upper_limits == np.arange(bin_count))) if is_discrete else 1
    exact = compute_expected_counts(
        design, row_scope.restrict_rows(design.rows), single_count - 1, cell_codes, estimable_mask
    )
    expected = exact if single_count + 1 == bin_count else None
    rng = np.random.default_rng(seed)
    replicates = simulate_bin_counts(fit, design, scope, n, rng, sample_bins, cell_codes, bin_count, expected)
    if expected is None:
        # The wide bins divide the larger values as the simulations do; the first takes it if all are empty.
        means = replicates[..., single_count:].mean(axis=0)
        means[:, 0] += 1e-12
        expected = np.hstack([exact[:, :-1], exact[:, -1:] * means / means.sum(axis=1, keepdims=True)])
    weights = None if design.pseudo_weights is None else compute_relative_weights(design)
    columns = {
        "observed": np.bincount(cell_codes * bin_count + assign_bins(design.y), weights, expected.size),
        "expected": expected,
        "band_low": np.quantile(replicates, tail_probability, axis=0, method="lower"),
        "band_high": np.quantile(replicates, 1 - tail_probability, axis=0, method="higher"),
    }
    table = pd.DataFrame(
        {
            "value": _format_bins(upper_limits, is_discrete) * len(cell_labels),
            "up_to": np.tile(upper_limits, len(cell_labels)),
            **{name: column.ravel() for name, column in columns.items()},
        }
    )
    for index, (name, column) in enumerate(cell_labels.items()):
        table.insert(index, f"{name}_by" if name in table else name, column.array.repeat(bin_count))
    return table if allows_zeros(distribution) else table[table["up_to"] > 0].reset_index(drop=True)


def _choose_upper_limits(positives: Floats, family: type[Family], largest: int | None) -> Floats:
    """Return the maximum of each bin, from 0 to infinity, or to a maximum that has a probability and so a bin."""
    is_discrete = family.discrete
    if largest is not None:
        if not is_discrete or not isinstance(largest, Integral) or not 0 <= largest <= _MAX_LARGEST:
            raise ValueError(f"largest is for counts, and must be a whole number from 0 to {_MAX_LARGEST:,}.")
        return np.append(np.arange(largest + 1), np.inf)
    low, high = np.quantile(positives, [0.02, 0.98], method="inverted_cdf")
    if is_discrete and high <= _MAX_UNBINNED_COUNT:
        return np.append(np.arange(high + 1), np.inf)
    edges = (np.geomspace if high > 10 * low else np.linspace)(low, high, _WIDE_BIN_COUNT)
    steps = 10 ** np.floor(np.log10(np.maximum(np.gradient(edges), 1.0 if is_discrete else 1e-9 * high)))
    cuts = np.unique([0, *(float(f"{cut:.12g}") for cut in np.round(edges / steps) * steps)])
    if family.has_atom_at_maximum():
        return np.append(cuts[cuts < family.max_value], [np.nextafter(family.max_value, 0), family.max_value])
    return np.append(cuts, np.inf)


def _format_bins(limits: Floats, is_discrete: bool) -> list[str]:
    def format_bin(low: float, high: float) -> str:
        if not is_discrete and high == np.nextafter(low, np.inf):
            return f"{high:.12g}"
        if not is_discrete:
            return f">{low:.12g}" if np.isinf(high) else f"{low:.12g}-{high:.12g}"
        return f"{low + 1:.0f}" + ("+" if np.isinf(high) else "" if high == low + 1 else f"-{high:.0f}")

    return ["0", *map(format_bin, limits[:-1], limits[1:])]
