"""Starting values for one random effect per part and factor, from second-order penalised quasi-likelihood (PQL2).

Each group's posterior is approximated as normal, and each row's score is averaged over it to second order (Goldstein
and Rasbash 1996). A Newton step on those estimating equations takes one pass over the rows, where quadrature takes a
dozen, and a few end near the maximum.
"""

from itertools import permutations

import numpy as np

from hurdlemix.arrays import Floats, Ints, compute_max, get_identity
from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.types import Design
from hurdlemix.distributions import Jet, LoglikTerm
from hurdlemix.estimation import options as tolerances
from hurdlemix.estimation.estimability import Estimable
from hurdlemix.estimation.options import MAX_EFFECT_STEP, MAX_START_DISPERSION, MIN_START_CURVATURE, MIN_START_VARIANCE
from hurdlemix.likelihood.blocks import count_distinct_responses
from hurdlemix.likelihood.layout import PART_BY_KEY, Layout
from hurdlemix.likelihood.partition import MIN_SAMPLED_GROUP_COUNT, select_low_discrepancy_sample
from hurdlemix.likelihood.values import EffectDistribution
from hurdlemix.linalg.segments import SegmentIndex, sort_by_segment

_DERIVATIVE_KEYS = {
    "o": ("", "o", "oo", "ooo"),
    "c": ("", "c", "cc", "ccc"),
    "cd": ("", "c", "d", "cc", "cd", "dd", "ccc", "ccd"),
}


def compute_approximate_start(design: Design, estimable: Estimable, theta: Floats) -> Floats:
    """Return `theta` moved near the maximum. Other models are left as they are."""
    if not _is_applicable(design, estimable):
        return theta
    factors, structures, codes = design.spec.factors, estimable.layout.factors, dict(design.rows.codes)
    level_counts, tolerance = {name: len(factor.levels) for name, factor in factors.items()}, tolerances.START_TOLERANCE
    row_indices, (name, level_count) = np.arange(design.rows.row_count), next(iter(level_counts.items()))
    if len(factors) == 1 and len(row_indices) > tolerances.MAX_START_ROWS and level_count > MIN_SAMPLED_GROUP_COUNT:
        fraction = max(tolerances.START_SAMPLE_ROWS / len(row_indices), MIN_SAMPLED_GROUP_COUNT / level_count)
        is_sampled, tolerance = select_low_discrepancy_sample(level_count, fraction), tolerances.START_SAMPLE_TOLERANCE
        row_indices = is_sampled[codes[name]].nonzero()[0]
        codes[name], level_counts[name] = is_sampled.cumsum()[codes[name][row_indices]] - 1, int(is_sampled.sum())
    if len(row_indices) * len(theta) > tolerances.MAX_START_ELEMENTS:
        return theta
    theta, y, sds, scores = theta.copy(), np.asarray(design.y), {}, {}
    for name, structure in structures.items():
        loadings = structure.decode_distribution(theta[structure.slice]).loadings
        sds[name] = np.linalg.norm(np.linalg.solve(structure.whitening, loadings), axis=1)
        scores[name] = np.zeros((len(loadings), level_counts[name]))
    for term in design.spec.distribution.terms:
        selection = (y[row_indices] > 0).nonzero()[0] if term.row_subset == "positive" else slice(None)
        systems = {}
        for name in sorted(factors, key=level_counts.__getitem__, reverse=True):
            for index, effect in enumerate(factors[name].effects):
                if effect.part == PART_BY_KEY[term.predictor_keys[0]]:
                    order, bounds = sort_by_segment(codes[name][selection], level_counts[name])
                    indices = row_indices[selection][order]
                    column = design.rows.random[name][indices, index] * structures[name].whitening[index, index]
                    systems[name, index] = _EstimatingEquations(
                        design, estimable.layout, term, indices, SegmentIndex(bounds), column, theta, sds[name][index]
                    )
        if not systems:
            continue
        first, *others = systems.values()
        if _fit_factors([first, *others], design) if others else first.iterate_to_convergence(tolerance):
            for (name, index), equations in systems.items():
                theta[equations.parameter_indices], sds[name][index] = equations.coefficients, equations.variance**0.5
                scores[name][index] = equations.compute_standardized_scores()
        elif first.mean_coefficients is not None:
            # The dispersion and the SD are weakly determined, but the mean's coefficients still improve on `theta`.
            theta[first.parameter_indices[: len(first.matrix)]] = first.mean_coefficients
    for name, structure in structures.items():
        correlation = _clip_magnitude(scores[name] @ scores[name].T, tolerances.MAX_START_CORRELATION)
        correlation *= structure.correlation_mask
        np.fill_diagonal(correlation, 1)
        loadings = structure.whitening @ (sds[name][:, np.newaxis] * np.linalg.cholesky(correlation))
        theta[structure.slice] = structure.encode_parameters(EffectDistribution(loadings))
    return theta


