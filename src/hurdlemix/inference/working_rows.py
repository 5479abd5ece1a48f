"""The rows of the working model: the log-likelihood's derivatives in each predictor at the random effects' modes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats, Ints, take_columns
from hurdlemix.design.types import Design
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.distributions.links import PoissonLink
from hurdlemix.estimation import Estimate
from hurdlemix.likelihood.derivative_keys import list_derivative_keys
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.likelihood.row_loglik import iterate_term_rows
from hurdlemix.posterior.predictors import compute_conditional_predictors

_MAX_AUXILIARY_PREDICTOR = 40.0


@dataclass(frozen=True)
class WorkingRows:
    """The rows that inform one part, with derivatives in its predictor. Each array has shape (row_count,).

    Under the Poisson link, an amount depends on the count predictor plus a function of the occurrence predictor, whose
    derivative is the count part's `occurrence_slopes`. The occurrence part then has the binary outcomes alone.
    """

    indices: Ints
    frequencies: Floats
    scores: Floats  # first derivative of the log-likelihood, times the frequency
    weights: Floats  # minus the second derivative, times the frequency; not negative
    is_observed: np.ndarray  # False for a zero that may be structural
    occurrence_slopes: Floats | None = None

    def select_rows(self, mask: np.ndarray) -> "WorkingRows":
        return replace(self, **{name: values[mask] for name, values in vars(self).items() if values is not None})

    def get_part_slopes(self, part: str) -> dict[str, Floats | float]:
        """Return the derivative of the working response in each predictor, given the `part` that the rows inform."""
        return {part: 1.0} if self.occurrence_slopes is None else {part: 1.0, "occurrence": self.occurrence_slopes}


def index_predictors_by_key(predictors: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return `predictors` by key in place of by part, with a diverging auxiliary predictor clipped near its limit."""
    bound = _MAX_AUXILIARY_PREDICTOR
    return {
        PREDICTOR_KEYS[part]: values if part in MEAN_PARTS else values.clip(-bound, bound)
        for part, values in predictors.items()
    }


def compute_working_rows(design: Design, estimate: Estimate, modes: Mapping[str, Floats]) -> dict[str, WorkingRows]:
    """Differentiate the log-likelihood in each part that has a random effect or a dispersion.

    Args:
        design: The data.
        estimate: Supplies the coefficients.
        modes: By factor, the effects at which to expand, shape (level_count, effect_count).
    """
    assert design.y is not None
    rows, y, spec = design.rows, design.y, design.spec
    predictors = compute_conditional_predictors(design, estimate, modes)
    parts, link = {"count"} if "dispersion" in spec.parts else set(), spec.distribution.link
    if isinstance(link, PoissonLink):
        parts.update(MEAN_PARTS)
    parts.update(effect.part for factor in spec.factors.values() for effect in factor.effects)
    eta = index_predictors_by_key(predictors)
    scores, weights = ({part: np.zeros(rows.row_count) for part in parts} for _ in range(2))
    for term_rows in iterate_term_rows(spec.distribution, y, rows.trials):
        term_keys = term_rows.term.predictor_keys
        term_parts = [part for part in MEAN_PARTS if part in parts and PREDICTOR_KEYS[part] in term_keys]
        if isinstance(link, PoissonLink):
            term_parts = term_parts[:1]
        if not term_parts:
            continue
        jet = term_rows.compute_jet(eta, list_derivative_keys(2, "".join(PREDICTOR_KEYS[part] for part in term_parts)))
        for part in term_parts:
            scores[part][term_rows.indices] += jet[PREDICTOR_KEYS[part]]
            weights[part][term_rows.indices] -= jet[2 * PREDICTOR_KEYS[part]]
    working_rows = {}
    for part in sorted(parts):
        is_observed = y > 0 if part == "count" and "occurrence" in spec.parts else np.ones(rows.row_count, dtype=bool)
        if part == "count" and (mask := spec.distribution.family.select_informative_rows(part, y)) is not None:
            is_observed &= mask
        is_informative = (is_observed | (weights[part] != 0)) & np.isfinite(scores[part] + weights[part])
        if (limit := estimate.layout.parts[part].compute_limits(rows.fixed[part])) is not None:
            is_informative &= limit == 0
        indices = np.flatnonzero(is_informative)
        frequencies = np.ones(len(indices)) if design.weights is None else design.weights.take(indices)
        occurrence_slopes = None
        if part == "count" and isinstance(link, PoissonLink):
            occurrence = predictors["occurrence"].take(indices).clip(*link.predictor_bounds)
            occurrence_slopes = link.compute_log_scale(occurrence, ("", "o"))["o"]
        working_rows[part] = WorkingRows(
            indices,
            frequencies,
            frequencies * scores[part].take(indices),
            frequencies * np.maximum(weights[part].take(indices), 0),
            is_observed.take(indices),
            occurrence_slopes,
        )
    return working_rows


def absorb_factor(
    design: Design, estimate: Estimate, working_rows: Mapping[str, WorkingRows], absorbed_name: str, inner_name: str
) -> dict[str, WorkingRows]:
    """Return the rows with one factor's variance moved into the residual variance of comparisons of `inner_name`.

    The rows that share a level of both factors have total weight W, and their mean has variance 1 / W + z' G z. That is
    exact for a nested random intercept. It overstates the variance for a crossed factor.
    """
    rows = design.rows
    pairs = rows.codes[absorbed_name].astype(np.int64) * len(design.spec.factors[inner_name].levels)
    cells = np.unique(pairs + rows.codes[inner_name], return_inverse=True)[1]
    absorbed = {}
    for part, part_rows in working_rows.items():
        values = take_effect_values(design, absorbed_name, part, part_rows)[0]
        variances = np.square(estimate.values.effects[absorbed_name].loadings.T @ values).sum(axis=0)
        part_cells = cells[part_rows.indices]
        ratios = np.bincount(part_cells, part_rows.weights * variances)[part_cells]
        absorbed[part] = replace(part_rows, weights=part_rows.weights / (1 + ratios))
    return absorbed


def take_effect_values(design: Design, factor_name: str, part: str, rows: WorkingRows) -> tuple[Floats, Ints]:
    """Return a factor's design on `rows`, shape (effect_count, row_count), and the effects that enter `part`."""
    effects, slopes = design.spec.factors[factor_name].effects, rows.get_part_slopes(part)
    values = take_columns(design.rows.random[factor_name].T, rows.indices)
    for effect, effect_values in zip(effects, values, strict=True):
        effect_values *= slopes.get(effect.part, 0.0)
    return values, np.array([index for index, effect in enumerate(effects) if effect.part in slopes], dtype=np.intp)
