"""Effective degrees of freedom of smooths, and the test that a smooth is zero.

The statistic is twice the log ratio of the marginal likelihoods with and without the smooth, in the fit's Gaussian
approximation (the Savage-Dickey ratio). With m and V the posterior moments of its unpenalised coefficients and its
unit latents u, that is m' inverse(V) m + log det Var(u | unpenalised). Each variance is on its boundary under the null
hypothesis, so it adds a degree of freedom with probability 1/2 (Stram and Lee 1994). Crainiceanu and Ruppert (2004)
show that this probability is an upper bound for splines.
"""

from collections.abc import Collection
from math import comb

import numpy as np
from scipy import linalg

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.joint_tests import JointTest, NullDistribution, compute_null_distribution


def list_term_smooths(spec: Spec, term: str, parts: Collection[str]) -> list[str]:
    """Return the keys of the penalised blocks of `term` in `parts`, whatever its spelling in each."""
    factors = next(each.factors for part in spec.parts.values() for each in part.terms if each.name == term)
    names = {(part, each.name) for part in parts for each in spec.parts[part].terms if each.factors == factors}
    return [key for key, smooth in spec.smooths.items() if (smooth.part, smooth.term) in names]


def compute_smooth_test(fit: Fitted, keys: list[str], contrasts: Floats, corrected: bool) -> tuple[JointTest, float]:
    """Test that the blocks `keys` and `contrasts` (count, len(theta)) are all 0. Return the test and their edf."""
    posterior, estimate, count = fit.latent_posterior, fit.estimate, len(contrasts)
    latents = [posterior.smooth_slices[key] for key in keys]
    mean = np.concatenate([contrasts @ estimate.theta, *(posterior.mean[each] for each in latents)])
    padded = np.pad(contrasts, ((0, 0), (0, fit.gradient_size - len(estimate.theta))))
    by_theta, by_noise = np.hsplit(
        np.vstack([padded, *(posterior.jacobian[each] for each in latents)]), [len(estimate.theta)]
    )
    covariance = by_theta @ _condition_on_variances(fit) @ by_theta.T + by_noise @ by_noise.T
    edf = len(mean) - covariance.diagonal()[count:].sum()
    factor = np.linalg.cholesky(covariance)
    wald = np.square(linalg.solve_triangular(factor, mean, lower=True)).sum()
    statistic = max(wald + 2 * np.log(factor.diagonal()[count:]).sum(), 0.0)

    null = NullDistribution()
    if corrected and count:
        null = compute_null_distribution(fit.correction, estimate.theta_covariance, contrasts)
    tests = [null.test_wald(statistic / null.inflation, max(count + j, 1)) for j in range(len(keys) + 1)]
    p_values = [test.p_value if count + j else float(statistic < 1e-6) for j, test in enumerate(tests)]
    p_value = sum(comb(len(keys), j) / 2 ** len(keys) * p for j, p in enumerate(p_values))
    return tests[-1]._replace(p_value=p_value), float(max(edf, count))


def _condition_on_variances(fit: Fitted) -> Floats:
    """Return the covariance of theta given its variance parameters, the smoothing parameters among them."""
    covariance, variances = fit.estimate.theta_covariance, slice(fit.estimate.layout.fixed_size, None)
    inverse = np.linalg.pinv(covariance[variances, variances], rcond=1e-12, hermitian=True)
    return covariance - covariance[:, variances] @ inverse @ covariance[variances]
