"""Tests whether the model's mean contradicts the observed mean.

Maximum likelihood does not constrain the two to agree. With a log link and a large random-effect SD, or a lognormal
parent, the model's mean depends on a tail that the data may not have.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hurdlemix.arrays import Ints
from hurdlemix.design import take_rows
from hurdlemix.design.types import Design
from hurdlemix.errors import Problem
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.prediction import predict_estimates
from hurdlemix.inference.rows import list_independent_codes
from hurdlemix.inference.sandwich.clusters import Clusters

MIN_MEAN_RATIO = 1.5
MAX_P_VALUE = 0.001
_SCREENING_ROW_COUNT = 4096


@dataclass(frozen=True)
class MeanComparison:
    """The observed and the model's mean of the fitted rows.

    Attributes:
        p_value: Of the t test of log(expected / observed), with the cluster-robust standard error of the observed
            mean. It does not rely on the model's distribution of the effects or of the response.
    """

    observed: float
    expected: float
    p_value: float

    @property
    def exceeds_ratio(self) -> bool:
        return max(self.observed, self.expected) > MIN_MEAN_RATIO * min(self.observed, self.expected)

    @property
    def is_contradiction(self) -> bool:
        return self.exceeds_ratio and self.p_value < MAX_P_VALUE


def compare_means(fit: Fitted, scope: str = "population", row_indices: Ints | None = None) -> MeanComparison:
    """Compare the mean response with the mean prediction in `scope`, over `row_indices` or all fitted rows."""
    design = fit.require_design("Comparing the model's mean with the data")
    assert design.y is not None
    selection = slice(None) if row_indices is None else row_indices
    rows = design.rows if row_indices is None else take_rows(design.rows, row_indices)
    predictions = predict_estimates(fit, rows, "mean", scope)
    is_estimable = ~np.isnan(predictions)
    weights = (
        np.ones(rows.row_count) if design.average_weights is None else design.average_weights[selection]
    ) * is_estimable
    y, predictions = design.y[selection], np.where(is_estimable, predictions, 0)
    with np.errstate(all="ignore"):
        observed, expected = weights @ y / weights.sum(), weights @ predictions / weights.sum()
        residuals = (y / observed - np.nan_to_num(predictions / expected)) / weights.sum()
        variance, df = weights @ residuals**2, weights.sum() - 1
        for codes in list_independent_codes(fit.spec, rows) if scope == "population" else ():
            level_count = np.count_nonzero(np.bincount(codes))
            level_sums = np.bincount(codes, weights * residuals)
            variance += level_sums @ level_sums * level_count / max(level_count - 1, 1)
            df = min(df, level_count - 1)
        if design.spec.options.has_sampling_design and row_indices is None:
            clusters = Clusters(design)
            variance = clusters.center_totals(clusters.sum_rows(np.atleast_2d(weights * residuals)))[1].item()
            df = clusters.df
        p_value = 2 * special.stdtr(df, -np.abs(np.log(expected / observed)) / np.sqrt(variance))
    return MeanComparison(float(observed), float(expected), float(p_value))


def check_population_mean(fit: Fitted) -> Problem | None:
    """Return a `mean_mismatch` problem if the population mean contradicts the data; `None` without data."""
    if fit.design is None or not _may_contradict(fit, fit.design):
        return None
    comparison = compare_means(fit)
    if not comparison.is_contradiction:
        return None
    return Problem(
        "mean_mismatch",
        f"The model's population mean of the fitted rows is {comparison.expected:,.5g}, but their observed mean is "
        f"{comparison.observed:,.5g}, so population means and differences of means are unreliable. "
        + suggest_mean_remedy(fit),
    )


def suggest_mean_remedy(fit: Fitted) -> str:
    """Return one sentence with the changes of model or scope that can remove a mismatch of means."""
    spec, remedies = fit.spec, []
    if spec.factors or spec.structured:
        remedies.append("scope='group' to average over the observed groups")
        if spec.options.classes is None and len(spec.factors) == 1 and not spec.has_latent_terms:
            remedies.append("classes=2 or more for random effects that are not normal")
    if spec.options.family == "lognormal":
        remedies.append("family='gamma', which estimates the mean directly")
    if not remedies:
        remedies.append("another family, or a transformation of predictors with extreme values")
    return f"Use {', or '.join(remedies)}."


def _may_contradict(fit: Fitted, design: Design) -> bool:
    """Screen a long table on a seeded sample of its rows."""
    if design.rows.row_count <= _SCREENING_ROW_COUNT:
        return True
    row_indices = np.random.default_rng(0).integers(design.rows.row_count, size=_SCREENING_ROW_COUNT)
    sample = compare_means(fit, row_indices=row_indices)
    return max(sample.observed, sample.expected) > np.sqrt(MIN_MEAN_RATIO) * min(sample.observed, sample.expected)
