"""Joint Wald tests of linear hypotheses."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import pandas as pd

from hurdlemix.errors import validate_choice
from hurdlemix.inference.estimand import Estimand, make_unbounded_estimand
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.intervals import compute_variance
from hurdlemix.inference.joint_tests import UNTESTABLE, JointTest, NullDistribution, compute_inverse_factor
from hurdlemix.inference.pooling import FitOrPool, Pooled, list_fits, pool_estimands


def wald_test(
    fit: FitOrPool, hypotheses: Mapping[str, float] | Sequence[Mapping[str, float]], *, corrected: bool = True
) -> pd.DataFrame:
    """Test jointly that some linear combinations of the coefficients are 0.

    Args:
        fit: The fit.
        hypotheses: Each maps names of `fit.params` to weights, such as `{"count:a": 1, "count:b": -1}`.
        corrected: False turns off the small-sample correction.

    Returns:
        One row, with `statistic` (F), `df`, `den_df` and `p_value`. A redundant hypothesis adds nothing to `df`.
    """
    combinations = [hypotheses] if isinstance(hypotheses, Mapping) else hypotheses
    if not (isinstance(combinations, Sequence) and combinations and all(isinstance(c, Mapping) for c in combinations)):
        raise ValueError("hypotheses must be a list of dicts, such as [{'count:a': 1, 'count:b': -1}].")
    names = [f"{part}:{column}" for part, spec in fit.spec.parts.items() for column in spec.columns]
    matrix = np.zeros((len(combinations), len(names)))
    for row, combination in zip(matrix, combinations, strict=True):
        for name, weight in combination.items():
            row[names.index(validate_choice("coefficient", name, names))] = (
                weight if isinstance(weight, Real) else np.nan
            )
        if not (np.isfinite(row).all() and row.any()):
            raise ValueError(f"The weights of {dict(combination)!r} must be finite numbers, and not all 0.")
    blocks = np.split(matrix, np.cumsum([len(spec.columns) for spec in fit.spec.parts.values()])[:-1], axis=1)
    estimands = []
    for each in list_fits(fit):
        terms = [each.estimate.evaluate_contrasts(*pair) for pair in zip(fit.spec.parts, blocks, strict=True)]
        with np.errstate(invalid="ignore"):
            estimands.append(make_unbounded_estimand(*(np.sum(arrays, axis=0) for arrays in zip(*terms, strict=True))))
    return tabulate_joint_test(fit, pool_estimands(estimands), corrected)


def tabulate_joint_test(fit: FitOrPool, estimand: Estimand, corrected: bool) -> pd.DataFrame:
    """Return the F test that every value of `estimand` is 0."""
    variance = compute_variance(fit, estimand, corrected)
    if not np.isfinite(variance.corrected_variance).all():
        raise ValueError(
            "A hypothesis diverges or cannot be estimated, so it has no Wald test: fit the model without it and use "
            "hm.compare."
        )
    if isinstance(fit, Pooled):
        effect_covariance = estimand.compute_effect_covariance(is_diagonal=False)
        test = fit.test_jointly(estimand.values, estimand.jacobian, corrected, effect_covariance)
    elif estimand.joint_effects is None:
        test = fit.test_jointly(estimand.values, estimand.jacobian, corrected)
    else:
        test = _test_with_effects(fit, estimand, corrected, variance.inverse_df.max())
    return pd.DataFrame({name: [getattr(test, name)] for name in ("statistic", "df", "den_df", "p_value")})


def _test_with_effects(fit: Fitted, estimand: Estimand, corrected: bool, inverse_df: float) -> JointTest:
    """Test `estimand` against its covariance from theta, inflated by the correction, plus that from the effects."""
    variance = fit.compute_sampling_variance(estimand.jacobian, corrected)
    inflation = np.sqrt(np.nan_to_num(variance.corrected_variance / variance.variance, nan=1))
    jacobian = estimand.jacobian * inflation[:, np.newaxis]
    covariance = jacobian @ fit.select_correction(False, jacobian.shape[1]).covariance @ jacobian.T
    covariance += estimand.compute_effect_covariance(is_diagonal=False)
    if not len(whitening := compute_inverse_factor(covariance, tolerance=1e-10)):
        return UNTESTABLE
    is_hotelling = corrected and fit.spec.options.uses_sandwich  # the whole covariance matrix is then estimated
    null = NullDistribution(df=1 / inverse_df, lost_df=len(whitening) - 1 if is_hotelling else 0)
    return null.test_wald(np.square(whitening @ estimand.values).sum(), len(whitening))
