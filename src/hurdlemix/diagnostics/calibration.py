"""The observed proportion of positives in bins of the fitted P(Y > 0)."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import Design
from hurdlemix.diagnostics.fitted_rows import compute_relative_weights, get_expanded_design
from hurdlemix.diagnostics.latent_sampler import make_posterior_sampler
from hurdlemix.diagnostics.predictive_counts import simulate_bin_counts
from hurdlemix.diagnostics.responses import Responses
from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted
from hurdlemix.inference.prediction import predict_estimates

_ELEMENT_BUDGET = 200_000  # draws x rows
_SIMULATION_COUNT = 200
_BAND_LEVELS = (0.025, 0.975)


def assign_quantile_bins(values: Floats, bin_count: int) -> Ints:
    """Return bin indices 0, 1, ... with about equal frequencies. Tied values are in one bin."""
    distinct, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= bin_count:
        return codes
    mid_ranks = (np.cumsum(sizes) - sizes / 2) / len(values)
    return np.unique((mid_ranks * bin_count).astype(int), return_inverse=True)[1][codes]


def choose_bin_count(row_count: int) -> int:
    """Return the cube root of `row_count`, limited to between 4 and 15."""
    return int(np.clip(row_count ** (1 / 3), 4, 15))


def _sample_occurrence(design: Design, rng: np.random.Generator, eta: dict[str, Floats]) -> Ints:
    probability = design.spec.distribution.compute_expectation("occurrence", eta, design.rows.trials)
    return (rng.random(probability.shape) < probability).astype(np.intp)


@np.errstate(all="ignore")
def compute_calibration(fit: Fitted, scope: str, rng: np.random.Generator) -> pd.DataFrame:
    """Return each bin's `expected` and `observed` proportion of positives, and a 95% band for the observed one."""
    design = get_expanded_design(fit, "A calibration plot")
    assert design.y is not None
    if validate_choice("scope", scope, ("group", "population")) == "group":
        # Posterior means are correlated with the residuals, which would distort the curve; posterior draws are not.
        sampler = make_posterior_sampler(fit, design)
        draws = sampler.sample(rng, int(np.clip(_ELEMENT_BUDGET // design.rows.row_count, 1, 20)))
        probability = Responses.from_data(sampler, draws).positive_probability
    else:
        probability = predict_estimates(fit, design.rows, "occurrence", scope)[np.newaxis]
    bins = assign_quantile_bins(probability.ravel().round(9), choose_bin_count(design.rows.row_count))
    weights = np.broadcast_to(compute_relative_weights(design), probability.shape) / len(probability)
    sizes: Floats = np.bincount(bins, weights.ravel()).astype(float)
    expected, observed = (np.bincount(bins, (weights * each).ravel()) / sizes for each in (probability, design.y > 0))
    if scope == "group":
        sizes = sizes**2 / np.bincount(bins, weights.ravel() ** 2) / len(probability)  # Kish's effective size
        low, high = (np.nan_to_num(special.bdtrik(level, sizes, expected) + 0.5) / sizes for level in _BAND_LEVELS)
        low, high = np.clip(low, 0, expected), np.clip(high, expected, 1)
    else:
        expected_counts = np.column_stack([sizes * (1 - expected), sizes * expected])
        counts = simulate_bin_counts(
            fit, design, scope, _SIMULATION_COUNT, rng, partial(_sample_occurrence, design), bins, 2, expected_counts
        )
        low, high = np.quantile(counts[..., 1] / sizes, _BAND_LEVELS, axis=0)
    return pd.DataFrame({"expected": expected, "observed": observed, "band_low": low, "band_high": high})