def _fit_factors(systems: list["_EstimatingEquations"], design: Design) -> bool:
    """Backfit crossed factors, each with the others' effects in its offset. Return whether the iteration converged."""
    moments = np.zeros((len(systems), 2, design.rows.row_count))  # each factor's mean and half variance, by row
    coefficients = systems[0].coefficients
    for sweep in range(tolerances.MAX_START_ITERATIONS):
        lengths = []
        for equations, factor_moments in zip(systems, moments, strict=True):
            equations.coefficients = coefficients
            equations.other_moments = (moments.sum(axis=0) - factor_moments).take(equations.row_indices, axis=1)
            lengths.append(equations.take_step(fits_dispersion=equations.has_dispersion and sweep > 0)[1])
            coefficients, factor_moments[:, equations.row_indices] = equations.coefficients, equations.compute_moments()
        if not np.max(lengths) > tolerances.START_TOLERANCE:
            return bool(np.isfinite(lengths).all())
    return False


def _is_applicable(design: Design, estimable: Estimable) -> bool:
    spec, rows, layout, distribution = design.spec, design.rows, estimable.layout, design.spec.distribution
    if (
        spec.has_latent_terms
        or not spec.factors
        or spec.options.classes
        or distribution.zeros == "inflated"
        or estimable.term_masks
        or any(is_nested_in(*pair) for pair in permutations(rows.codes.values(), 2))  # backfitting would be slow
    ):
        return False
    has_constant_dispersion = "dispersion" not in layout.parts or (
        layout.parts["dispersion"].basis.size == 1
        and "dispersion" not in rows.offset
        and not np.ptp(rows.fixed["dispersion"])
        and distribution.family.dispersion_floor is None
    )
    has_one_effect_per_part = all(
        len({effect.part for effect in factor.effects}) == len(factor.effects) and not layout.factors[name].is_shared
        for name, factor in spec.factors.items()
    )
    is_supported = all(term.predictor_keys in _DERIVATIVE_KEYS for term in distribution.terms)
    return has_constant_dispersion and has_one_effect_per_part and is_supported


