"""The interface of a family. The class is the family; an instance is that parent at given predictors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.distributions.numerics.jets import VALUE_KEYS, Jet, Keys, Predictors
from hurdlemix.distributions.numerics.special import compute_saturated_poisson
from hurdlemix.distributions.numerics.summation import make_summation_rule

# The mask of the rows that fail a check, and the reason with a remedy.
ResponseCheck = tuple[Flags, str]

# A sampled amount that underflows is raised to this, so that it is not taken for a zero.
MIN_AMOUNT = float(np.finfo(float).tiny)

ZERO_VARIANCE_MESSAGE = (
    "the predictors give the positive values exactly: look for a predictor that is a copy of the response"
)
EXTREME_VARIANCE_MESSAGE = (
    "the positive values span too many orders of magnitude: check for zeros stored as tiny numbers"
)
POISSON_LIMIT_MESSAGE = (
    "the counts vary no more than a Poisson's, so this is the Poisson fit: "
    "use family='poisson', or family='compois' if they vary less"
)


@dataclass(frozen=True)
class AuxiliaryConstraint:
    """Require g >= 0 on every row, for a function g of the auxiliary predictors.

    Attributes:
        compute_jet: Returns g and its first derivatives. The half-space of any linearisation of g is feasible.
        message: A sentence on what an active constraint means, with a remedy.
    """

    compute_jet: Callable[[Predictors], Jet]
    message: str


def make_bound(subject: str, key: str, sign: int, bound: float, reason: str) -> AuxiliaryConstraint:
    """Return a lower (`sign` = -1) or upper (`sign` = +1) bound on the predictor `key`."""
    message = f"{subject} is at its {'upper' if sign > 0 else 'lower'} bound: {reason}."
    return AuxiliaryConstraint(lambda eta: {"": sign * (bound - eta[key]), key: np.full((), -float(sign))}, message)


class Family:
    """A parent distribution f at the predictors `c` (count), `d` (dispersion) and `s` (shape), which broadcast.

    Attributes:
        name: The value of the `family` option.
        title: Its name in a sentence.
        discrete: Whether f is a distribution of counts.
        has_zero_mass: Whether f(0) > 0, so that f can be truncated or inflated.
        default_zeros: The default of the `zeros` option.
        auxiliary_parts: The parts that have fixed effects only, out of "dispersion" and "shape".
        dispersion_meaning: What `d` sets, if it is used.
        shape_meaning: What `s` sets, if it is used.
        shape_term: The name of a constant shape parameter; `None` if the shape takes a formula.
        shape_bounds: The open interval of the values of s at which f is a distribution.
        has_edge_at_shape_bound: Whether f is nearly discontinuous at a bound on s, so that inference is not regular.
        max_value: The upper end of the support, if it has no trials.
        needs_trials: Whether `trials` is used.
        dispersion_floor: The minimum `d` at which f is a distribution, if there is one.
        mean_link: How `c` relates to the mean.
        dispersion_limits: What `d` diverging to +inf or -inf means, with a remedy.
        predictor_bounds: The range of c in which the formulas are used. The log-likelihood is extrapolated beyond it.
        collapses_to_one: Whether the truncated distribution converges to a point mass at 1 as the mean goes to 0.
        tabulated: Whether this family of counts out of trials is costly enough to be interpolated.
        relative_cost: Its worst-case time relative to other families, which reduces the node budget.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    discrete: ClassVar[bool] = False
    has_zero_mass: ClassVar[bool] = False
    default_zeros: ClassVar[str] = "hurdle"
    auxiliary_parts: ClassVar[tuple[str, ...]] = ("dispersion",)
    has_dispersion: ClassVar[bool]
    dispersion_meaning: ClassVar[str]
    shape_meaning: ClassVar[str]
    shape_term: ClassVar[str | None] = None
    shape_bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    has_edge_at_shape_bound: ClassVar[bool] = False
    max_value: ClassVar[float] = np.inf
    needs_trials: ClassVar[bool] = False
    dispersion_floor: ClassVar[float | None] = None
    mean_link: ClassVar[str] = "log"
    dispersion_limits: ClassVar[dict[int, str]] = {}
    predictor_bounds: ClassVar[tuple[float, float]] = (-100.0, 100.0)
    collapses_to_one: ClassVar[bool] = False
    tabulated: ClassVar[bool] = False
    relative_cost: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        cls.has_dispersion = "dispersion" in cls.auxiliary_parts

    def __init__(self, eta: Predictors, trials: Floats) -> None:
        self.eta, self.trials = eta, trials
        self.c: Floats = eta["c"]
        self.d: Floats = eta.get("d", 0.0)
        self.s: Floats = eta.get("s", 0.0)
        self.prepare()

    def prepare(self) -> None:
        """Compute the intermediate values that the other methods use."""

    @classmethod
    def estimate_extra_cost(cls, eta: Predictors) -> int:
        """Return the cost per point beyond a simple family's, in derivative evaluations."""
        return 50 if cls.tabulated else 0

    def density(self, y: Floats, keys: Keys) -> Jet:
        """Return the jet of log f(y) minus `constant`. With `has_zero_mass`, in distinct new arrays of full shape."""
        raise NotImplementedError

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        """Return the jet of the terms of log f(y) that do not depend on c."""
        raise NotImplementedError

    @classmethod
    def mean_at(cls, eta: Predictors, trials: Floats) -> Floats:
        """Return the mean, for any c including the infinite."""
        return np.exp(eta["c"])

    @classmethod
    def compute_log_mean_shift(cls, eta: Predictors) -> Jet:
        """Return the jet of log(mean) - c, for a family with a log link."""
        return {}

    def variance(self) -> Floats:
        raise NotImplementedError

    def compute_local_variance(self) -> Floats:
        """Return a finite variance, (width of f as a function of c)^2 times (slope of the mean in c)^2."""
        return self.variance()

    def cdf(self, y: Floats) -> Floats:
        """Return P(Y <= y), for y in the support. A family with `has_zero_mass` may omit this."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator) -> Floats:
        """Return one draw for each element of `c`, which has the full shape."""
        raise NotImplementedError

    @classmethod
    def start(cls, y: Floats, trials: Floats) -> tuple[float, ...]:
        """Return moment estimates of a constant c, then of each auxiliary predictor."""
        raise NotImplementedError

    @classmethod
    def get_min_dispersion(cls, y: Floats) -> float | None:
        """Return the minimum d that a fit may reach."""
        return cls.dispersion_floor

    @classmethod
    def list_constraints(cls, y: Floats, weights: Floats | None) -> list[AuxiliaryConstraint]:
        """Return the constraints that a fit to `y`, with any frequency `weights`, must satisfy."""
        minimum = cls.get_min_dispersion(y)
        return [] if minimum is None else [make_bound("The dispersion", "d", -1, minimum, cls.dispersion_limits[-1])]

    @classmethod
    def describe_invalid_predictors(cls, eta: Predictors, tolerance: float) -> str | None:
        """Return why f is no distribution at these auxiliary predictors, with a remedy; `None` if it is one."""
        if cls.dispersion_floor is not None and np.min(eta["d"]) < cls.dispersion_floor - tolerance:
            return f"a dispersion below {cls.dispersion_floor:g}: raise it"
        low, high = cls.shape_bounds
        if "s" in eta and not low < np.min(eta["s"]) <= np.max(eta["s"]) < high:
            return f"a {cls.shape_term} that is not between {low:g} and {high:g}: correct it"
        return None

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        """Return the family's checks of a finite, non-negative response."""
        return []

    @classmethod
    def is_in_support(cls, y: Floats, trials: Floats) -> Flags:
        """Return where f(y) can be above zero."""
        return (y > 0) & (y < np.inf)

    @classmethod
    def is_atom(cls, y: Floats) -> Flags:
        """Return where a positive y has a probability, not a density."""
        return np.full(np.shape(y), cls.discrete)

    @classmethod
    def has_atom_at_maximum(cls) -> bool:
        """Return whether f has a density below `max_value`, and a probability at it."""
        return not cls.discrete and bool(cls.is_atom(np.array(cls.max_value)))

    @classmethod
    def select_informative_rows(cls, part: str, y: Floats) -> Flags | None:
        """Return the mask of the rows whose f(y) depends on `part`; `None` for all."""
        return None

    @classmethod
    def get_shape_recession_signs(cls, y: Floats) -> Ints | None:
        """Return +1 or -1 where f(y) increases monotonically as s goes to +inf or -inf; `None` if it never does."""
        return None

    @classmethod
    def describe_shape_separation(cls, y: Floats) -> tuple[str, str]:
        """Return what responses that separate the shape have in common, and a sentence with a remedy."""
        raise NotImplementedError

    @classmethod
    def select_degenerate_rows(cls, eta: Predictors) -> Flags | None:
        """Return where s alone makes f a point mass, so that c and d have no effect; `None` if it never does."""
        return None

    def compute_log_density(self, y: Floats) -> Floats:
        """Return log f(y), constants included."""
        return self.density(y, VALUE_KEYS)[""] + self.constant(y, self.eta, VALUE_KEYS, self.trials)[""]

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the parent at the indices `rows` of 1-d predictors."""
        return self.from_rows(self.eta, self.trials, rows)

    @classmethod
    def from_rows(cls, eta: Predictors, trials: Floats, rows: np.ndarray) -> Self:
        """Return the parent at the indices `rows` of 1-d or scalar predictors and trials."""
        subset = {key: values[rows] if np.ndim(values) else values for key, values in eta.items()}
        return cls(subset, trials[rows] if np.ndim(trials) else trials)


class ZeroMassFamily(Family):
    """A parent with f(0) > 0, which can be truncated or inflated."""

    has_zero_mass = True

    def hazard(self, keys: Keys) -> Jet:
        """Return the jet of -log f(0), to full relative accuracy. Its arrays may be shared."""
        raise NotImplementedError

    def compute_positive_mass(self, y: Floats) -> Floats:
        """Return P(0 < Y <= y) for 1-d arrays."""
        raise NotImplementedError

    def sample_positive(self, rng: np.random.Generator) -> Floats:
        """Return one draw given Y > 0 for each element, in a time that does not depend on f(0)."""
        raise NotImplementedError


class CountFamily(ZeroMassFamily):
    """A parent on 0, 1, 2, ..."""

    discrete = True
    collapses_to_one = True

    def compute_next_mass(self, mass: Floats, y: int) -> Floats:
        """Return f(y), given `mass` = f(y - 1)."""
        return np.exp(self.compute_log_density(np.array(float(y))))

    def compute_positive_mass(self, y: Floats) -> Floats:
        mean = self.mean_at(self.eta, self.trials)
        rule = make_summation_rule(np.ones(len(y)), y, mean, np.sqrt(self.variance()), self.trials)
        log_masses = self.select_rows(rule.sum_indices).compute_log_density(rule.nodes)
        return rule.sum_terms(rule.weights * np.exp(log_masses))

    @classmethod
    def constant(cls, y: Floats, eta: Predictors, keys: Keys, trials: Floats) -> Jet:
        return {"": compute_saturated_poisson(y)}

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        return [
            (y != np.floor(y), "is not a whole number: for amounts use family='gamma' or family='lognormal'"),
            (y > 2.0**53, "is too large to be held as an exact count: use family='gamma' or family='lognormal'"),
        ]

    @classmethod
    def is_in_support(cls, y: Floats, trials: Floats) -> Flags:
        return (y >= 0) & (y == np.floor(y)) & (y <= trials) & (y < np.inf)


class CountFamilyWithTails(CountFamily):
    """A count parent whose `cdf` and `survival` have closed forms."""

    def survival(self, y: Floats) -> Floats:
        """Return P(Y > y), to full relative accuracy when f(0) is near 1."""
        raise NotImplementedError

    def compute_positive_mass(self, y: Floats) -> Floats:
        hazard = self.hazard(VALUE_KEYS)[""]
        mass = self.cdf(y) - np.exp(-hazard)
        rare_rows = np.flatnonzero(hazard < 0.01)
        mass[rare_rows] = -np.expm1(-hazard[rare_rows]) - self.select_rows(rare_rows).survival(y[rare_rows])
        return mass


class AmountFamily(Family):
    """A parent with a density on the positive half-line."""

    @classmethod
    def rules(cls, y: Floats, trials: Floats) -> list[ResponseCheck]:
        is_extreme = (y > 1e35) | ((y > 0) & (y.max(initial=0) < 1e-30))
        return [(is_extreme, "is outside the range from 1e-30 to 1e35 that amounts may take: change the units")]


def compute_mean_and_dispersion_index(y: Floats) -> tuple[float, float]:
    """Return a sample's mean and variance-to-mean ratio, both at least 0.01."""
    mean = max(float(y.mean()), 0.01)
    return mean, max(float(y.var()) / mean, 0.01)


def sample_remaining_fraction(rng: np.random.Generator, hazard: Floats) -> Floats:
    """Sample the fraction of a Poisson process that follows its first event, given that there is one."""
    return np.maximum(1 + np.log1p(rng.random(hazard.shape) * np.expm1(-hazard)) / hazard, 0.0)


def sample_poisson(rng: np.random.Generator, mean: Floats) -> Floats:
    """Return Poisson draws as floats. The mean beyond 1e12, where NumPy's sampler degrades, adds a normal draw."""
    draws = rng.poisson(np.minimum(mean, 1e12)).astype(float)
    large_rows = np.flatnonzero(mean > 1e12)
    draws[large_rows] += np.rint(rng.normal(mean[large_rows] - 1e12, np.sqrt(mean[large_rows] - 1e12)))
    return draws
