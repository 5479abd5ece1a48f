"""A family, a link and a kind of zeros: the distribution of a response given its predictors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hurdlemix.arrays import Flags, Floats, split_indices
from hurdlemix.distributions import truncation
from hurdlemix.distributions.families import FAMILIES, Family
from hurdlemix.distributions.links import LINKS, Link, PoissonLink
from hurdlemix.distributions.numerics.jets import VALUE_KEYS, Predictors
from hurdlemix.distributions.numerics.special import compute_log1mexp
from hurdlemix.distributions.terms import (
    PREDICTOR_KEYS,
    InflatedZeroTerm,
    LoglikTerm,
    OccurrenceTerm,
    ParentTerm,
    PoissonLinkTerm,
    TruncatedParentTerm,
    compute_parent_location,
)
from hurdlemix.errors import FormulaError, validate_choice

ZEROS = ("hurdle", "inflated", "plain", "truncated")
KINDS = ("mean", "occurrence", "positive_mean", "parent_mean", "at_risk")
# Beyond this magnitude of an auxiliary predictor, every family equals its limit to rounding error.
_AUXILIARY_LIMIT = 60.0
_BLOCK_SIZE = 1 << 16

ignore_float_errors = np.errstate(all="ignore")


@dataclass(frozen=True, init=False, repr=False)
class Distribution:
    """The distribution of a response given its predictors c (count), o (occurrence), d (dispersion) and s (shape).

    Methods take `eta`, the predictors by key, and broadcast. An infinite predictor gives the limit. Without o in
    `eta`, occurrence is certain and does not scale the parent.

    Raises:
        FormulaError: If a name is unknown or the combination has no meaning.
    """

    family: type[Family]
    link: Link
    zeros: str

    def __init__(self, family: str = "nb2", link: str = "logit", zeros: str = "hurdle") -> None:
        object.__setattr__(self, "family", FAMILIES[validate_choice("family", family, FAMILIES, FormulaError)])
        object.__setattr__(self, "link", LINKS[validate_choice("link", link, LINKS, FormulaError)])
        object.__setattr__(self, "zeros", validate_choice("zeros", zeros, ZEROS, FormulaError))
        if zeros == "inflated" and not self.family.has_zero_mass:
            raise FormulaError(f"family={family!r} has no zeros of its own to inflate: use zeros='hurdle'.")
        if link != "logit" and not self.has_occurrence:
            raise FormulaError(f"link={link!r} is for the occurrence part, which zeros={zeros!r} lacks: leave it out.")
        if self.link.scales_positive_mean and (self.family.has_zero_mass or self.family.mean_link != "log"):
            raise FormulaError(
                f"link={link!r} is for positive amounts, not family={family!r}: "
                "use family='gamma', 'lognormal' or 'gengamma', or link='cloglog'."
            )

    def __repr__(self) -> str:
        return f"Distribution(family={self.family.name!r}, link={self.link.name!r}, zeros={self.zeros!r})"

    @property
    def has_occurrence(self) -> bool:
        """Whether the model has an occurrence part."""
        return self.zeros in ("hurdle", "inflated")

    @property
    def is_truncated(self) -> bool:
        """Whether the parent is conditioned on Y > 0."""
        return self.zeros in ("hurdle", "truncated")

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the parts that have a predictor."""
        return ("count",) + ("occurrence",) * self.has_occurrence + self.family.auxiliary_parts

    @property
    def auxiliary_keys(self) -> str:
        """The keys of the predictors that have fixed effects only."""
        return "".join(PREDICTOR_KEYS[part] for part in self.family.auxiliary_parts)

    @property
    def terms(self) -> tuple[LoglikTerm, ...]:
        """The terms whose sum is the log-likelihood; the parent's term comes first."""
        keys, model = "c" + self.auxiliary_keys, (self.family, self.link)
        joint_keys = "".join(sorted(keys + "o"))
        term_type = TruncatedParentTerm if self.is_truncated and self.family.has_zero_mass else ParentTerm
        if not self.has_occurrence:
            return (term_type("all", keys, *model),)
        if self.link.scales_positive_mean:
            return PoissonLinkTerm("positive", joint_keys, *model), OccurrenceTerm("all", "o", *model)
        parent = term_type("positive", keys, *model)
        if self.zeros == "hurdle":
            return parent, OccurrenceTerm("all", "o", *model)
        return parent, OccurrenceTerm("positive", "o", *model), InflatedZeroTerm("zero", joint_keys, *model)

    @property
    def mean_factors(self) -> tuple[str, str] | None:
        """The two kinds whose product is the mean. Only a link that scales the positive mean puts o in the second."""
        return {"hurdle": ("occurrence", "positive_mean"), "inflated": ("at_risk", "parent_mean")}.get(self.zeros)

    def select_informative_rows(self, part: str, y: Floats) -> Flags | None:
        """Return the mask of the rows whose likelihood depends on `part`; `None` for all."""
        if part == "occurrence":
            return None
        mask = self.family.select_informative_rows(part, y)
        if self.zeros != "hurdle":
            return mask
        return y > 0 if mask is None else mask & (y > 0)

    @ignore_float_errors
    def estimate_start(self, y: Floats, trials: Any = None) -> dict[str, float]:
        """Return moment estimates of constant predictors."""
        rows = y > 0 if self.has_occurrence and np.any(y > 0) else slice(None)
        estimates = self.family.start(y[rows], trials[rows] if self.family.needs_trials else trials)
        eta = dict(zip("c" + self.auxiliary_keys, map(float, estimates), strict=False))
        if self.has_occurrence:
            fraction: Any = (np.count_nonzero(y) + 0.5) / (len(y) + 1)
            if self.zeros == "inflated":
                parent_fraction = np.mean(truncation.compute_positive_probability(self._make_parent(eta, trials)))
                fraction = min(fraction / parent_fraction, max(fraction, 0.9))
            eta["o"] = float(self.link(fraction))
            eta["c"] -= float(self._get_parent_predictors(eta)["c"] - eta["c"])
        return eta

    @ignore_float_errors
    def check_response(self, y: Floats, trials: Any = None) -> tuple[int, str] | None:
        """Return the index of the first impossible response with the reason and a remedy, or `None`."""
        checks = [
            (~np.isfinite(y), "is not finite: correct or remove it"),
            (y < 0, "is negative: the response must be zero or more, so recode any missing-value codes as missing"),
            *self.family.rules(y, trials),
        ]
        if self.zeros == "truncated" or (self.zeros == "plain" and not self.family.has_zero_mass):
            model = f"family={self.family.name!r} with zeros={self.zeros!r}"
            checks.append((y == 0, f"is impossible under {model}: use zeros='hurdle', or keep the positive rows"))
        failures = [(int(np.argmax(mask)), reason) for mask, reason in checks if mask.any()]
        if not failures:
            return None
        index, reason = min(failures, key=lambda item: item[0])
        return index, f"{y[index]:.15g} {reason}"

    @ignore_float_errors
    def compute_expectation(self, kind: str, eta: Predictors, trials: Any = None) -> Floats:
        """Return a mean or a probability given the predictors; `kind` is one of `KINDS`."""
        if validate_choice("kind", kind, KINDS) == "at_risk" and self.zeros != "inflated":
            raise ValueError("kind='at_risk' needs zeros='inflated': for P(Y > 0) use kind='occurrence'.")
        if kind == "parent_mean":
            return self.family.mean_at(self._get_parent_predictors(eta), trials)
        if kind == "positive_mean":
            return self._compute_positive_mean(eta, trials)
        q = self._compute_q(eta)
        if kind == "at_risk":
            return q
        if kind == "mean":
            return _weight_by(
                q, self.compute_expectation("positive_mean" if self.is_truncated else "parent_mean", eta, trials)
            )
        if self.is_truncated:
            return q if self.has_occurrence else np.ones(np.shape(eta["c"]))
        return _weight_by(q, -np.expm1(-self._compute_hazard(eta, trials)))

    @ignore_float_errors
    def compute_variance(self, eta: Predictors, trials: Any = None, is_local: bool = False) -> Floats:
        """Return Var(Y) given the predictors; if `is_local`, from `Family.compute_local_variance`."""
        parent, q = self._make_parent(eta, trials), self._compute_q(eta)
        mean = self.family.mean_at(parent.eta, parent.trials)
        variance = parent.compute_local_variance() if is_local else parent.variance()
        if self.is_truncated:
            hazard = truncation.compute_hazard(parent)
            positive_probability = -np.expm1(-hazard)
            mean = mean / positive_probability
            variance = np.maximum(variance / positive_probability - mean * mean * np.exp(-hazard), 0)
        return _weight_by(q, variance + _weight_by(1 - q, mean * mean))

    @ignore_float_errors
    def logpmf(self, y: Floats, eta: Predictors, trials: Any = None) -> Floats:
        """Return log P(Y = y); a log density at positive amounts."""
        y = np.asarray(y, dtype=float)
        o = np.asarray(eta.get("o", np.inf) if self.has_occurrence else np.inf, dtype=float)
        log_q, at_zero = self.link.compute_log_probability(o), self.link.compute_log_complement(o)
        at_positive = log_q + self._compute_log_density(y, eta, trials, self.is_truncated)
        if not self.is_truncated:
            at_zero = np.where(log_q == -np.inf, 0.0, np.logaddexp(at_zero, log_q - self._compute_hazard(eta, trials)))
        return np.where(y == 0, at_zero, np.where(log_q == -np.inf, -np.inf, at_positive))

    @ignore_float_errors
    def positive_logpmf(self, y: Floats, eta: Predictors, trials: Any = None) -> Floats:
        """Return log P(Y = y | Y > 0)."""
        return self._compute_log_density(np.asarray(y, dtype=float), eta, trials, is_truncated=True)

    @ignore_float_errors
    def cdf(self, y: Floats, eta: Predictors, trials: Any = None) -> Floats:
        """Return P(Y <= y)."""
        occurrence = self.compute_expectation("occurrence", eta, trials)
        at_zero = 1 - occurrence
        if not self.is_truncated:
            q = self._compute_q(eta)
            at_zero = 1 - q + _weight_by(q, np.exp(-self._compute_hazard(eta, trials)))
        total = np.minimum(at_zero + _weight_by(occurrence, self.positive_cdf(y, eta, trials)), 1.0)
        return np.where(np.less(y, 0), 0.0, total)

    @ignore_float_errors
    def positive_cdf(self, y: Floats, eta: Predictors, trials: Any = None) -> Floats:
        """Return P(Y <= y | Y > 0)."""
        y = np.floor(y) if self.family.discrete else np.asarray(y)
        shape, y, eta, trials = _flatten_arrays(y, *self._clip_predictors(eta, trials))
        result = np.where(np.isnan(sum(eta.values(), y)), np.nan, y > 0)
        interior_rows = np.flatnonzero((result == 1) & self.family.is_in_support(y, trials) & (y != trials))
        for rows in split_indices(interior_rows, _BLOCK_SIZE):
            result[rows] = truncation.compute_positive_cdf(self.family.from_rows(eta, trials, rows), y[rows])
        return result.reshape(shape)

    @ignore_float_errors
    def sample(self, rng: np.random.Generator, eta: Predictors, trials: Any = None) -> Floats:
        """Return one exact draw, as a float, for each element; NaN where it depends on a NaN predictor."""
        shape, q, eta, trials = _flatten_arrays(self._compute_q(eta), *self._clip_predictors(eta, trials))
        from_parent = rng.random(len(q)) < q
        draws = np.where(np.isnan(q) | (from_parent & np.isnan(sum(eta.values(), trials))), np.nan, 0.0)
        for rows in split_indices(np.flatnonzero(from_parent & (draws == 0)), _BLOCK_SIZE):
            parent = self.family.from_rows(eta, trials, rows)
            draws[rows] = truncation.sample_positive(parent, rng) if self.is_truncated else parent.sample(rng)
        return draws.reshape(shape)

    def _compute_q(self, eta: Predictors) -> Floats:
        """Return the inverse link of the occurrence predictor, or 1 if there is none."""
        if not self.has_occurrence or "o" not in eta:
            return np.ones(())
        return self.link.compute_probability(np.asarray(eta["o"], dtype=float))

    def _get_parent_predictors(self, eta: Predictors) -> dict[str, Any]:
        """Return the parent's c, unclipped, and its auxiliary predictors."""
        parent_eta = {key: self._clip_auxiliary(key, eta) for key in self.auxiliary_keys}
        parent_eta["c"] = np.asarray(eta["c"], dtype=float)
        if (is_degenerate := self.family.select_degenerate_rows(eta)) is not None and is_degenerate.any():
            parent_eta = {key: np.where(is_degenerate & np.isnan(each), 0.0, each) for key, each in parent_eta.items()}
        if isinstance(self.link, PoissonLink):
            o = np.maximum(eta.get("o", -np.inf), self.link.predictor_bounds[0])
            parent_eta["c"] = compute_parent_location(self.family, self.link, parent_eta | {"o": o}, VALUE_KEYS)[""]
        return parent_eta

    def _clip_auxiliary(self, key: str, eta: Predictors) -> Any:
        minimum = self.family.dispersion_floor if key == "d" else None
        values = np.clip(eta[key], -_AUXILIARY_LIMIT if minimum is None else minimum, _AUXILIARY_LIMIT)
        if np.isnan(values).any():
            # Where c alone gives a point mass, an unknown auxiliary predictor has no effect.
            is_degenerate = np.equal(eta["c"], -np.inf) & (
                self.family.collapses_to_one or not (self.is_truncated and self.family.discrete)
            )
            is_degenerate |= np.equal(eta["c"], np.inf) & self.family.needs_trials
            values = np.where(is_degenerate & np.isnan(values), 0.0, values)
        # The families' fast paths take a scalar; `_clip_predictors` restores the shape.
        return values.flat[0] if values.size > 1 and values.min() == values.max() else values

    def _clip_predictors(self, eta: Predictors, trials: Any) -> tuple[dict[str, Any], Any]:
        """Return the parent's predictors, within the range of its formulas, and the trials. c has the full shape."""
        parent_eta = self._get_parent_predictors(eta)
        c = np.clip(parent_eta["c"], *self.family.predictor_bounds)
        trials = np.asarray(trials if self.family.needs_trials else np.inf, dtype=float)
        shape = np.broadcast_shapes(c.shape, trials.shape, *(np.shape(eta[key]) for key in self.auxiliary_keys))
        return parent_eta | {"c": np.broadcast_to(c, shape)}, trials

    def _make_parent(self, eta: Predictors, trials: Any) -> Family:
        return self.family(*self._clip_predictors(eta, trials))

    def _compute_hazard(self, eta: Predictors, trials: Any) -> Floats:
        hazard = truncation.compute_hazard(self._make_parent(eta, trials))
        return hazard * (np.asarray(eta["c"]) != -np.inf) if self.family.has_zero_mass else hazard

    def _compute_positive_mean(self, eta: Predictors, trials: Any) -> Floats:
        if not self.family.has_zero_mass:
            return self.compute_expectation("parent_mean", eta, trials)
        parent = self._make_parent(eta, trials)
        mean = self.family.mean_at({**parent.eta, "c": np.maximum(eta["c"], parent.c)}, parent.trials)
        mean = mean / truncation.compute_positive_probability(parent)
        return np.maximum(mean, 1.0) if self.family.discrete else mean * (np.asarray(eta["c"]) != -np.inf)

    def _compute_log_density(self, y: Floats, eta: Predictors, trials: Any, is_truncated: bool) -> Floats:
        parent = self._make_parent(eta, trials)
        is_possible = self.family.is_in_support(y, parent.trials) & (y != 0)
        value = parent.compute_log_density(np.where(is_possible, y, 1.0 if self.family.discrete else 0.5))
        if is_truncated:
            value = value - compute_log1mexp(truncation.compute_hazard(parent))
        if self.family.discrete:
            value = np.minimum(value, 0.0)
        return np.where(is_possible, value, np.where(np.isnan(y + parent.trials), np.nan, -np.inf))


def _weight_by(probability: Floats, value: Floats) -> Floats:
    """Return probability * value, which is 0 where the probability is 0 even if the value is NaN."""
    product = probability * value
    return product if np.all(probability) else np.where(probability == 0, 0.0, product)


def _flatten_arrays(values: Any, eta: Predictors, trials: Any) -> tuple[tuple[int, ...], Floats, Predictors, Any]:
    """Return the common shape and the arguments flattened to it. Scalar trials and auxiliary predictors stay scalar."""
    shape = np.broadcast_shapes(*map(np.shape, (values, trials, *eta.values())))

    def flatten_array(array: Any, keep_scalar: bool) -> Any:
        return array if keep_scalar and not np.ndim(array) else np.broadcast_to(array, shape).ravel()

    flat_eta = {key: flatten_array(array, keep_scalar=key != "c") for key, array in eta.items()}
    return shape, flatten_array(values, keep_scalar=False), flat_eta, flatten_array(trials, keep_scalar=True)
