"""Efficient score tests (conditional moment tests) at posterior draws of the random effects.

A test sums a moment function whose mean is 0 under the model, averaged over the draws. The sum is projected off the
scores of the coefficients and the random effects, which accounts for their estimation (Newey 1985, Tauchen 1985).
Every variance and covariance is estimated from responses simulated from the fit.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design.types import Design
from hurdlemix.diagnostics.latent_sampler import make_posterior_sampler
from hurdlemix.diagnostics.responses import Responses, allows_zeros
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.inference import Fitted, coefficients

MomentFunction = Callable[[Responses], Floats]
# The covariances of k totals with the coefficients' scores (coefficient_count, k), and with the effects'.
ScoreCovariances = tuple[Floats, Floats]

# The variance of one Bernoulli(1/2) row. It is added to every variance, so that a rare event has a finite statistic.
MIN_VARIANCE = 0.25
_MIN_RESIDUAL_FRACTION = 0.1  # of a candidate column's information, after projection off the fitted columns
_ELEMENT_BUDGET = 1_000_000  # draws x rows


@dataclass(frozen=True)
class Statistic:
    """A test statistic with its p-value: z if `df` is `None`, and otherwise chi-square."""

    value: float
    p_value: float
    df: int | None = None

    @classmethod
    def from_z(cls, z: float, sides: int = 2) -> "Statistic":
        """Return the two-sided test of a standard normal `z`, or the upper-tail test if `sides` is 1."""
        return cls(float(z), float(2 * special.ndtr(-abs(z)) if sides == 2 else special.ndtr(-z)))

    @classmethod
    def from_components(cls, z: Floats) -> "Statistic":
        """Return the chi-square test of independent standard normals `z`."""
        chi_square = float(z @ z)
        return cls(chi_square, float(special.chdtrc(len(z), chi_square)) if len(z) else 1.0, len(z))


def convert_t_to_z(t: float, df: int) -> float:
    """Return the z with the same tail probability as Student's `t`."""
    return float(-np.sign(t) * special.ndtri(max(special.stdtr(df, -abs(t)), 1e-300)))


