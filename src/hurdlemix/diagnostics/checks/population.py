"""Predictive checks that compare the data with data sets simulated with new random effects."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.diagnostics.checks.advice import (
    get_formula_argument,
    list_random_terms,
    suggest_classes,
    suggest_families,
)
from hurdlemix.diagnostics.checks.mean import make_mean_result
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.checks.zeros import make_zeros_result
from hurdlemix.diagnostics.fitted_rows import get_estimable_mask
from hurdlemix.diagnostics.score_tests import ScoreTestContext, Statistic, convert_t_to_z
from hurdlemix.inference import simulate_responses
from hurdlemix.inference.mean_check import check_population_mean, compare_means
from hurdlemix.linalg.segments import build_summation_matrix

_ELEMENT_BUDGET = 2_000_000  # simulations x rows


def check_population(context: ScoreTestContext) -> Iterator[CheckResult]:
    """Test the proportion of zeros, its variance between groups, the mean, and the quantiles of the positives."""
    design, spec = context.design, context.design.spec
    if not (spec.factors or spec.structured):
        return
    simulation_count = int(np.clip(_ELEMENT_BUDGET // design.rows.row_count, 20, 100))
    rows = design.rows
    if spec.smooths:  # they stay at their estimates
        curves = {part: context.fit.latent_posterior.compute_smooth_values(rows, part) for part in spec.parts}
        rows = replace(rows, offset={part: rows.offset.get(part, 0.0) + curves[part] for part in curves}, smooths={})
    values, resolutions = context.fit.estimate.finite_values, context.fit.estimate.integration.resolutions
    simulated = simulate_responses(spec, rows, values, context.rng, simulation_count, resolutions)
    y = np.column_stack([context.sampler.y, simulated])  # in this module, column 0 is observed
    if "occurrence" in context.parts:
        yield from _check_zeros(context, (y == 0).astype(np.float32))
    y = y[get_estimable_mask(context.fit, design)]
    yield from _check_positive_quantiles(context, y)
    yield from _check_mean(context, y)


def _check_zeros(context: ScoreTestContext, zero_indicators: Floats) -> Iterator[CheckResult]:
    design, spec = context.design, context.design.spec
    fractions = zero_indicators.mean(axis=0, dtype=float)
    z = _compute_simulation_z(fractions, _transform_proportion, 1 / design.rows.row_count)
    yield make_zeros_result(spec, z, fractions[0], fractions[1:].mean(), "population")
    for name, factor in spec.factors.items():
        summation = build_summation_matrix(design.rows.codes[name], len(factor.levels))
        zero_counts, weights = summation @ zero_indicators, 1 / np.maximum(summation.sum(axis=1), 1)
        sums_of_squares = weights @ (zero_counts - zero_counts.mean(axis=1, keepdims=True)) ** 2
        if "occurrence" not in spec.parts:
            advice = "Try zeros='hurdle', which gives the zeros separate random effects."
        elif "Intercept" in list_random_terms(spec, name, "occurrence"):
            advice = f"Try a predictor that tells the groups apart. {suggest_classes(spec)}"
        else:
            advice = f"Try adding (1 | {name}) to {get_formula_argument(spec, 'occurrence')}."
        yield CheckResult(
            "zeros_by_group",
            "occurrence",
            Statistic.from_z(
                _compute_simulation_z(sums_of_squares, np.cbrt, len(weights) / design.rows.row_count), sides=1
            ),
            f"too much variation in the proportion of zeros across {name}",
            f"The proportion of zeros varies more across {name} than the model allows.",
            advice,
            name,
            "population",
        )


def _check_positive_quantiles(context: ScoreTestContext, y: Floats) -> Iterator[CheckResult]:
    """Test the fraction of positives above each of four simulated quantiles, with Bonferroni's correction."""
    pooled = y[:, 1:21][y[:, 1:21] > 0]
    if not len(pooled):
        return
    thresholds = np.unique(np.quantile(pooled, [0.25, 0.5, 0.75, 0.95], method="lower"))
    positive_counts = np.maximum(np.sum(y > 0, axis=0), 1)
    fractions = np.array([np.sum(y > threshold, axis=0) for threshold in thresholds]) / positive_counts
    z = np.array([_compute_simulation_z(row, _transform_proportion, 1 / positive_counts[0]) for row in fractions])
    index = int(np.argmax(np.abs(z)))
    yield CheckResult(
        "shape",
        "count",
        Statistic(float(z[index]), min(Statistic.from_z(z[index]).p_value * len(thresholds), 1.0)),
        "a wrong shape of the positives over the population",
        f"{fractions[index, 0]:.1%} of the positives exceed {thresholds[index]:.4g}, but in new groups "
        f"the model expects {fractions[index, 1:].mean():.1%}.",
        f"{suggest_families(context.design.spec)} {suggest_classes(context.design.spec)}",
        scope="population",
    )


def _check_mean(context: ScoreTestContext, y: Floats) -> Iterator[CheckResult]:
    if not y[:, 0].any():
        return
    means, resolution = y.mean(axis=0), y[:, 0][y[:, 0] > 0].min() / len(y)
    statistic = Statistic.from_z(_compute_simulation_z(means, lambda x: np.log(np.maximum(x, resolution)), resolution))
    observed, expected = means[0], means[1:].mean()
    # A large SD makes the simulated means so variable that no data contradict them; this test does not use them.
    if check_population_mean(context.fit):
        comparison = compare_means(context.fit)
        observed = comparison.observed
        expected = comparison.expected
        p_value = min(comparison.p_value, statistic.p_value)
        statistic = Statistic(float(np.sign(expected - observed) * special.ndtri(max(p_value / 2, 1e-300))), p_value)
    yield make_mean_result(context.design.spec, statistic, observed, expected, "population")


def _transform_proportion(proportion: Floats) -> Floats:
    return np.arcsin(np.sqrt(np.clip(proportion, 0, 1)))


def _compute_simulation_z(values: Floats, transform: Callable[[Floats], Floats], resolution: float) -> float:
    """Return the z of `values[0]` against the simulated `values[1:]`, from Student's prediction interval.

    Args:
        values: A statistic of each data set.
        transform: Makes the statistic about normal.
        resolution: The change in the statistic that one row makes. Half of it bounds the SD from below, so a value
            that no simulation shows is judged by how many rows it is from them.
    """
    count, transformed = len(values) - 1, transform(values)
    min_sd = np.abs(np.diff(transform(values[1:].mean() + resolution * np.arange(-1, 2)))).max() / 2
    sd = max(transformed[1:].std(ddof=1), min_sd, 1e-12)
    return convert_t_to_z((transformed[0] - transformed[1:].mean()) / (sd * np.sqrt(1 + 1 / count)), count - 1)
