"""Checks that the random effects are normal, and uncorrelated where the model assumes it."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.design.types import FactorSpec, Spec
from hurdlemix.diagnostics.checks.advice import suggest_classes
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic, convert_t_to_z

_MIN_LEVEL_COUNT = 10
# Arguments at which the characteristic function is most sensitive to skewness, and to bimodality or heavy tails.
_SINE_FREQUENCY, _COSINE_FREQUENCY = 1.5, 2.5
# Added to each level's variance, so that uninformative levels cannot produce a tiny standard error.
_VARIANCE_FLOOR = 0.01


def check_random_effects(context: ScoreTestContext) -> Iterator[CheckResult]:
    """Test the normality of each effect, and each correlation between the parts that was fixed at 0."""
    if context.sampler.is_discrete:
        return
    spec = context.design.spec
    for name, factor in spec.factors.items():
        if len(factor.levels) < _MIN_LEVEL_COUNT:
            continue
        sd = np.sqrt(np.diag(context.fit.estimate.finite_values.effects[name].covariance))
        nonzero_mask = sd * np.sqrt(np.mean(context.design.rows.random[name] ** 2, axis=0)) > 1e-2
        effects = context.sampler.get_effects(context.draws, name)
        standardized = {index: effects[..., index] / sd[index] for index in map(int, np.flatnonzero(nonzero_mask))}
        for index, draws in standardized.items():
            yield _check_normality(spec, factor, index, draws)
        if factor.coupling == "independent":
            yield from _check_correlations(spec, factor, standardized)


def _check_normality(spec: Spec, factor: FactorSpec, effect_index: int, draws: Floats) -> CheckResult:
    """Compare the empirical characteristic function of `draws` (draw_count, level_count) with the normal's."""
    a, b = _SINE_FREQUENCY, _COSINE_FREQUENCY
    normal_a, normal_b, scale_score = np.exp(-(a**2) / 2), np.exp(-(b**2) / 2), draws**2 - 1
    # Under normality each moment has mean 0 and is orthogonal to the location and scale scores.
    moments = np.sin(a * draws) - a * normal_a * draws, np.cos(b * draws) - normal_b + b**2 * normal_b / 2 * scale_score
    variances = (1 - normal_a**4) / 2 - (a * normal_a) ** 2, (1 - normal_b**2) ** 2 / 2 - (b**2 * normal_b) ** 2 / 2
    skewness_z, kurtosis_z = (
        _compute_adjusted_z(moment, draws, scale_score, min_variance=variance - moment.var(axis=0).mean())
        for moment, variance in zip(moments, variances, strict=True)
    )
    if abs(skewness_z) > abs(kurtosis_z):
        shape = f"are skewed to the {'right' if skewness_z < 0 else 'left'}"
    else:
        shape = "have heavier tails than a normal" if kurtosis_z > 0 else "are flatter than a normal, or multimodal"
    effect = factor.effects[effect_index]
    slope = "" if effect.term == "Intercept" else f" on {effect.term}"
    subject = f"{get_part_label(spec, effect.part)} effects of {factor.name}{slope}"
    return CheckResult(
        "normality",
        effect.part,
        Statistic.from_components(np.array([skewness_z, kurtosis_z])),
        f"non-normal {subject}",
        f"The {subject} {shape}.",
        f"Try a predictor that tells the groups apart. {suggest_classes(spec)}",
        _format_effect(factor, effect.term),
        "population",
    )


def _check_correlations(spec: Spec, factor: FactorSpec, standardized: dict[int, Floats]) -> Iterator[CheckResult]:
    effects = factor.effects
    pairs = list(product(*([i for i in standardized if effects[i].part == part] for part in ("count", "occurrence"))))
    for first, second in [(i, j) for i, j in pairs if effects[i].term == effects[j].term] or pairs[:1]:
        z = _compute_adjusted_z(standardized[first] * standardized[second], standardized[first], standardized[second])
        yield CheckResult(
            "correlation",
            "both",
            Statistic.from_z(z),
            f"a correlation between the two parts' effects of {factor.name}",
            f"Levels of {factor.name} with higher occurrence effects have {'higher' if z > 0 else 'lower'} "
            f"{get_part_label(spec, 'count')} effects, which the model assumes to be independent; "
            "population means are then biased.",
            "Try coupling='correlated'.",
            _format_effect(factor, effects[first].term),
            "population",
        )


def _format_effect(factor: FactorSpec, term: str) -> str:
    return factor.name if term == "Intercept" else f"{term} | {factor.name}"


def _compute_adjusted_z(moment: Floats, *scores: Floats, min_variance: float = 0.0) -> float:
    """Test the intercept in a regression of `moment` on `scores` over the levels; each is (draw_count, level_count)."""
    means = moment.mean(axis=0)
    columns = np.column_stack([np.ones(len(means)), *(score.mean(axis=0) for score in scores)])
    weights = np.linalg.pinv(columns)
    df = len(means) - columns.shape[1]
    variance = max(np.sum((means - columns @ (weights @ means)) ** 2) / df, min_variance) + _VARIANCE_FLOOR
    return convert_t_to_z(weights[0] @ means / np.sqrt(variance * weights[0] @ weights[0]), df)