class _EstimatingEquations:
    """One log-likelihood term on rows sorted by group, with `column` multiplying the random effect.

    Attributes:
        coefficients: (p,) the fixed parameters, any dispersion last.
        mean_coefficients: Those without the dispersion, once their step was first short; they outlast a failure.
        variance: Of the random effect.
        effects: (group_count,) the posterior means.
        precisions: (group_count,) the information about each effect in its group's rows.
        scores: (group_count,) that information times the group's unshrunk estimate.
        other_moments: The other factors' sum of `compute_moments`.
    """

    def __init__(
        self,
        design: Design,
        layout: Layout,
        term: LoglikTerm,
        row_indices: Ints,
        groups: SegmentIndex,
        column: Floats,
        theta: Floats,
        sd: float,
    ) -> None:
        self.key, rows, name = term.predictor_keys[0], design.rows, PART_BY_KEY[term.predictor_keys[0]]
        self.term, self.groups, self.column, self.squared_column = term, groups, column, column**2
        self.y = np.asarray(design.y)[row_indices]
        self.offset = rows.offset[name][row_indices] if name in rows.offset else 0.0
        self.trials, self.weights = (
            None if each is None else each[row_indices] for each in (rows.trials, design.weights)
        )
        self.matrix = layout.parts[name].basis.T @ rows.fixed[name].T.take(row_indices, axis=1)
        self.parameter_indices = list(range(layout.size))[layout.parts[name].slice]
        self.has_dispersion, self.dispersion_scale = "d" in term.predictor_keys, 0.0
        if self.has_dispersion:
            self.parameter_indices.append(layout.parts["dispersion"].slice.start)
            self.dispersion_scale = rows.fixed["dispersion"][0, 0] * layout.parts["dispersion"].basis[0, 0]
            self.distinct_responses = count_distinct_responses(self.y, self.trials, self.weights)
        self.coefficients, self.variance = theta[self.parameter_indices], max(sd**2, MIN_START_VARIANCE)
        self.row_indices, self.other_moments = row_indices, np.zeros((2, 1))
        self.mean_coefficients: Floats | None = None
        self.effects = self.scores = np.zeros(len(groups))
        self.precisions = np.full(len(groups), np.inf)  # so that the first step treats the effects as known

    def iterate_to_convergence(self, tolerance: float) -> bool:
        """Iterate with Anderson acceleration, since the variance and the effects converge only linearly together."""
        size, mean_size = len(self.coefficients), len(self.matrix)
        previous, length = self.take_step(fits_dispersion=False)  # at first it would absorb the group effects
        min_ratio, max_ratio = tolerances.ANDERSON_RATIO_RANGE
        extrapolation, linear_count = 0.0 * previous, 0
        for _ in range(tolerances.MAX_START_ITERATIONS):
            # Slow convergence suggests that the likelihood has a higher maximum elsewhere.
            if not np.isfinite(length) or linear_count == tolerances.MAX_START_ITERATIONS // 2:
                break
            move, length = self.take_step(fits_dispersion=self.has_dispersion)
            change, is_linear = (move - previous)[: size + 1], length < tolerances.LINEAR_START_STEP
            ratio = min(max(float(-(move[: size + 1] @ change) / (change @ change or 1)), min_ratio), max_ratio)
            extrapolation = is_linear * ratio * (move + extrapolation)
            self.coefficients = self.coefficients + extrapolation[:size]
            self.effects = self.effects + extrapolation[size + 1 :]
            self.variance = max((self.variance**0.5 + extrapolation[size]) ** 2, MIN_START_VARIANCE)
            if length < tolerance:
                return True
            if self.mean_coefficients is None and (np.abs(move[:mean_size]) < tolerances.LINEAR_START_STEP).all():
                self.mean_coefficients = self.coefficients[:mean_size]
            previous, linear_count = move, linear_count + is_linear
        return False

    def compute_standardized_scores(self) -> Floats:
        """Return the groups' scores, scaled so that two parts' inner product estimates their effects' correlation."""
        shrinkage = 1 / (1 + self.precisions * self.variance)
        return self.scores * shrinkage / np.sqrt(((self.precisions * shrinkage) ** 2).sum() * self.variance)

    def compute_moments(self) -> Floats:
        """Return the posterior mean and half the variance of each row's random term, shape (2, row_count)."""
        moments = self.groups.broadcast_to_rows(np.array([self.effects, 0.5 / (self.precisions + 1 / self.variance)]))
        moments[0] *= self.column
        moments[1] *= self.squared_column
        return moments

    def take_step(self, fits_dispersion: bool) -> tuple[Floats, float]:
        """Take a Newton step with the effects eliminated, then update the variance by Fisher scoring.

        Returns the change in the coefficients, the SD and the effects, concatenated, and its length.
        """
        groups, variance = self.groups, self.variance
        jet, gradient, information, row_terms = self._compute_derivatives(fits_dispersion)
        sums = groups.sum_rows(row_terms * self.column).T
        cross_information, residuals, precisions = sums[:-2], sums[-2] - self.effects / variance, sums[-1]
        posterior_variances = 1 / (precisions + 1 / variance)
        regression = cross_information * posterior_variances
        information -= regression @ cross_information.T
        gradient -= regression @ residuals
        if self.has_dispersion and not (fits_dispersion and np.linalg.det(information) > 0):
            information[-1], information[:, -1] = 0, 0  # with no curvature, a steep slope leads to a unit step
            is_steep = fits_dispersion and abs(gradient[-1]) > tolerances.MIN_DISPERSION_SLOPE
            information[-1, -1], gradient[-1] = 1, is_steep * np.sign(gradient[-1])
        step = np.linalg.solve(information + MIN_START_CURVATURE * get_identity(len(gradient)), gradient)
        step /= max(compute_max(np.abs(step)), 1) if len(step) else 1
        moves = posterior_variances * (residuals - step @ cross_information)
        # The third derivatives predict each group's information after the step.
        change = step[: len(self.matrix)] @ self.matrix
        change += self.column * groups.broadcast_to_rows(_clip_magnitude(moves, MAX_EFFECT_STEP))
        change *= jet[3 * self.key]
        if self.has_dispersion:
            change += self.dispersion_scale * step[-1] * jet["ccd"]
        relative_changes = groups.sum_rows(change * self.squared_column) / (precisions + tolerances.MIN_START_PRECISION)
        precisions = precisions / np.exp(_clip_magnitude(relative_changes, 1))
        self.scores, self.precisions = (self.effects + moves) * (precisions + 1 / variance), precisions
        for _ in range(2):
            shrinkage = 1 / (1 + precisions * variance)
            scores, weights = self.scores * shrinkage, precisions * shrinkage
            variance = max(variance + (scores @ scores - weights.sum()) / (weights @ weights), MIN_START_VARIANCE)
        moves = _clip_magnitude(self.scores / (precisions + 1 / variance) - self.effects, MAX_EFFECT_STEP)
        move = np.concatenate([step, [variance**0.5 - self.variance**0.5], moves])
        self.coefficients, self.variance, self.effects = self.coefficients + step, variance, self.effects + moves
        return move, max(float(moves @ moves / len(moves)) ** 0.5, compute_max(np.abs(move[: len(step) + 1])))

    def _compute_derivatives(self, fits_dispersion: bool) -> tuple[Jet, Floats, Floats, Floats]:
        """Return the rows' jet, the coefficients' gradient (p,) and information (p, p), and row terms (p + 2, n).

        The row terms are the cross-information of each coefficient with the predictor, then the predictor's expected
        score, then its information times `column`.
        """
        key, keys, size, scale = self.key, self.term.predictor_keys, len(self.matrix), self.dispersion_scale
        predictor, half_variance = self.compute_moments() + self.other_moments
        predictor += self.coefficients[:size] @ self.matrix
        auxiliary = {each: _clip_magnitude(scale * self.coefficients[-1], MAX_START_DISPERSION) for each in keys[1:]}
        jet = self.term.compute_jet(
            self.y, {key: predictor + self.offset, **auxiliary}, _DERIVATIVE_KEYS[keys], self.trials
        )
        jet = jet if self.weights is None else {name: value * self.weights for name, value in jet.items()}
        curvature = np.maximum(-jet[2 * key], MIN_START_CURVATURE)
        row_terms = np.empty((len(self.coefficients) + 2, len(self.y)))
        np.multiply(self.matrix, curvature, out=row_terms[:size])
        row_terms[-2], row_terms[-1] = jet[key] + half_variance * jet[3 * key], curvature * self.column
        if self.has_dispersion:
            row_terms[size] = -scale * jet["cd"]
        products = np.zeros((len(row_terms) - 1, len(self.coefficients)))
        products[:, :size] = row_terms[:-1] @ self.matrix.T
        if fits_dispersion:
            y, trials, frequencies = self.distinct_responses
            constant = self.term.compute_constant(y, auxiliary, ("d", "dd"), trials)
            assert constant is not None
            products[:size, size] = products[size, :size]
            products[size, size] = -(scale**2) * (jet["dd"].sum() + frequencies @ constant["dd"])
            products[-1, size] = scale * (jet["d"].sum() + half_variance @ jet["ccd"] + frequencies @ constant["d"])
        return jet, products[-1], products[:-1], row_terms


def _clip_magnitude(values: Floats, bound: float) -> Floats:
    return np.minimum(np.maximum(values, -bound), bound)  # `np.clip` has a high fixed cost