class ScoreTestContext:
    """The state that all checks of one fit use.

    Attributes:
        draws: (draw_count, effect_count) posterior draws of the random effects.
        observed: The data at `draws`.
        simulated: Responses simulated from the fit, at separate draws.
        parts: The parts that have a residual.
        weights: Each row's scaled sampling weight, with mean 1; or 1.0.
        columns: By predictor key, the (row_count, column_count) estimated columns, scaled to unit mean square.
    """

    def __init__(self, fit: Fitted, design: Design, rng: np.random.Generator) -> None:
        self.fit, self.design, self.rng = fit, design, rng
        self.weights: Floats | float = 1.0 if design.pseudo_weights is None else design.pseudo_weights.rows
        self.sampler = make_posterior_sampler(fit, design)
        draw_count = int(np.clip(_ELEMENT_BUDGET // design.rows.row_count, 4, 32))
        self.draws = self.sampler.sample(rng, draw_count if self.sampler.size else 1)
        self.observed = Responses.from_data(self.sampler, self.draws)
        self.simulated = Responses.from_simulation(
            self.sampler, self.sampler.sample_approximately(rng, draw_count), rng
        )
        self.parts = ["occurrence", "count"] if allows_zeros(design.spec.distribution) else ["count"]
        self.columns = {
            PREDICTOR_KEYS[part]: _scale_columns(_get_estimated_columns(fit, design, part))
            for part in design.spec.distribution.parts
            if part in ("count", "occurrence") or _has_interior_coefficient(fit, part)
        }
        self._random_designs = {} if self.sampler.is_discrete or not self.sampler.size else self.sampler.random_design
        self._prepare_projection()

    def average_rows(self, values: Floats, row_mask: Flags | bool = True) -> float:
        """Return the weighted mean of `values` (..., row_count) over its draws and the rows of `row_mask`."""
        weights = np.broadcast_to(self.weights * row_mask, values.shape)
        return float(np.average(np.where(row_mask, values, 0), weights=weights))

    def compute_components(self, *moments: MomentFunction) -> Floats:
        """Return uncorrelated z statistics that span `moments`, omitting directions that the fit matches exactly."""
        return self._standardize_totals(*self._sum_moments(moments))

    def compute_z(self, moment: MomentFunction) -> float:
        """Return the signed statistic of one moment, or 0 if the fit matches it by construction."""
        return float(self.compute_components(moment).sum())

    def compute_indicator_z(self, moment: MomentFunction) -> float:
        """Return the signed statistic of a centred event indicator, valid however rare the event is.

        It is the z whose Chernoff bound equals Bennett's (1962) bound for increments of at most 1. For a common
        event that is the usual `total / sd`.
        """
        row_moments, covariances, variance, _ = self._sum_moments((moment,))
        totals, variance = self._project_totals(row_moments.sum(axis=1), covariances, variance)
        if not select_testable(totals, variance[0]).item():
            return 0.0
        excess, floored = abs(totals.item()), max(variance.item(), 0) + MIN_VARIANCE
        return float(np.sign(totals.item()) * np.sqrt(2 * special.kl_div(floored + excess, floored)))

    def compute_added_column_components(self, key: str, candidate_sets: Sequence[Floats]) -> list[Floats]:
        """Return the score test components for adding each of `candidate_sets` (k, row_count) to the predictor `key`.

        The sets are stacked for the products with the fitted columns, whose cost is mostly that of reading those.
        """
        fitted_columns, weights = self.columns[key], self._information[key, key]
        stacked = np.vstack(candidate_sets)
        stacked -= ((stacked * weights) @ fitted_columns @ self._part_inverses[key].T) @ fitted_columns.T
        testable_sets = []
        for candidates, residuals in zip(candidate_sets, _split_like(stacked, candidate_sets), strict=True):
            information = (candidates * weights) @ candidates.T + MIN_VARIANCE * np.eye(len(candidates))
            whitening = np.linalg.inv(np.linalg.cholesky(information))
            fractions, directions = np.linalg.eigh(whitening @ ((residuals * weights) @ residuals.T) @ whitening.T)
            combinations = directions[:, fractions > _MIN_RESIDUAL_FRACTION].T @ whitening
            testable_sets.append(_scale_columns((combinations @ residuals).T).T)
        stacked = np.vstack(testable_sets)
        products = self._multiply_by_designs(
            {other: (stacked * self._information[key, other]).T for other in self.columns}
        )
        return [
            self._standardize_totals(
                self._mean_scores[key] * candidates,
                (fixed.T, random.T),
                (candidates * weights) @ candidates.T,
                (candidates * self._mean_squared_scores[key]) @ candidates.T,
            )
            for candidates, fixed, random in zip(
                testable_sets, *(_split_like(each.T, testable_sets) for each in products), strict=True
            )
        ]

    def _prepare_projection(self) -> None:
        columns, simulated, observed = self.columns, self.simulated.scores, self.observed.scores
        self._information = {
            (a, b): self.weights * np.mean(simulated[a] * simulated[b], axis=0) for a, b in product(columns, columns)
        }
        self._mean_scores = {key: self.weights * observed[key].mean(axis=0) for key in columns}
        self._mean_squared_scores = {key: np.mean(observed[key] ** 2, axis=0) for key in columns}
        if self._random_designs:
            self._solve = self.sampler.make_solver(self.sampler.build_precision(self._information))
        self._part_inverses = {}
        blocks = []
        for key, matrix in columns.items():
            weighted = {other: self._information[key, other][:, np.newaxis] * matrix for other in columns}
            self._part_inverses[key] = _invert_with_ridge(matrix.T @ weighted[key])
            blocks.append(self._multiply_by_designs(weighted))
        fixed_block, cross_block = map(np.hstack, zip(*blocks, strict=True))
        self._solved_cross_block = self._solve_effects(cross_block)
        self._schur_inverse = _invert_with_ridge(fixed_block - cross_block.T @ self._solved_cross_block)
        row_scores = {key: score[:, np.newaxis] for key, score in self._mean_scores.items()}
        fixed_score, self._effect_score = self._multiply_by_designs(row_scores)
        if self._random_designs:
            self._effect_score[:, 0] -= self.sampler.prior_precision @ self.draws.mean(axis=0)  # the prior's score
        self._fixed_score = fixed_score - self._solved_cross_block.T @ self._effect_score

    def _sum_moments(self, moments: tuple[MomentFunction, ...]) -> tuple[Floats, ScoreCovariances, Floats, Floats]:
        """Return the arguments of `_standardize_totals`."""
        observed = np.stack([moment(self.observed) for moment in moments])
        simulated = np.stack([moment(self.simulated) for moment in moments])
        covariances = {
            key: np.einsum("kmn,mn->nk", simulated, self.weights * self.simulated.scores[key]) / simulated.shape[1]
            for key in self.columns
        }
        variance = _compute_gram(simulated * np.sqrt(self.weights) if np.ndim(self.weights) else simulated)
        return (
            self.weights * observed.mean(axis=1),
            self._multiply_by_designs(covariances),
            variance,
            _compute_gram(observed),
        )

    def _multiply_by_designs(self, arrays: Mapping[str, Floats]) -> tuple[Floats, Floats]:
        """Return X'A and Z'A over all predictors, for (row_count, k) arrays A by predictor key."""
        fixed = np.vstack([matrix.T @ arrays[key] for key, matrix in self.columns.items()])
        random = [matrix.T @ arrays[key] for key, matrix in self._random_designs.items()]
        return fixed, np.sum(random, axis=0) if random else fixed[:0]

    def _solve_effects(self, right_side: Floats) -> Floats:
        return self._solve(right_side) if right_side.size else right_side

    def _project_totals(self, totals: Floats, covariances: ScoreCovariances, variance: Floats) -> tuple[Floats, Floats]:
        """Return `totals` (k,) and `variance` (k, k) after regression on the scores of all estimated quantities."""
        fixed, random = covariances
        fixed = fixed - self._solved_cross_block.T @ random
        effect_slopes, fixed_slopes = self._solve_effects(random), self._schur_inverse @ fixed
        totals = totals - (effect_slopes.T @ self._effect_score + fixed_slopes.T @ self._fixed_score)[:, 0]
        return totals, variance - random.T @ effect_slopes - fixed.T @ fixed_slopes

    def _standardize_totals(
        self, row_moments: Floats, covariances: ScoreCovariances, variance: Floats, empirical_variance: Floats
    ) -> Floats:
        """Return uncorrelated z statistics.

        Args:
            row_moments: (k, row_count) the observed moments, times the weights.
            covariances: Those of their sums with the scores.
            variance: (k, k) covariance of their sums under the model.
            empirical_variance: (k, k) the same, estimated from the data.
        """
        totals, efficient_variance = self._project_totals(row_moments.sum(axis=1), covariances, variance)
        variances, directions = np.linalg.eigh(efficient_variance)
        totals = totals @ directions
        # Inflate the variance where the data vary more than the model, so that one fault does not flag every check.
        empirical, simulated = (np.diag(directions.T @ each @ directions) for each in (empirical_variance, variance))
        inflation = np.maximum((empirical + MIN_VARIANCE) / (simulated + MIN_VARIANCE), 1)
        z = totals / np.sqrt((np.maximum(variances, 0) + MIN_VARIANCE) * inflation)
        return z[select_testable(totals, variances)]


def select_testable(totals: Floats, variances: Floats) -> Flags:
    """Return a mask of the directions that vary under the model, or in which the data depart from it regardless."""
    return np.maximum(variances, totals**2) > MIN_VARIANCE


def _get_estimated_columns(fit: Fitted, design: Design, part: str) -> Floats:
    """Return the fixed columns of `part` and the penalised columns of its smooths."""
    smooths = [design.rows.smooths[name] for name, smooth in design.spec.smooths.items() if smooth.part == part]
    fixed = design.rows.fixed[part] @ fit.estimate.layout.parts[part].basis
    return np.hstack([fixed, *smooths]) if smooths else fixed


def _has_interior_coefficient(fit: Fitted, part: str) -> bool:
    """Return whether any coefficient of `part` is off the boundary of its range."""
    table = coefficients(fit, corrected=False)
    return bool((table.loc[table["part"] == part, "std_error"] > 0).any())


def _compute_gram(moments: Floats) -> Floats:
    """Return the (k, k) sum over rows of products of `moments` (k, draw_count, row_count), averaged over draws."""
    flat = moments.reshape(len(moments), -1)
    return flat @ flat.T / moments.shape[1]


def _split_like(stacked: Floats, arrays: Sequence[Floats]) -> list[Floats]:
    """Split the first axis of `stacked` into the lengths of `arrays`."""
    return np.split(stacked, np.cumsum([len(array) for array in arrays])[:-1])


def _scale_columns(columns: Floats) -> Floats:
    return columns / np.maximum(np.sqrt(np.mean(columns**2, axis=0)), 1e-300)


def _invert_with_ridge(information: Floats) -> Floats:
    """Invert with a small ridge, because a diverging coefficient has no information."""
    ridge = 1e-3 + 1e-12 * np.trace(information)
    return np.linalg.inv(information + ridge * np.eye(len(information)))
