"""The additive terms of a row's log-likelihood. Truncation and inflation are written here once, for any family."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints, compute_max, compute_min
from hurdlemix.distributions.families import Family
from hurdlemix.distributions.links import Link, PoissonLink
from hurdlemix.distributions.numerics.jets import (
    Jet,
    Keys,
    Predictors,
    compose_jet,
    compute_log1mexp_jet,
    get_max_order,
    list_outer_keys,
    select_keys,
    substitute_jet,
)
from hurdlemix.distributions.tabulated import compute_tabulated_jet

PREDICTOR_KEYS = {"count": "c", "occurrence": "o", "dispersion": "d", "shape": "s"}

_CALL_OVERHEAD = 20_000  # in derivative evaluations
# One row's auxiliary predictor can diverge while another's is still converging, and its exponential would overflow.
_MAX_AUXILIARY_MAGNITUDE = 300.0
_ZERO: Any = np.float64(0)


@dataclass(frozen=True)
class LoglikTerm:
    """One term of the log-likelihood: its jet plus its constant, on a subset of the rows.

    Attributes:
        row_subset: `"all"`, `"positive"` or `"zero"`.
        predictor_keys: The keys of the predictors that it depends on.
    """

    row_subset: str
    predictor_keys: str
    family: type[Family]
    link: Link

    @property
    def has_unit_limit(self) -> bool:
        """Whether a row's likelihood converges to 1 in its direction of recession."""
        return True

    @cached_property
    def auxiliary_keys(self) -> str:
        """The keys of its predictors that have fixed effects only."""
        return "".join(key for key in self.predictor_keys if key not in "co")

    @cached_property
    def predictor_bounds(self) -> dict[str, tuple[float, float]]:
        """By key, the range in which its formulas are used. Beyond that it is extrapolated."""
        bounds = {"c": self.family.predictor_bounds, "o": self.link.predictor_bounds}
        return {key: each for key, each in bounds.items() if key in self.predictor_keys}

    def compute_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Floats | None = None) -> Jet:
        """Return the derivatives named by `keys`, at the full broadcast shape. The caller sets `np.errstate`."""
        excesses = {}
        for key, (low, high) in self.predictor_bounds.items():
            if (values := eta[key]).size and not low <= compute_min(values) <= compute_max(values) <= high:
                clipped = np.clip(values, low, high)
                excesses[key] = values - clipped
                eta = {**eta, key: clipped}
        required_keys = tuple(dict.fromkeys((*keys, *excesses))) if excesses else keys
        jet = self._compute_jet(y, eta, select_keys(required_keys, self.predictor_keys), trials)
        for key, excess in excesses.items():
            # A tangent that rises beyond the bound has no upper limit, so the term is constant there instead.
            if (is_rising := jet[key] * excess > 0).any():
                jet |= {name: np.where(is_rising, 0.0, term) for name, term in jet.items() if key in name}
            jet[""] = jet[""] + jet[key] * excess
        shape = jet[""].shape
        return {
            key: term if (term := jet.get(key, _ZERO)).shape == shape else np.broadcast_to(term, shape) for key in keys
        }

    def estimate_cost(self, eta: Predictors, jet: Jet) -> int:
        """Return the cost of computing and using `jet`, in derivative evaluations."""
        point_cost = len(jet) + (self.link.extra_cost if "o" in self.predictor_keys else 0)
        parent_cost = eta["c"].size * self.family.estimate_extra_cost(eta) if "c" in self.predictor_keys else 0
        return _CALL_OVERHEAD + jet[""].size * point_cost + parent_cost

    def compute_constant(self, y: Floats, eta: Predictors, keys: Keys, trials: Floats | None = None) -> Jet | None:
        """Return the jet of the terms that depend on the auxiliary predictors only; `None` if there are none."""
        return None

    def get_recession_signs(self, y: Floats, trials: Floats | None = None) -> Ints:
        """Return +1 or -1 where a row's likelihood increases as its first predictor goes to +inf or -inf, else 0."""
        return np.zeros(len(y), dtype=np.int8)

    def _compute_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        raise NotImplementedError

    def _make_parent(self, eta: Predictors, trials: Any) -> Any:
        return self.family({"c": eta["c"], **self._clip_auxiliary(eta)}, trials)

    def _clip_auxiliary(self, eta: Predictors) -> dict[str, Any]:
        bound = _MAX_AUXILIARY_MAGNITUDE
        return {key: eta[key].clip(-bound, bound) if np.ndim(eta[key]) else eta[key] for key in self.auxiliary_keys}


