"""The state of a fit: all that inference, diagnostics and storage need."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.errors import DataError
from hurdlemix.inference.correction import Correction, EffectVariance, SamplingVariance, compute_sampling_variance
from hurdlemix.inference.joint_tests import JointTest, compute_wald_test
from hurdlemix.inference.shape_boundary import add_boundary_covariance, has_sharp_edge
from hurdlemix.inference.two_part_tests import combine_independent_tests, compute_two_part_test
from hurdlemix.likelihood.submodel import split_predictor_keys
from hurdlemix.runtime.threads import serial_blas

if TYPE_CHECKING:
    from hurdlemix.design.types import Design, Spec
    from hurdlemix.estimation import Estimate
    from hurdlemix.inference.latent.posterior import LatentPosterior
    from hurdlemix.inference.separation import Profile
    from hurdlemix.posterior import Posterior
    from hurdlemix.posterior.grids import PosteriorGrid

_PART_TOLERANCE = 1e-12  # a smaller fraction of a gradient's squared norm in a part is rounding error


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Fitted:
    """A model's description, its estimate and, unless it was loaded without them, its data.

    The cached properties are computed from the data on first use. A loaded fit receives them as arguments.
    """

    spec: Spec
    estimate: Estimate
    design: Design | None
    nobs: int

    def __init__(
        self,
        spec: Spec,
        estimate: Estimate,
        design: Design | None,
        nobs: int,
        posterior: Posterior | None = None,
        correction: Correction | None = None,
        n_zeros: int | None = None,
        profiles: Mapping[tuple[str, int], Profile] | None = None,
        likelihood_ratios: Mapping[tuple[str, str], tuple[float, int]] | None = None,
        posterior_grids: tuple[PosteriorGrid, ...] | None = None,
    ) -> None:
        cached: dict[str, object] = {"posterior": posterior, "correction": correction, "n_zeros": n_zeros}
        cached |= {"profiles": profiles, "likelihood_ratios": likelihood_ratios, "posterior_grids": posterior_grids}
        vars(self).update({name: value for name, value in cached.items() if value is not None})
        vars(self).update(spec=spec, estimate=estimate, design=design, nobs=nobs)

    def require_design(self, operation: str) -> Design:
        """The fit's data, or an error saying that `operation` cannot be done without it."""
        if self.design is None:
            raise DataError(f"{operation} needs the data, which a saved fit does not hold: use hm.load(path, data).")
        return self.design

    @property
    def aic(self) -> float:
        """Akaike's information criterion. With a sandwich covariance, each parameter counts as its design effect."""
        if self.spec.options.uses_sandwich:
            from hurdlemix.inference.sandwich.rao_scott import count_effective_parameters

            return float(2 * count_effective_parameters(self.estimate) - 2 * self.estimate.loglik)
        return float(2 * self.estimate.n_params - 2 * self.estimate.loglik)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size; NaN with a sandwich covariance."""
        if self.spec.options.uses_sandwich:
            return np.nan
        return float(np.log(self.nobs) * self.estimate.n_params - 2 * self.estimate.loglik)

    @cached_property
    def has_separate_parts(self) -> bool:
        """Whether only grouping factors can correlate the two parts' estimates, as `two_part_tests` assumes."""
        if self.spec.options.uses_sandwich or self.spec.has_latent_terms:
            return False
        return {term.predictor_keys for term in self.spec.distribution.terms if "o" in term.predictor_keys} == {"o"}

    @cached_property
    def has_independent_parts(self) -> bool:
        """Whether the likelihood factorises, so that tests of the count and occurrence parts are independent."""
        return self.has_separate_parts and len(split_predictor_keys(self.spec, self.estimate.layout)) > 1

    @cached_property
    def n_zeros(self) -> int:
        """How many of the `nobs` responses are zero."""
        design = self.require_design("Counting the zeros")
        return design.nobs - design.positive_count

    @cached_property
    def posterior(self) -> Posterior:
        """Each level's random effects, given the data."""
        from hurdlemix.posterior import compute_posterior

        return compute_posterior(self.require_design("Finding the group effects"), self.estimate)

    @cached_property
    def latent_posterior(self) -> LatentPosterior:
        """The joint posterior of all effects, for a model with structured terms or smooths."""
        from hurdlemix.inference.latent.posterior import LatentPosterior

        assert self.posterior.latent is not None
        return LatentPosterior(self.spec, self.estimate, self.posterior.latent)

    @property
    def gradient_size(self) -> int:
        """The width of a prediction's Jacobian: theta, then a standard normal for each penalised coefficient."""
        return len(self.estimate.theta) + sum(smooth.penalized_count for smooth in self.spec.smooths.values())

    @cached_property
    def posterior_grids(self) -> tuple[PosteriorGrid, ...]:
        """The non-normal shape of `posterior`; empty if the effects are taken as normal, or are discrete."""
        from hurdlemix.posterior.grids import compute_posterior_grids

        if self.spec.has_latent_terms:
            return ()
        return compute_posterior_grids(self.require_design("Finding the group effects"), self.estimate, self.posterior)

    @cached_property
    def correction(self) -> Correction:
        """The small-sample correction that default intervals and p-values carry."""
        from hurdlemix.inference.small_sample import compute_correction, compute_large_sample_correction

        design = self.require_design("The small-sample correction")
        if design.sampling is not None:
            return self.apply_sandwich(design).correction
        with serial_blas, np.errstate(all="ignore"):
            if self.spec.has_latent_terms:
                from hurdlemix.inference.structured_correction import compute_structured_correction

                correction = compute_structured_correction(design, self.estimate)
            else:
                correction = compute_large_sample_correction(design, self.estimate) or compute_correction(
                    design, self.estimate, self._find_conditional_modes()
                )
            if not has_sharp_edge(design, self.estimate):
                return correction
            return add_boundary_covariance(
                correction, design, self.estimate, self._compute_conditional_predictors(design)
            )

    def apply_sandwich(self, design: Design) -> Self:
        """Return the fit with the sandwich covariance of `design`, which is the fit's with a sampling design."""
        from hurdlemix.inference.sandwich.covariance import compute_sandwich

        with serial_blas, np.errstate(all="ignore"):
            estimate, correction = compute_sandwich(design, self.estimate, self._find_conditional_modes())
        return type(self)(design.spec, estimate, design, self.nobs, vars(self).get("posterior"), correction)

    def _compute_conditional_predictors(self, design: Design) -> Mapping[str, Floats]:
        """Return the count and occurrence predictors, shape (row_count,), with every effect at its fitted value."""
        from hurdlemix.inference.scope import Scope
        from hurdlemix.posterior.predictors import compute_conditional_predictors

        if not self.spec.has_latent_terms:
            return compute_conditional_predictors(design, self.estimate, self._find_conditional_modes())
        (component,) = Scope(self, "mode").compute_moments(design.rows).components
        return {"count": component.c.value, "occurrence": component.o.value}

    def _find_conditional_modes(self) -> Mapping[str, Floats]:
        factors = self.spec.factors
        if self.estimate.modes:
            return self.estimate.modes
        if factors:
            with suppress(DataError):  # the effects diverge, which the fit's problems report
                return self.posterior.mean if self.spec.options.classes else self.posterior.mode
        return {name: np.zeros((len(factor.levels), len(factor.effects))) for name, factor in factors.items()}

    @cached_property
    def null_estimates(self) -> dict[frozenset[tuple[str, int]], Estimate]:
        """The cache of `separation.fit_null_model`, by the part and index of each coefficient that is fixed at 0."""
        return {}

    @cached_property
    def profiles(self) -> Mapping[tuple[str, int], Profile]:
        """The profile likelihood of each diverging coefficient, by part and column index."""
        from hurdlemix.inference.separation import compute_profiles

        return compute_profiles(self)

    @cached_property
    def likelihood_ratios(self) -> Mapping[tuple[str, str], tuple[float, int]]:
        """The likelihood-ratio statistic and its df, by term and part, where Wald's statistic does not exist."""
        from hurdlemix.inference.term_tests import compute_likelihood_ratios

        return compute_likelihood_ratios(self)

    def compute_sampling_variance(self, jacobian: Floats, corrected: bool = True) -> SamplingVariance:
        """Return the sampling variance of estimates, given their Jacobian in theta or of `gradient_size` columns."""
        if jacobian.shape[1] > (size := len(self.estimate.theta)):
            smooth_variance = np.einsum("nk,nk->n", jacobian[:, size:], jacobian[:, size:])
            return self.compute_sampling_variance(jacobian[:, :size], corrected).add_variance(smooth_variance)
        return compute_sampling_variance(
            self.mask_flat_gradients(jacobian), self.estimate.theta_covariance, self.correction if corrected else None
        )

    @property
    def restricted_effects(self) -> Mapping[tuple[str, int], EffectVariance]:
        """`correction.whitened_effects` if they come from a working model of normal effects, and otherwise none."""
        if self.spec.options.uses_sandwich or self.spec.has_latent_terms or self.spec.options.classes:
            return {}
        return self.correction.whitened_effects

    def compute_skewness_term(self, jacobian: Floats, level: float) -> Floats:
        """Return what the squared upper margin of population means with this Jacobian needs beyond the delta method's.

        The log of such a mean is linear in the variances on the log link, whose upper limits are much further from
        their estimates than the lower ones. Those distances add in quadrature (the MOVER method).
        """
        result = np.zeros(len(jacobian))
        for (name, index), variance in self.restricted_effects.items():
            structure, part = self.estimate.layout.factors[name], self.spec.factors[name].effects[index].part
            if structure.is_linear and (part == "count" or self.spec.distribution.link.scales_positive_mean):
                loadings = self.estimate.theta[structure.slice] * (structure.pattern.nonzero()[0] == index)
                slopes = jacobian[:, structure.slice] @ loadings / 2  # in the log of the whitened effect's variance
                result += np.maximum(slopes, 0) ** 2 * variance.compute_skewness_term(level)
        return result

    def select_correction(self, corrected: bool, column_count: int = 0) -> Correction:
        """Return `correction`, or if not `corrected` Wald's z and chi-squared, for a Jacobian of `column_count`."""
        correction = self.correction if corrected else Correction.from_covariance(self.estimate.theta_covariance)
        extra_count = column_count - len(self.estimate.theta)
        return correction.append_parameters(np.eye(extra_count)) if extra_count > 0 else correction

    def uses_two_part_test(self, corrected: bool) -> bool:
        """Whether a test of both parts combines their tests. Without Satterthwaite's df, one F test serves as well."""
        return corrected and self.has_separate_parts and len(self.correction.derivatives) > 0

    def test_jointly(self, values: Floats, jacobian: Floats, corrected: bool = True) -> JointTest:
        """Test that all `values`, with this Jacobian in theta, are 0. Linearly dependent rows count once."""
        correction = self.select_correction(corrected, jacobian.shape[1])
        tested = jacobian = self.mask_flat_gradients(jacobian)
        if corrected and self.spec.structured:
            from hurdlemix.inference.latent.link_scale import remove_link_scales

            tested = remove_link_scales(self, jacobian)
        if len(values) > 1 and self.uses_two_part_test(corrected) and np.isfinite(values).all():
            squares = np.square(jacobian)
            totals = squares.sum(axis=1)
            occurrence_totals = squares[:, self.estimate.layout.parts["occurrence"].slice].sum(axis=1)
            masks = occurrence_totals < _PART_TOLERANCE * totals, occurrence_totals > (1 - _PART_TOLERANCE) * totals
            if np.logical_xor(*masks).all() and all(mask.any() for mask in masks):
                parts = [(values[mask], tested[mask]) for mask in masks]
                if self.has_independent_parts:
                    return combine_independent_tests([compute_wald_test(correction, *part) for part in parts])
                return compute_two_part_test(correction, self.estimate.theta_covariance, parts)
        return compute_wald_test(correction, values, tested)

    def mask_flat_gradients(self, gradient: Floats) -> Floats:
        """`gradient`, with NaN in the rows that move along a flat direction and so have no standard error."""
        if not self.estimate.null_space.size:
            return gradient
        is_flat = self.estimate.is_at_boundary(gradient[:, : len(self.estimate.theta)])
        return np.where(is_flat[:, np.newaxis], np.nan, gradient)
