"""Residuals, aligned with the rows of the fitted table."""

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.diagnostics.fitted_rows import get_expanded_design
from hurdlemix.diagnostics.latent_sampler import make_posterior_sampler
from hurdlemix.diagnostics.posterior_sampler import PosteriorSampler
from hurdlemix.diagnostics.responses import Responses, allows_zeros
from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted, predict

_QUANTILE_KINDS = ("quantile", "occurrence", "positive")
_KINDS = (*_QUANTILE_KINDS, "pearson", "response")
_ELEMENT_BUDGET = 2_000_000  # draws x rows
# Distribution functions carry rounding error, so a quantile residual is clipped at about 7.
_MIN_TAIL_PROBABILITY = 1e-12


def residuals(
    fit: Fitted, kind: str | None = None, *, seed: int | np.random.Generator | None = 0
) -> pd.DataFrame | pd.Series:
    """Residuals of five kinds, in the order and with the index of the table that was fitted.

    The quantile residuals are given one draw of the group effects from their posterior. Under the right model
    that makes them independent standard normals, which residuals from fitted effects are not.

    Args:
        fit: The fit.
        kind: The name of one column, to get it alone.
        seed: Fixes the draw of the effects, and the draw of each residual within its count's interval.

    Returns:
        Randomised quantile residuals of the response (`quantile`), of whether it is positive (`occurrence`) and of
        its size if it is (`positive`); `response`, which is the response minus `predict()`; and `pearson`, which is
        that over the predictive standard deviation, or NaN if that is infinite. A row that the fit dropped is NaN.
    """
    selection = slice(None) if kind is None else validate_choice("kind of residual", kind, _KINDS)
    design = get_expanded_design(fit, "residuals")
    sampler, rng = make_posterior_sampler(fit, design), np.random.default_rng(seed)
    (variance_rng,) = rng.spawn(1)  # a separate stream, so that a column does not depend on `kind`
    columns = compute_quantile_residuals(sampler, rng) if kind in (None, *_QUANTILE_KINDS) else {}
    if kind not in _QUANTILE_KINDS:
        response = sampler.y - predict(fit)["estimate"].to_numpy()[design.row_indices]
        if kind != "response":
            columns["pearson"] = _standardize_residuals(response, sampler, variance_rng)
        columns["response"] = response
    row_indices, first_copies = np.unique(design.row_indices, return_index=True)
    table = pd.DataFrame({name: column[first_copies] for name, column in columns.items()}, index=row_indices)
    return table.reindex(range(len(design.index))).set_axis(design.index).loc[:, selection]


@np.errstate(all="ignore")
def _standardize_residuals(residuals: Floats, sampler: PosteriorSampler, rng: np.random.Generator) -> Floats:
    """Divide by the SD of a new response of the same row and group, from the law of total variance."""
    draw_count = int(np.clip(_ELEMENT_BUDGET // len(residuals), 10, 400)) if sampler.size else 1
    eta, trials = sampler.compute_predictors(sampler.sample_approximately(rng, draw_count)), sampler.design.rows.trials
    variance = sampler.distribution.compute_variance(eta, trials).mean(axis=0)
    variance += sampler.distribution.compute_expectation("mean", eta, trials).var(axis=0, ddof=draw_count > 1)
    is_exact = np.abs(residuals) < 1e-9 * sampler.y.mean()  # a separated row has 0 / 0
    return np.where(is_exact, 0, np.where(np.isinf(variance), np.nan, residuals / np.sqrt(variance)))


@np.errstate(all="ignore")
def compute_quantile_residuals(sampler: PosteriorSampler, rng: np.random.Generator) -> dict[str, Floats]:
    """Return each kind of randomised quantile residual (Dunn and Smyth 1996), at one posterior draw: (row_count,)."""
    observed = Responses.from_data(sampler, sampler.sample(rng, 1))
    positive_mask, probability = sampler.y > 0, observed.positive_probability[0]
    lower, upper = (limit[0] for limit in observed.cdf_interval)
    size_jitter, occurrence_jitter = rng.random((2, len(positive_mask)))
    size = lower + size_jitter * (upper - lower)
    uniforms = {
        "quantile": np.where(positive_mask, 1 - probability * (1 - size), (1 - probability) * size_jitter),
        "occurrence": np.where(
            positive_mask, 1 - probability * occurrence_jitter, (1 - probability) * occurrence_jitter
        ),
        "positive": np.where(positive_mask, size, np.nan),
    }
    if not allows_zeros(sampler.distribution):
        uniforms["occurrence"] = np.full(len(positive_mask), np.nan)
    limits = _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY
    return {name: special.ndtri(np.clip(uniform, *limits)) for name, uniform in uniforms.items()}
