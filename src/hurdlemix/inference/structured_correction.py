"""The small-sample correction of a fit with structured terms or smooths.

The restricted log-likelihood is the log-likelihood plus log(det(V)) / 2, where V is the coefficients' covariance given
the variance parameters. The fit has already differenced V in those parameters, which gives one Newton step to the
restricted estimate, and Satterthwaite's degrees of freedom. Where that step is long, the model is refitted by REML.
In a binary part V also grows with the link's scale, which is no loss of precision: see `latent.link_scale`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design, Spec
from hurdlemix.estimation import Estimate
from hurdlemix.estimation.result import CoefficientUncertainty
from hurdlemix.estimation.structured.fit import fit_structured_model
from hurdlemix.estimation.structured.options import MIN_INFORMATION
from hurdlemix.inference.correction import Correction, EffectVariance
from hurdlemix.inference.latent.link_scale import list_link_scales
from hurdlemix.inference.restricted_likelihood import clip_eigenvalues
from hurdlemix.inference.small_sample import DESCRIPTION, MONOTONE_DF

_MAX_ONE_STEP_INCREASE = 0.3  # relative, of any coefficient's variance
_MAX_SCALE_STD_ERROR = 0.15  # of the log of the factor by which a link's scale multiplies the coefficients


@dataclass(frozen=True)
class _SubmodelCovariance:
    """One submodel's V = F F', and its derivatives in k uncorrelated parameters of unit variance."""

    factor: Floats  # (len(theta), p) F
    slopes: Floats  # (k, p, p) in the basis F, without the effect of a link's scale
    directions: Floats  # (k, len(theta))
    has_weak_scale: bool

    @property
    def derivatives(self) -> Floats:
        return self.factor @ self.slopes @ self.factor.T


@dataclass(frozen=True)
class _RestrictedStep:
    """The change in one submodel from the estimate to the restricted estimate."""

    increase: Floats  # (p, p) of V, in the basis F
    derivatives: Floats  # (k, len(theta), len(theta)) of V
    shift: Floats  # (len(theta),)


def compute_structured_correction(design: Design, estimate: Estimate) -> Correction:
    if not estimate.converged or not estimate.uncertainties:
        return _add_effects(design, estimate, estimate.theta, Correction.from_covariance(estimate.theta_covariance))
    spec, covariance, shift = design.spec, estimate.theta_covariance, np.zeros(len(estimate.theta))
    refit = cache(lambda: fit_structured_model(design, estimate.finite_values, None, True, estimate.integration))
    derivatives = []
    for index, uncertainty in enumerate(estimate.uncertainties):
        fitted = _whiten_slopes(spec, estimate, uncertainty)
        scores = fitted.slopes.trace(axis1=1, axis2=2) / 2 * (not uncertainty.is_restricted)
        step = _RestrictedStep(np.tensordot(scores, fitted.slopes, 1), fitted.derivatives, scores @ fitted.directions)
        # At a loading of zero the first-order step vanishes, whatever the restricted estimate.
        is_variance = np.isin(np.arange(len(shift)), uncertainty.variance_indices)
        is_long = not estimate.theta[is_variance & _mask_loadings(estimate)].all()
        is_long |= np.linalg.eigvalsh(step.increase).max(initial=0) > _MAX_ONE_STEP_INCREASE
        # The flat prior adds log(scale) for each coefficient, so REML diverges if the scale is weakly identified.
        if is_long and not (spec.options.reml or fitted.has_weak_scale) and (other := refit()).converged:
            restricted = _whiten_slopes(spec, other, other.uncertainties[index])
            if not restricted.has_weak_scale:
                ratio = np.linalg.pinv(fitted.factor) @ restricted.factor
                theta = np.where(_mask_loadings(estimate), np.copysign(other.theta, estimate.theta), other.theta)
                change = (theta - estimate.theta) * is_variance
                step = _RestrictedStep(ratio @ ratio.T - np.eye(len(ratio)), restricted.derivatives, change)
        covariance = covariance + fitted.factor @ clip_eigenvalues(step.increase) @ fitted.factor.T
        shift += step.shift * (not fitted.has_weak_scale)
        derivatives.append(step.derivatives)
    # An interval of a variance parameter stays centred on the estimate, so its squared bias joins its variance.
    # The outer product does the same for any function of them: a ratio of loadings that rise together has no bias.
    bias = shift * (estimate.theta_covariance.diagonal() > 0)
    bias[np.concatenate([each.coefficient_indices for each in estimate.uncertainties])] = 0
    covariance = covariance + np.outer(bias, bias)
    correction = Correction(covariance, 0 * covariance, np.concatenate(derivatives), description=DESCRIPTION)
    return _add_effects(design, estimate, estimate.theta + shift, correction)


def _whiten_slopes(spec: Spec, estimate: Estimate, uncertainty: CoefficientUncertainty) -> _SubmodelCovariance:
    indices, information = uncertainty.coefficient_indices, uncertainty.information
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_informed = eigenvalues > MIN_INFORMATION
    factor = eigenvectors[:, is_informed] / np.sqrt(eigenvalues[is_informed])
    slopes, has_weak_scale = -factor.T @ uncertainty.slopes @ factor, False
    for scale in list_link_scales(spec, estimate):
        is_scaled = (indices >= scale.coefficient_slice.start) & (indices < scale.coefficient_slice.stop)
        if is_scaled.any():
            contrast = np.zeros((1, len(estimate.theta)))
            contrast[0, indices] = information @ (estimate.theta[indices] * is_scaled) * is_scaled
            (elasticity,) = scale.compute_elasticities(contrast @ estimate.theta, contrast)
            projection = factor.T @ information @ (factor * is_scaled[:, np.newaxis])
            rates = elasticity * uncertainty.directions @ scale.gradient
            slopes = slopes - np.multiply.outer(rates, projection + projection.T)
            has_weak_scale |= elasticity * scale.std_error > _MAX_SCALE_STD_ERROR
    embedding = np.eye(len(estimate.theta))[:, indices]
    return _SubmodelCovariance(embedding @ factor, slopes, uncertainty.directions, has_weak_scale)


def _mask_loadings(estimate: Estimate) -> np.ndarray:
    """Return the mask of the elements of theta whose sign is arbitrary."""
    layout = estimate.layout
    mask = np.arange(layout.size) >= layout.fixed_size
    for term in layout.structured.values():
        mask[term.parameter_indices] = False
    return mask


def _add_effects(design: Design, estimate: Estimate, restricted_theta: Floats, correction: Correction) -> Correction:
    effects = {
        (name, index): variance
        for name, factor in design.spec.factors.items()
        for index, variance in enumerate(_summarize_effects(estimate, restricted_theta, name, len(factor.levels)))
    }
    min_df = np.nanmin([MONOTONE_DF, *(effect.df for effect in effects.values())])
    return replace(correction, effects=effects, min_df=float(min_df))


def _summarize_effects(
    estimate: Estimate, restricted_theta: Floats, name: str, level_count: int
) -> Iterator[EffectVariance]:
    """Match each of a bar's variances to that of a balanced design with the same levels and sampling variance."""
    layout, structure = estimate.layout, estimate.layout.factors[name]
    fitted, restricted = (
        layout.decode_values(theta).effects[name].loadings for theta in (estimate.theta, restricted_theta)
    )
    slopes = layout.compute_linear_jacobian(estimate.theta)[:, layout.get_linear_slices()[name]]
    jacobians = np.stack([structure.build_loadings(row) for row in slopes], axis=-1)
    for loadings, restricted_loadings, jacobian in zip(fitted, restricted, jacobians, strict=True):
        covariance, variance = jacobian @ estimate.theta_covariance @ jacobian.T, float(loadings @ loadings)
        sampling_variance = 4 * float(max(loadings @ covariance @ loadings, covariance.diagonal().max() ** 2))
        if not sampling_variance or estimate.is_at_boundary((loadings @ jacobian)[np.newaxis])[0]:
            yield EffectVariance(np.nan, np.nan, np.nan, np.nan)
            continue
        total = max(float(np.sqrt(sampling_variance * (level_count - 1) / 2)), variance)
        restricted_total = total + max(float(restricted_loadings @ restricted_loadings) - variance, 0)
        df = max(2 * total**2 / sampling_variance, 1.0)
        yield EffectVariance(total, restricted_total, df, 2 * restricted_total**2 / df)