class OccurrenceTerm(LoglikTerm):
    """log q for a positive response and log(1 - q) for a zero."""

    def _compute_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        return self.link.compute_jet(y > 0, eta["o"], keys)

    def get_recession_signs(self, y: Floats, trials: Floats | None = None) -> Ints:
        return np.where(y > 0, 1, -1).astype(np.int8)


class ParentTerm(LoglikTerm):
    """log f(y)."""

    min_value = 0

    def _compute_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        if self.family.tabulated:
            return compute_tabulated_jet(self.compute_direct_jet, y, eta, keys, trials)
        return self.compute_direct_jet(y, eta, keys, trials)

    def compute_direct_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        """Return the jet from the family's formulas, never from a table."""
        return self._make_parent(eta, trials).density(y, keys)

    def compute_constant(self, y: Floats, eta: Predictors, keys: Keys, trials: Any = None) -> Jet:
        eta = self._clip_auxiliary(eta)
        jet = self.family.constant(y, eta, keys, trials)
        zeros = np.zeros(np.broadcast(y, *eta.values()).shape)
        return {key: zeros + jet.get(key, 0.0) for key in keys}

    def get_recession_signs(self, y: Floats, trials: Floats | None = None) -> Ints:
        signs = super().get_recession_signs(y)
        if self.family.has_zero_mass:
            signs -= y == self.min_value
        if self.family.needs_trials:
            signs[y == trials] = 1
        return signs


class TruncatedParentTerm(ParentTerm):
    """log f(y) - log(1 - f(0))."""

    min_value = 1

    @property
    def has_unit_limit(self) -> bool:
        return self.family.collapses_to_one

    def compute_direct_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        parent = self._make_parent(eta, trials)
        density, hazard = parent.density(y, keys), parent.hazard(keys)
        del parent  # frees memory that is still in the CPU cache for the arrays that follow
        return compute_log1mexp_jet(hazard, keys, sign=-1, onto=density)


class PoissonLinkTerm(ParentTerm):
    """log f(y) for a parent whose mean is exp(c) n / q, with the n and q of the Poisson link."""

    @cached_property
    def predictor_bounds(self) -> dict[str, tuple[float, float]]:
        """None: a large o can cancel a large negative c, so only the parent's own predictor is bounded."""
        return {}

    @cached_property
    def _parent_term(self) -> ParentTerm:
        return ParentTerm(self.row_subset, "c" + self.auxiliary_keys, self.family, self.link)

    def compute_direct_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        assert isinstance(self.link, PoissonLink)
        location = compute_parent_location(self.family, self.link, {**eta, **self._clip_auxiliary(eta)}, keys)
        parent_keys = list_outer_keys(keys, tuple(location), self._parent_term.predictor_keys)
        density = self._parent_term.compute_jet(y, {**eta, "c": location[""]}, parent_keys, trials)
        return substitute_jet(density, location, keys)


def compute_parent_location(family: type[Family], link: PoissonLink, eta: Predictors, keys: Keys) -> Jet:
    """Return the jet of the parent's own count predictor under the Poisson link."""
    scale, shift = link.compute_log_scale(eta["o"], select_keys(keys, "o")), family.compute_log_mean_shift(eta)
    location = scale | {key: -term for key, term in shift.items()}
    return location | {"": eta["c"] + scale[""] - shift.get("", 0.0), "c": np.ones(())}


class InflatedZeroTerm(LoglikTerm):
    """log(1 - q + q f(0)): a structural zero, or a sampling zero from the parent."""

    def _compute_jet(self, y: Floats, eta: Predictors, keys: Keys, trials: Any) -> Jet:
        link_keys, parent_keys = select_keys(keys, "o"), select_keys(keys, "c" + self.auxiliary_keys)
        hazard = self._make_parent(eta, trials).hazard(parent_keys)
        jet, structural_weight, sampling_weight, log_odds = self.link.compute_zero_mixture(
            eta["o"], hazard[""], link_keys
        )
        if (max_order := get_max_order(keys)) == 0:
            return jet
        # Derivatives are posterior means over the two sources, plus higher cumulants of their log odds.
        negated_weight = -sampling_weight
        jet |= {key: negated_weight * hazard[key] for key in parent_keys if key}
        if max_order == 1:
            return jet
        log_odds |= {key: hazard[key] for key in parent_keys if key}
        variance = structural_weight * sampling_weight
        third_cumulant = variance * (sampling_weight - structural_weight) if max_order > 2 else None
        return compose_jet([None, None, variance, third_cumulant], log_odds, keys, onto=jet)
