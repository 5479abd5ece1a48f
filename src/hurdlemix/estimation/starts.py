"""Starting points, in the order in which they are tried."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.estimation import options as tolerances
from hurdlemix.estimation.approximate_start import compute_approximate_start
from hurdlemix.estimation.estimability import Estimable, make_structures
from hurdlemix.likelihood.covariance import CovarianceParameterization, LatentClasses
from hurdlemix.likelihood.integrators import make_uniform_order
from hurdlemix.likelihood.marginal import MarginalLikelihood
from hurdlemix.likelihood.submodel import make_submodel_builder
from hurdlemix.likelihood.values import EffectDistribution, ParameterValues
from hurdlemix.optimize import OptimizationResult
from hurdlemix.runtime.threads import map_columns


@dataclass(frozen=True)
class StartSettings:
    """Whitened SDs by part, shifts of two intercepts, and whether the count part starts with least-squares slopes."""

    count_sd: float = 0.5
    occurrence_sd: float = 1.0
    dispersion_shift: float = 0.0
    at_risk_shift: float = 0.0
    has_slopes: bool = True


# Random effects, dispersion and inflation are competing explanations of the same variation, and each can have a local
# maximum. The sign of an SD matters only to a shared effect.
START_SETTINGS = (
    StartSettings(),
    StartSettings(-0.1, 0.5),
    StartSettings(1.2, 1.0, 1.5),
    StartSettings(1.2, 1.0, -2.5, has_slopes=False),
    StartSettings(-0.2, 0.2, at_risk_shift=-1.5),
    StartSettings(2.0, 2.0, -4.0, at_risk_shift=-0.7),
    StartSettings(2.5, 0.5, at_risk_shift=1.0),
)
DESIGNED_START_COUNT = len(START_SETTINGS)


class StartGenerator:
    """Iterates over a model's starting values of `theta`: the default or `warm` one, designed ones, then random ones.

    Attributes:
        first: The first start.
        designed_count: The number of starts before the random ones.
        initial_count: The number to try before any result is known; more than 1 where multimodality is common.
    """

    def __init__(self, design: Design, estimable: Estimable, warm: ParameterValues | None) -> None:
        self.design, self.estimable, self.layout = design, estimable, estimable.layout
        self.first = compute_approximate_start(design, estimable, self._make_start(START_SETTINGS[0], warm))
        self.is_inflated = design.spec.distribution.zeros == "inflated"
        self.designed_count, self.initial_count, self._class_starts = DESIGNED_START_COUNT, 1, []
        occurrence = self.layout.parts.get("occurrence")
        parameter_count = self.layout.size - (occurrence.basis.shape[1] if occurrence else 0)
        if design.spec.options.classes:
            self._class_starts = [self.first] * (warm is not None) + self._make_class_starts()
            self.first = self._class_starts[0]
            self.designed_count = self.initial_count = len(self._class_starts)
        if warm is not None:
            return
        has_few_positives = design.positive_count < tolerances.MIN_MIXTURE_POSITIVES_PER_PARAMETER * parameter_count
        if self.is_inflated and has_few_positives:
            self.initial_count = self.designed_count + tolerances.RANDOM_START_COUNT
        elif self.layout.factors and not self._class_starts:
            is_sparse = design.positive_count < tolerances.MIN_POSITIVES_PER_PARAMETER * parameter_count
            is_shared = any(structure.is_shared for structure in self.layout.factors.values())
            self.initial_count += tolerances.SPARSE_START_COUNT * is_sparse + is_shared

    def __iter__(self) -> Iterator[Floats]:
        designed = list(self._class_starts or [self.first])
        yield from designed
        # Where the budget may end among the designed starts, those that shift the inflation probability go first.
        direction = -1 if self.initial_count > DESIGNED_START_COUNT else 1
        for settings in () if self._class_starts else START_SETTINGS[1:][::direction]:
            designed.append(self._make_start(settings, None))
            yield designed[-1]
        rng = np.random.default_rng(0)
        for index in range(tolerances.RANDOM_START_COUNT):
            sds = np.ones(self.layout.structured_start)
            for name, part in self.layout.parts.items():
                is_wide = self.is_inflated and name == "occurrence" and index % 2 == 0
                sds[part.slice] = tolerances.STEP_FUNCTION_SD if is_wide else tolerances.PERTURBATION_SDS.get(name, 1)
            yield designed[index % len(designed)] + sds * rng.standard_normal(len(sds))

    def suggests_other_maxima(self, parameter_indices: Ints, result: OptimizationResult) -> bool:
        """Whether a submodel's maximum lies at a limit that often competes with a higher, finite maximum.

        A parent mean of 0 can substitute for a large variance, and either part of a mixture can explain the zeros.
        An SD at its bound makes the likelihood a sum of step functions.
        """
        is_count, is_loading = (
            parameter_indices < self.layout.parts["count"].slice.stop,
            parameter_indices >= self.layout.fixed_size,
        )
        limits = np.append(result.null_space[is_count | self.is_inflated], result.active_normals[is_loading])
        return np.abs(limits).max(initial=0) > tolerances.MIN_LIMIT_COMPONENT

    def sort_classes(self, theta: Floats) -> Floats:
        """Return `theta` with latent classes sorted by their effects; the same object if nothing changes."""
        if not self._class_starts:
            return theta
        (structure,) = self.layout.factors.values()
        classes = structure.decode_distribution(theta[structure.slice])
        order = np.lexsort(classes.loadings.round(tolerances.CLASS_TIE_DECIMALS)[::-1])
        if classes.masses is None or (np.diff(order) > 0).all():
            return theta
        sorted_classes = EffectDistribution(classes.loadings[:, order], classes.masses[order])
        return np.append(theta[: self.layout.fixed_size], structure.encode_parameters(sorted_classes))

    def _make_start(self, settings: StartSettings, warm: ParameterValues | None) -> Floats:
        segments = [self._fit_coefficients(settings, warm)]
        sds = {"count": settings.count_sd, "occurrence": settings.occurrence_sd}
        masks = self.estimable.informative_masks
        sds |= {part: 0.0 for part, mask in masks.items() if mask is not None and not np.count_nonzero(mask)}
        for name, structure in self.layout.factors.items():
            parts = [effect.part for effect in self.design.spec.factors[name].effects]
            effects = warm and warm.effects.get(name)
            if isinstance(structure, LatentClasses):
                is_usable = effects and effects.masses is not None and effects.loadings.shape == structure.pattern.shape
                size, bound = structure.slice.stop - structure.slice.start, tolerances.MAX_WARM_CLASS_PARAMETER
                theta = structure.encode_parameters(effects) if effects and is_usable else np.zeros(size)
                segments.append(theta.clip(-bound, bound))
            elif effects and len(effects.loadings) == len(parts):
                loadings = effects.loadings * (1 if effects.masses is None else np.sqrt(effects.masses))
                if structure.is_linear:
                    loadings = np.hstack([loadings, tolerances.WARM_START_SD * structure.whitening])
                segments.append(structure.encode_parameters(EffectDistribution(loadings)))
            else:
                segments.append(_encode_sds(structure, [sds[part] for part in parts]))
        return np.concatenate(segments)

    def _fit_coefficients(self, settings: StartSettings, warm: ParameterValues | None) -> Floats:
        """Return each part's least-squares fit to a working response on the scale of its linear predictor."""
        design, y, distribution = self.design, self.design.y, self.design.spec.distribution
        assert y is not None
        subsample = slice(None, None, max(len(y) // tolerances.CONSTANT_SAMPLE_ROWS, 1))
        trials = None if design.rows.trials is None else design.rows.trials[subsample]
        constants = distribution.estimate_start(y[subsample], trials)
        if "d" in constants:
            constants["d"] += settings.dispersion_shift
            if (lower_bound := distribution.family.get_min_dispersion(y)) is not None:
                constants["d"] = max(constants["d"], lower_bound + tolerances.DISPERSION_MARGIN)

        def fit_part(name: str) -> Floats:
            matrix, offset = design.rows.fixed[name], design.rows.offset.get(name, 0.0)
            mask, constant = self.estimable.informative_masks[name], constants[PREDICTOR_KEYS[name]]
            predictor: Floats
            if warm is not None and len(warm.coefficients.get(name, ())) == matrix.shape[1]:
                radius = tolerances.WARM_START_RANGES[name]
                predictor = (matrix @ warm.coefficients[name] + offset).clip(constant - radius, constant + radius)
            elif name == "count" and settings.has_slopes:
                predictor = _transform_response(design, y, constant, subsample)
            elif name == "occurrence" and distribution.zeros == "hurdle":  # the working response of IRLS
                below, probability, above = distribution.link.compute_probability(constant + np.array([-0.5, 0, 0.5]))
                predictor = constant + ((y > 0) - probability) / max(above - below, tolerances.MIN_LINK_SLOPE)
            else:
                predictor = np.full(len(y), constant + settings.at_risk_shift * (name == "occurrence"))
            predictor -= offset
            if mask is not None:
                predictor *= mask
            return np.dot(predictor, matrix) @ self.layout.parts[name].basis / self.estimable.squared_norms[name]

        return np.concatenate(map_columns(fit_part, list(self.layout.parts), len(y)))

    def _make_class_starts(self) -> list[Floats]:
        """Cluster the levels' effects under a wide normal prior, by quantiles and by random centres."""
        ((name, structure),) = self.layout.factors.items()
        class_count, fixed = structure.pattern.shape[1], self.first[: self.layout.fixed_size]
        layout = replace(self.layout, factors=make_structures(self.design, len(fixed), None))
        normal, keys = layout.factors[name], "".join(PREDICTOR_KEYS[part] for part in layout.parts)
        theta = np.append(fixed, _encode_sds(normal, [1.0] * len(normal.pattern)))
        submodel = make_submodel_builder(self.design, layout, keys, self.estimable.term_masks)()
        likelihood, laplace = MarginalLikelihood(submodel, layout), make_uniform_order(submodel, 1)
        latents = likelihood.integrator.compute_posterior(theta[likelihood.parameter_indices], laplace).moments[0].mean
        whitened_loadings = np.linalg.solve(normal.whitening, normal.build_loadings(theta[normal.slice]))
        effects = np.nan_to_num(latents @ whitened_loadings.T)
        effects = effects[np.lexsort(effects.round(tolerances.TIE_DECIMALS).T)]  # independent of the levels' order
        rng, starts = np.random.default_rng(0), []
        principal_axis = np.linalg.eigh(np.atleast_2d(np.cov(effects.T)))[1][:, -1]
        ranks = [np.argsort(np.argsort(effects @ axis)) for axis in (principal_axis, *np.eye(len(principal_axis)))]
        assignments = [rank * class_count // len(effects) for rank in ranks]
        for _ in range(2 + 2 * class_count):
            centres = effects[rng.choice(len(effects), class_count, replace=class_count > len(effects))]
            assignments.append(((effects[:, np.newaxis] - centres) ** 2).sum(axis=2).argmin(axis=1))
        for labels in assignments:
            sizes = np.bincount(labels, minlength=class_count) + 0.5
            points = np.array([np.bincount(labels, column, class_count) for column in effects.T]) / sizes
            points += tolerances.CLASS_JITTER_SD * rng.standard_normal(points.shape)
            classes = EffectDistribution(structure.whitening @ points, sizes / sizes.sum())
            starts.append(np.append(fixed, structure.encode_parameters(classes)))
        return starts


def _encode_sds(structure: CovarianceParameterization, sds: list[float]) -> Floats:
    """Return the parameters of uncorrelated effects with these whitened SDs."""
    loadings = np.diag(sds)
    if structure.is_shared:
        loadings = loadings[:, : len(sds) // 2] + loadings[:, len(sds) // 2 :]
    return structure.encode_parameters(EffectDistribution(structure.whitening @ loadings))


def _transform_response(design: Design, y: Floats, constant: float, subsample: slice) -> Floats:
    """Return the response on the scale of the count predictor, centred near `constant`."""
    family, trials, is_positive = design.spec.distribution.family, design.rows.trials, y > 0
    if (informative_mask := family.select_informative_rows("count", y)) is not None:
        is_positive &= informative_mask
    if trials is not None:
        predictor = logit((y + 0.5) / (trials + 1))
    else:
        predictor = (logit if family.mean_link == "logit" else np.log)(np.where(is_positive, y, 0.5))
    if design.spec.distribution.zeros == "plain" and family.discrete:
        return predictor + min(constant - predictor[subsample].mean(), tolerances.MAX_PLAIN_SHIFT)
    sample = predictor[subsample][is_positive[subsample]]
    centre = sample.mean() if len(sample) else constant
    return (predictor - centre) * is_positive + min(constant, centre + tolerances.MAX_POSITIVE_SHIFT)
