"""Whether one model is a special case of another, and the null distribution of their likelihood ratio."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.inference import Fitted
from hurdlemix.resampling.latent_nesting import Restrictions, match_latent_terms

# (special case, family): whether the special case is at a boundary of the family's dispersion; if not, it is d = 0.
_IS_ON_BOUNDARY = {
    ("poisson", "nb2"): True,
    ("poisson", "nb1"): True,
    ("poisson", "genpois"): True,
    ("poisson", "compois"): False,
    ("geometric", "nb2"): False,
    ("geometric", "compois"): True,
    ("binomial", "betabinomial"): True,
}
# (special case, family): whether the special case's shape depends on its dispersion. It is an interior value.
_SHAPE_DEPENDS_ON_DISPERSION = {("lognormal", "gengamma"): False, ("gamma", "gengamma"): True}


class _NotNested(Exception):
    pass


@dataclass(frozen=True)
class ChiSquaredMixture:
    """A mixture of chi-squared distributions: weights by degrees of freedom, empty if none is known."""

    weights: dict[int, float]
    is_bound: bool = False  # the true weights depend on the data, and none gives a larger p-value than these

    def compute_p_value(self, statistic: float) -> float:
        if not self.weights:
            return math.nan
        if statistic <= 0:
            return 1.0
        return float(sum(weight * special.chdtrc(df, statistic) for df, weight in self.weights.items() if df))

    def __str__(self) -> str:
        if not self.weights:
            return "unknown: pass bootstrap=999"
        terms = [f"{'' if weight == 1 else f'{weight:g} '}chi2({df})" for df, weight in self.weights.items()]
        return ("at most " if self.is_bound else "") + " + ".join(terms)


def find_null_distribution(small: Fitted, large: Fitted) -> ChiSquaredMixture | None:
    """Return the asymptotic null distribution of the likelihood ratio; None unless `small` is nested in `large`.

    The two fits must have the same rows in the same order.
    """
    df = large.estimate.n_params - small.estimate.n_params
    if df <= 0:
        return None
    small_design, large_design = small.require_design("compare"), large.require_design("compare")
    if (restrictions := match_latent_terms(small_design, large_design)) is None:
        return None
    try:
        _match_fixed(small_design, large_design, restrictions)
        _match_random(small, large, restrictions)
    except _NotNested:
        return None
    if restrictions.is_unidentified:
        return ChiSquaredMixture({})
    if not restrictions.boundary_parts:
        return ChiSquaredMixture({df: 1.0})
    if sorted(restrictions.boundary_parts) == ["count", "occurrence"] and _is_separable(large):
        # The sum of two independent one-sided tests.
        return ChiSquaredMixture({df - 2: 0.25, df - 1: 0.5, df: 0.25}, is_bound=restrictions.removes_smooth)
    is_bound = restrictions.removes_smooth or len(restrictions.boundary_parts) > 1
    return ChiSquaredMixture({df - 1: 0.5, df: 0.5}, is_bound)


def _require_nested(condition: object) -> None:
    if not condition:
        raise _NotNested


def _match_fixed(small: Design, large: Design, restrictions: Restrictions) -> None:
    small_model, large_model = small.spec.distribution, large.spec.distribution
    for part in small_model.parts:
        _require_nested(
            part in large_model.parts
            and _spans_columns(large, part, small.rows.fixed[part], small.rows.offset.get(part))
        )
    _require_nested("occurrence" not in small_model.parts or small_model.link.name == large_model.link.name)
    if small.rows.trials is not None and large.rows.trials is not None:
        _require_nested(np.array_equal(small.rows.trials, large.rows.trials))
    if small_model.zeros != large_model.zeros:
        _require_nested((small_model.zeros, large_model.zeros) == ("plain", "inflated"))
        _record_vanishing_part(large, "occurrence", restrictions)
    if (
        is_dependent := _SHAPE_DEPENDS_ON_DISPERSION.get((small_model.family.name, large_model.family.name))
    ) is not None:
        _match_shape(small, large, is_dependent)
    elif small_model.family.name != large_model.family.name:
        is_on_boundary = _IS_ON_BOUNDARY.get((small_model.family.name, large_model.family.name))
        _require_nested(is_on_boundary is not None)
        if is_on_boundary:
            _record_vanishing_part(large, "dispersion", restrictions)
        else:
            _require_nested(_spans_columns(large, "dispersion", np.zeros((large.rows.row_count, 0)), None))


def _match_shape(small: Design, large: Design, depends_on_dispersion: bool) -> None:
    """Require that a constant shape, and a count predictor that is the log mean, reproduce the smaller model."""
    _require_nested(not any(smooth.part == "dispersion" for smooth in small.spec.smooths.values()))
    matrix, distribution = small.rows.fixed["dispersion"], small.spec.distribution
    generic_coefficients = np.random.default_rng(0).normal(size=matrix.shape[1]) / (np.abs(matrix).max(axis=0) + 1e-300)
    d = matrix @ generic_coefficients + small.rows.offset.get("dispersion", 0)
    _require_nested(not (depends_on_dispersion and np.ptp(d) > 1e-10))
    if not distribution.link.scales_positive_mean and (shift := distribution.family.compute_log_mean_shift({"d": d})):
        _require_nested(_spans_columns(large, "count", shift[""][:, np.newaxis], large.rows.offset.get("count")))


def _record_vanishing_part(large: Design, part: str, restrictions: Restrictions) -> None:
    """Record that a part's intercept goes to its boundary, where the part's other parameters are unidentified."""
    _require_nested(_spans_columns(large, part, np.ones((large.rows.row_count, 1)), large.rows.offset.get(part)))
    has_effects = any(effect.part == part for factor in large.spec.factors.values() for effect in factor.effects)
    has_effects |= any(part in term.parts for term in large.spec.structured.values())
    has_effects |= any(smooth.part == part for smooth in large.spec.smooths.values())
    restrictions.boundary_parts.append("count" if part == "dispersion" else part)
    restrictions.is_unidentified |= large.rows.fixed[part].shape[1] > 1 or has_effects


def _spans_columns(large: Design, part: str, columns: Floats, offset: Floats | None) -> bool:
    """Whether a part of `large` can reproduce every predictor made of these columns and this offset."""
    candidate = large.rows.fixed[part]
    shift = np.zeros(large.rows.row_count) + (0 if offset is None else offset) - large.rows.offset.get(part, 0)
    targets = np.column_stack([columns, shift])
    candidate = candidate / np.maximum(np.linalg.norm(candidate, axis=0), 1e-300)
    residuals = targets - candidate @ np.linalg.lstsq(candidate, targets, rcond=1e-12)[0]
    # Relative to the variation, not the norm: a year's square is within 1e-5 of a line through the years.
    allowed = 1e-7 * np.linalg.norm(targets - targets.mean(axis=0), axis=0) + 1e-11 * np.linalg.norm(targets, axis=0)
    return bool((np.linalg.norm(residuals, axis=0) <= allowed).all())


def _match_random(small: Fitted, large: Fitted, restrictions: Restrictions) -> None:
    small_design, large_design = small.require_design("compare"), large.require_design("compare")
    small_classes, large_classes = small.spec.options.classes, large.spec.options.classes
    if small.spec.factors:
        _require_nested(
            small_classes == large_classes or (small_classes and large_classes and small_classes < large_classes)
        )
    unmatched = set(small.spec.factors)
    for name, factor in large.spec.factors.items():
        matches = [
            other
            for other in unmatched
            if _have_same_groups(small_design.rows.codes[other], large_design.rows.codes[name])
        ]
        matching_name = min(matches, default=None)
        common_indices = (
            [] if matching_name is None else _find_effect_indices(small_design, matching_name, large_design, name)
        )
        added = [effect.part for index, effect in enumerate(factor.effects) if index not in common_indices]
        unmatched.discard(matching_name or "")
        if large_classes:
            restrictions.is_unidentified |= matching_name is None or small_classes != large_classes
        else:
            _match_covariance(small, matching_name, large, name, common_indices, added, restrictions)
    _require_nested(not unmatched)


def _match_covariance(
    small: Fitted,
    matching_name: str | None,
    large: Fitted,
    name: str,
    common_indices: list[int],
    added: list[str],
    restrictions: Restrictions,
) -> None:
    large_structure = large.estimate.layout.factors[name]
    small_structure = None if matching_name is None else small.estimate.layout.factors[matching_name]
    was_shared = small_structure is not None and small_structure.is_shared
    if small_structure is not None:
        is_excluded = ~large_structure.correlation_mask[np.ix_(common_indices, common_indices)]
        _require_nested(not np.triu(small_structure.correlation_mask & is_excluded, 1).any())
    if large_structure.is_shared:
        common_parts = {large.spec.factors[name].effects[index].part for index in common_indices}
        _require_nested(was_shared or "occurrence" not in common_parts)
        # A loading is unidentified without its count effect. A loading of 0 is an interior value.
        restrictions.is_unidentified |= "count" in added
    else:
        restrictions.boundary_parts += added + ["both"] * (len(common_indices) // 2 if was_shared else 0)


def _find_effect_indices(small: Design, matching_name: str, large: Design, name: str) -> list[int]:
    """Return the index in the larger model's factor of each effect of the smaller model's."""
    indices = []
    for effect, column in zip(
        small.spec.factors[matching_name].effects, small.rows.random[matching_name].T, strict=True
    ):
        candidates = enumerate(zip(large.spec.factors[name].effects, large.rows.random[name].T, strict=True))
        same = [k for k, (other, values) in candidates if other.part == effect.part and np.array_equal(values, column)]
        _require_nested(same)
        indices.append(same[0])
    return indices


def _have_same_groups(first: Ints, second: Ints) -> bool:
    pairs = np.unique(first.astype(np.int64) * (int(second.max()) + 1) + second)
    return len(pairs) == len(np.unique(first)) == len(np.unique(second))


def _is_separable(fit: Fitted) -> bool:
    """Whether the likelihood is a product of one factor for each part."""
    for name, factor in fit.spec.factors.items():
        in_count: Flags = np.array([effect.part == "count" for effect in factor.effects])
        if fit.estimate.layout.factors[name].correlation_mask[np.ix_(in_count, ~in_count)].any():
            return False
    if any(len(term.parts) == 2 and term.coupling != "independent" for term in fit.spec.structured.values()):
        return False
    return fit.spec.distribution.zeros == "hurdle" and not fit.spec.distribution.link.scales_positive_mean
