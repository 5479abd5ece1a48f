"""The log-likelihood of each row given its linear predictors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.distributions import Distribution, Jet, LoglikTerm


def select_rows(array: Any, row_indices: Any) -> Any:
    """Index the last axis of `array`; a scalar or `None` applies to all rows."""
    return array[..., row_indices] if np.ndim(array) else array


def get_term_mask(term: LoglikTerm, y: Floats) -> Flags | None:
    """Return the mask (row_count,) of the responses `y` that `term` applies to, or `None` for all."""
    return None if term.row_subset == "all" else y > 0 if term.row_subset == "positive" else y == 0


@dataclass(frozen=True)
class TermRows:
    """One additive term of the log-likelihood, with the responses and trials of the rows that it applies to."""

    term: LoglikTerm
    indices: Ints | slice
    y: Floats
    trials: Floats | None

    def select_predictors(self, eta: Mapping[str, Any]) -> dict[str, Any]:
        return {key: select_rows(eta[key], self.indices) for key in self.term.predictor_keys}

    def compute_jet(self, eta: Mapping[str, Any], keys: tuple[str, ...]) -> Jet:
        """Return the derivatives `keys` at its rows, given the predictors `eta` of all rows."""
        return self.term.compute_jet(self.y, self.select_predictors(eta), keys, self.trials)


def iterate_term_rows(distribution: Distribution, y: Floats, trials: Floats | None) -> Iterator[TermRows]:
    """Yield each term that applies to any of the responses `y` (row_count,)."""
    for term in distribution.terms:
        indices = slice(None) if (mask := get_term_mask(term, y)) is None else np.flatnonzero(mask)
        if len(term_y := y[indices]):
            yield TermRows(term, indices, term_y, select_rows(trials, indices))


def compute_row_loglik(distribution: Distribution, y: Floats, eta: Mapping[str, Any], trials: Floats | None) -> Floats:
    """Return the log-likelihood without the terms that are free of the count and occurrence predictors.

    Args:
        distribution: The response distribution.
        y: (row_count,)
        eta: By predictor key, arrays that broadcast, with the rows on the last axis.
        trials: (row_count,), if the family has trials.
    """
    loglik = np.zeros(np.broadcast_shapes(y.shape, *map(np.shape, eta.values())))
    for rows in iterate_term_rows(distribution, y, trials):
        loglik[..., rows.indices] += rows.compute_jet(eta, ("",))[""]
    return loglik
