"""Likelihood ratios and information criteria adjusted for the design (Rao and Scott 1984; Lumley and Scott 2015)."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import Correction
from hurdlemix.inference.joint_tests import (
    JointTest,
    NullDistribution,
    compute_inverse_factor,
    compute_null_distribution,
)

_MAX_DF = 1e9


@dataclass(frozen=True)
class RaoScottDistribution(NullDistribution):
    """A likelihood ratio as a sum of chi-squared variables weighted by design effects, whose mean is `inflation`.

    Attributes:
        df_fraction: Satterthwaite's numerator degrees of freedom over the number of contrasts.
    """

    df_fraction: float = 1.0

    def test_likelihood_ratio(self, statistic: float, contrast_count: int) -> JointTest:
        statistic = max(statistic, 0.0) / (self.inflation * contrast_count)
        p_value = special.fdtrc(contrast_count * self.df_fraction, min(self.df, _MAX_DF), statistic)
        return JointTest(contrast_count, self.df, statistic, p_value)

    def compute_critical_root(self, level: float) -> float:
        return float(np.sqrt(self.inflation) * special.stdtrit(min(self.df, _MAX_DF), (1 + level) / 2))


def compute_design_effects(covariance: Floats, model_covariance: Floats) -> Floats:
    """Return the eigenvalues of `covariance` relative to `model_covariance`, on the range of the latter."""
    whitening = compute_inverse_factor(model_covariance, tolerance=1e-10)
    return np.linalg.eigvalsh(whitening @ covariance @ whitening.T)


def count_effective_parameters(estimate: Estimate) -> float:
    """Return the sum of the design effects, with 1 for each parameter that has no standard error."""
    design_effects = compute_design_effects(estimate.theta_covariance, estimate.inverse_information)
    return float(design_effects.sum() + estimate.n_params - len(design_effects))


def compute_rao_scott_null(
    estimate: Estimate, correction: Correction, jacobian: Floats, is_bound: bool = False
) -> RaoScottDistribution:
    """Return the null distribution of the likelihood ratio for contrasts with `jacobian` (k, parameter_count).

    With `is_bound`, it is for other contrasts that have no gradient, and takes the largest design effect, or 1.
    """
    covariances = (jacobian @ each @ jacobian.T for each in (correction.covariance, estimate.inverse_information))
    design_effects = compute_design_effects(*covariances)
    if not len(design_effects):
        return RaoScottDistribution()
    df = compute_null_distribution(correction, estimate.inverse_information, jacobian).df
    if is_bound:
        return RaoScottDistribution(max(float(design_effects.max()), 1.0), df)
    mean = float(design_effects.mean())
    return RaoScottDistribution(mean, df, df_fraction=mean**2 / float(np.mean(design_effects**2)))
