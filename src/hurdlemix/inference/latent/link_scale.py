"""Inference for the coefficients of a binary part whose scale a structured term leaves weakly identified.

With few rows for each latent value, a process of variance v is nearly confounded with the link's variance c. The
data then determine the marginal coefficients beta / s, where s^2 = 1 + v / c, but hardly s. The log-likelihood is close
to quadratic in those and in 1 / s^2, and far from it in beta: Wald's interval is too short when s is overestimated,
and the Wald test loses power (the Hauck-Donner effect). So tests and limits are computed in those coordinates.

A coefficient's elasticity k, between 0 and 1, is its regression on log(s) over its value. At 0 this is Wald's method.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats
from hurdlemix.design.types import Spec
from hurdlemix.distributions.links import Logit
from hurdlemix.estimation import Estimate
from hurdlemix.estimation.options import MAX_SD
from hurdlemix.inference.correction import compute_quadratic_forms, compute_t_quantile

if TYPE_CHECKING:
    from hurdlemix.inference.fitted import Fitted

_MAX_MEASURABLE_SD = MAX_SD / 2  # beyond it, the curvature in s is under the error of the quadrature
_ANGLES = np.linspace(0, 2 * np.pi, 720, endpoint=False)[:, np.newaxis]


@dataclass(frozen=True)
class LinkScale:
    """The scale s of one part, whose coefficients are `theta[coefficient_slice]`."""

    coefficient_slice: slice
    value: float
    max_value: float
    gradient: Floats  # (len(theta),) of log(s)
    regression: Floats  # (len(theta),) of the estimate of theta on that of log(s)
    std_error: float  # of log(s); infinite if it cannot be measured

    def select_rows(self, jacobian: Floats) -> Flags:
        """Return the mask of the rows of `jacobian` (k, len(theta)) that depend on those coefficients alone."""
        counts = np.count_nonzero(jacobian[:, self.coefficient_slice], axis=1)
        return (counts > 0) & (counts == np.count_nonzero(jacobian, axis=1))

    def compute_elasticities(self, values: Floats, jacobian: Floats) -> Floats:
        if np.isinf(self.std_error):
            return np.ones(len(values))
        return np.divide(jacobian @ self.regression, values, where=values != 0, out=np.zeros(len(values))).clip(0, 1)


def list_link_scales(spec: Spec, estimate: Estimate) -> Iterator[LinkScale]:
    """Yield the scale of the occurrence part, and of a binomial count part, if a structured term varies in it."""
    links = {"occurrence": spec.distribution.link} | ({"count": Logit()} if spec.options.trials else {})
    for part, link in links.items():
        loadings = np.zeros(len(estimate.theta))
        for name, term in spec.structured.items():
            if part in term.parts:
                layout = estimate.layout.structured[name]
                indices = layout.loading_indices[layout.pattern.nonzero()[0] == term.parts.index(part)]
                loadings[indices] = estimate.theta[indices]
        if not estimate.converged or not loadings.any():
            continue
        # The SD of the normal distribution with the link's quartiles
        link_sd = float(np.ptp(link(np.array([0.25, 0.75]))) / (2 * special.ndtri(0.75)))
        sd = float(np.linalg.norm(loadings))
        gradient = loadings / (sd**2 + link_sd**2)
        covariances = estimate.theta_covariance @ gradient
        variance = max(float(gradient @ covariances), 1e-300)
        yield LinkScale(
            estimate.layout.parts[part].slice,
            float(np.hypot(1, sd / link_sd)),
            float(np.hypot(1, max(sd, MAX_SD) / link_sd)),
            gradient,
            covariances / variance,
            variance**0.5 if sd < _MAX_MEASURABLE_SD else np.inf,
        )


def remove_link_scales(fit: "Fitted", jacobian: Floats) -> Floats:
    """Return the Jacobian for testing that linear contrasts of one part's coefficients are 0: that of beta / s^k."""
    size, result = len(fit.estimate.theta), jacobian.copy()
    for scale in list_link_scales(fit.spec, fit.estimate):
        rows = scale.select_rows(jacobian) & np.isfinite(jacobian).all(axis=1)
        contrasts = jacobian[rows, :size]
        values = contrasts @ fit.estimate.theta
        result[rows, :size] -= np.outer(values * scale.compute_elasticities(values, contrasts), scale.gradient)
    return np.where(fit.estimate.is_at_boundary(result[:, :size])[:, np.newaxis], jacobian, result)


def iterate_scaled_inference(
    fit: "Fitted", estimates: Floats, jacobian: Floats, level: float
) -> Iterator[tuple[Flags, Floats, Floats, Floats]]:
    """Yield, for each scale, the mask of its coefficients among `estimates`, and their p-values and limits.

    The limits are the extremes of beta over the confidence ellipse of beta / s^k and 1 / s^2k, within the range of s.
    """
    for scale in list_link_scales(fit.spec, fit.estimate):
        rows = scale.select_rows(jacobian) & np.isfinite(estimates) & np.isfinite(jacobian).all(axis=1)
        values, contrasts = estimates[rows], remove_link_scales(fit, jacobian[rows])
        variance = fit.compute_sampling_variance(contrasts)
        margins, elasticities = variance.compute_margin(level), scale.compute_elasticities(values, jacobian[rows])
        if np.isinf(scale.std_error):
            errors, changes = np.array([[-1], [1], [-1], [1]]) * margins, np.array([[-1], [-1], [1], [1]]) * np.inf
        else:
            sds = np.sqrt(compute_quadratic_forms(contrasts, fit.estimate.theta_covariance))
            correlations = contrasts @ scale.regression * scale.std_error / np.maximum(sds, 1e-300)
            radii = compute_t_quantile(level, variance.inverse_df) * elasticities * scale.std_error
            errors, changes = margins * np.cos(_ANGLES), radii * np.cos(_ANGLES - np.arccos(correlations.clip(-1, 1)))
        bounds = (scale.value / np.array([[scale.max_value], [1.0]])) ** (2 * elasticities)
        limits = (values + errors) / np.sqrt(np.clip(1 - 2 * changes, *bounds))
        yield rows, variance.compute_p_value(values), limits.min(axis=0), limits.max(axis=0)
