"""The terms of the rows' log-likelihood, as functions of the latent predictors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.distributions import Jet, LoglikTerm
from hurdlemix.likelihood.derivative_keys import list_derivative_keys
from hurdlemix.likelihood.row_loglik import select_rows
from hurdlemix.runtime.caching import cached_property

_POINT_OVERHEAD = 6  # what using one value costs, in derivative evaluations


@dataclass(frozen=True)
class RowTerm:
    """One additive term on its rows. It depends on d latent predictors and on `fixed_keys`, which have no latents.

    Predictors with `fixed_keys` are passed by key, as a scalar or with one value for each of the submodel's rows.
    """

    term: LoglikTerm
    rows: Ints | slice  # among the submodel's rows
    y: Floats
    trials: Floats | None
    weights: Floats | None
    latent_keys: str
    key_indices: list[int]  # of `latent_keys` among the submodel's
    fixed_keys: str
    costs: list[int] = field(default_factory=list)  # of each jet, in derivative evaluations; threads append to it

    def select_vector(self, vector: Floats) -> Floats:
        """Return its part (d, row_count) of the submodel's `vector` (k, n)."""
        return (vector if len(vector) == len(self.key_indices) else vector[self.key_indices])[:, self.rows]

    def select_matrix(self, matrix: Floats) -> Floats:
        """Return its part (d, d, row_count) of the submodel's `matrix` (k, k, n)."""
        if len(matrix) > len(self.key_indices):
            matrix = matrix[np.ix_(self.key_indices, self.key_indices)]
        return matrix[..., self.rows]

    def select_fixed(self, predictors: Mapping[str, Any]) -> dict[str, Any]:
        return {key: select_rows(predictors[key], self.rows) for key in self.fixed_keys}

    def apply_weights(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights

    def compute_jet(
        self, latent: Any, fixed: Mapping[str, Any], keys: tuple[str, ...], chunk: slice = slice(None)
    ) -> Jet:
        """Return the unweighted jet, without `evaluate_constant`'s terms.

        Args:
            latent: For each of `latent_keys`, an array with the rows of `chunk` on its last axis.
            fixed: From `select_fixed`.
            keys: The derivatives.
            chunk: Of its rows.
        """
        eta = {key: select_rows(values, chunk) for key, values in fixed.items()}
        eta |= dict(zip(self.latent_keys, latent, strict=True))
        y, trials = self.y[chunk], select_rows(self.trials, chunk)
        jet = self.term.compute_jet(y, eta, keys, trials)
        self.costs.append(self.term.estimate_cost(eta, jet) + _POINT_OVERHEAD * jet[""].size)
        if self._has_latent_constant:
            auxiliary = {key: eta[key] for key in self.term.auxiliary_keys}
            constant_keys = tuple(key for key in keys if set(key) <= set(auxiliary))
            constant = self.term.compute_constant(y, auxiliary, constant_keys, trials) or {}
            jet |= {key: jet[key] + values for key, values in constant.items()}
        return jet

    def evaluate_constant(self, fixed: Mapping[str, Any], derivative_order: int) -> Jet:
        """Return the unweighted jet, by row, of the terms that depend on no latent predictor."""
        if self._has_latent_constant:
            return {}
        keys = list_derivative_keys(derivative_order, self.term.auxiliary_keys)
        if self.trials is not None or not self.term.family.discrete or any(map(np.ndim, fixed.values())):
            return self.term.compute_constant(self.y, fixed, keys, self.trials) or {}
        responses, labels = self._distinct_responses
        jet = self.term.compute_constant(responses, fixed, keys, None) or {}
        return {key: values[labels] for key, values in jet.items()}

    @cached_property
    def _has_latent_constant(self) -> bool:
        return self.fixed_keys != self.term.auxiliary_keys

    @cached_property
    def _distinct_responses(self) -> tuple[Floats, Ints]:
        return np.unique(self.y, return_inverse=True)
