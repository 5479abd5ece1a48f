"""Checks of the dispersion, shape and tail of the positive responses, given the random effects."""

from collections.abc import Iterator
from operator import methodcaller

import numpy as np

from hurdlemix.diagnostics.checks.advice import suggest_families, suggest_variance_function
from hurdlemix.diagnostics.checks.result import CheckResult
from hurdlemix.diagnostics.score_tests import MomentFunction, ScoreTestContext, Statistic

_TAIL_LEVEL = 0.98
_TAIL_ALTERNATIVE = "a tail that is too heavy or too light"


def check_positives(context: ScoreTestContext, labels: bool) -> Iterator[CheckResult]:
    """Test the dispersion, the shape, the upper tail and the most extreme row, which is named if `labels`."""
    spec = context.design.spec
    dispersion, tail = (_check_estimated_dispersion if "d" in context.columns else _check_fixed_dispersion)(context)
    shape = Statistic.from_components(context.compute_components(*map(_make_cosine_moment, (1, 3, 4, 5))))
    diagnosis = f"The positives do not have the shape of family={spec.options.family!r}; plot('qq') shows where."
    yield dispersion
    yield CheckResult("shape", "count", shape, "a wrong shape of the positives", diagnosis, suggest_families(spec))
    yield tail
    yield _check_outlier(context, labels)


def _make_cosine_moment(order: int) -> MomentFunction:
    return methodcaller("compute_cosine_component", order)


def _check_fixed_dispersion(context: ScoreTestContext) -> tuple[CheckResult, CheckResult]:
    """Test the dispersion and tail where the mean determines the variance, or the dispersion is at its boundary."""
    spec = context.design.spec
    family, name = spec.distribution.family, spec.options.family
    is_unbounded_count = family.discrete and not family.needs_trials
    underdispersion_advice = suggest_families(spec, *(["compois"] if is_unbounded_count and name != "compois" else []))
    overdispersion_advice = suggest_families(spec, *(["nb2", "nb1"] if name in ("poisson", "geometric") else []))

    z = context.compute_z(_make_cosine_moment(2))
    dispersion = CheckResult(
        "dispersion",
        "count",
        Statistic.from_z(z),
        "overdispersion or underdispersion of the positives",
        f"The positives vary {'more' if z > 0 else 'less'} than family={name!r} expects.",
        overdispersion_advice if z > 0 else underdispersion_advice,
    )

    z = context.compute_indicator_z(methodcaller("compute_exceedance_residual", _TAIL_LEVEL))
    excess = context.average_rows(context.observed.compute_exceedance_residual(_TAIL_LEVEL), context.sampler.y > 0)
    return dispersion, CheckResult(
        "tail",
        "count",
        Statistic.from_z(z),
        _TAIL_ALTERNATIVE,
        f"The positives have a {'heavier' if z > 0 else 'lighter'} tail than family={name!r}: "
        f"{excess + 1 - _TAIL_LEVEL:.1%} of them exceed its {_TAIL_LEVEL:.0%} quantile.",
        overdispersion_advice if z > 0 else underdispersion_advice,
    )


def _check_estimated_dispersion(context: ScoreTestContext) -> tuple[CheckResult, CheckResult]:
    """Test the mean-variance relation and the kurtosis, since the overall dispersion is fitted."""
    spec, sampler = context.design.spec, context.sampler
    name, center = spec.options.family, np.median(sampler.fixed_predictors["c"][sampler.y > 0])
    eta = {key: np.median(values) for key, values in sampler.fixed_predictors.items() if key != "o"} | {"c": center}
    eta["d"] = eta["d"] + np.array([0, 0.1])
    variance_slope = np.diff(spec.distribution.compute_variance(eta, 10.0, is_local=True))[0]

    z = np.sign(variance_slope) * context.compute_z(lambda each: each.scores["d"] * (each.eta["c"] - center))
    dispersion = CheckResult(
        "dispersion",
        "count",
        Statistic.from_z(z),
        "a wrong mean-variance relation of the positives",
        f"The variance of the positives grows {'faster' if z > 0 else 'more slowly'} with their mean than "
        f"family={name!r} expects.",
        suggest_variance_function(spec, grows_faster=z > 0),
    )

    # If a few extreme values determine the dispersion, the other rows concentrate at the fitted median.
    z = -context.compute_z(_make_cosine_moment(2))
    cause = "Look for errors among the largest values." if z > 0 else "Look for a ceiling or rounding in the response."
    return dispersion, CheckResult(
        "tail",
        "count",
        Statistic.from_z(z),
        _TAIL_ALTERNATIVE,
        f"For their variance, the positives have a {'heavier' if z > 0 else 'lighter'} tail than family={name!r}.",
        f"{cause} {suggest_families(spec)}",
    )


def _check_outlier(context: ScoreTestContext, labels: bool) -> CheckResult:
    """Test the smallest upper-tail probability, with Sidak's correction for the number of positive rows."""
    design, y = context.design, context.sampler.y
    tail_probability = 1 - context.observed.cdf_interval[0].mean(axis=0)
    row_index = np.lexsort((-y, tail_probability))[0]
    p_value = float(-np.expm1(np.count_nonzero(y) * np.log1p(-tail_probability[row_index])))
    row = f"row {design.index[design.row_indices[row_index]]}" if labels else "one row"
    return CheckResult(
        "outlier",
        "count",
        Statistic(float(y[row_index]), p_value),
        "a value too large for the model",
        f"The value {y[row_index]:g} in {row} is far larger than the model allows there.",
        f"Check that row for an error{'' if labels else ' (fit.check() names it)'}. {suggest_families(design.spec)}",
    )
