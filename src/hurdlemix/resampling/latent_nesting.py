"""Whether one model's structured terms and smooths are a special case of another's."""

from dataclasses import dataclass, field

import numpy as np

from hurdlemix.design.types import Design, StructuredSpec


@dataclass
class Restrictions:
    """The restrictions that reduce the larger model to the smaller, and that make its likelihood ratio non-regular."""

    boundary_parts: list[str] = field(default_factory=list)  # the part of each parameter that goes to its boundary
    is_unidentified: bool = False  # some parameter, such as a range, has no effect under the restrictions
    removes_smooth: bool = False  # the statistic is then 0 more often than in a chi-squared mixture


def match_latent_terms(small: Design, large: Design) -> Restrictions | None:
    """Return the restrictions, or None unless `large` contains each structured term and smooth of `small`."""
    restrictions = Restrictions()
    unmatched = dict(large.spec.structured)
    for term in small.spec.structured.values():
        matches = [other for other in unmatched.values() if _is_same_process(small, term, large, other)]
        match = next((other for other in matches if _contains_loadings(other, term)), None)
        if match is None:
            return None
        _restrict_loadings(unmatched.pop(match.name), term, restrictions)
    for term in unmatched.values():
        restrictions.boundary_parts += term.parts
        restrictions.is_unidentified |= bool(term.parameter_names) or term.coupling == "shared"

    unmatched_smooths = dict(large.spec.smooths)
    for name, smooth in small.spec.smooths.items():
        candidates = (key for key, other in unmatched_smooths.items() if other.part == smooth.part)
        key = next(
            (key for key in candidates if _is_same_prior(small.rows.smooths[name], large.rows.smooths[key])), None
        )
        if key is None:
            return None
        del unmatched_smooths[key]
    restrictions.boundary_parts += [
        "occurrence" if smooth.part == "occurrence" else "count" for smooth in unmatched_smooths.values()
    ]
    restrictions.removes_smooth = bool(unmatched_smooths)
    return restrictions


def _is_same_process(small: Design, term: StructuredSpec, large: Design, other: StructuredSpec) -> bool:
    if (term.kind, term.nu, term.resolution) != (other.kind, other.nu, other.resolution):
        return False
    first, second = small.rows.structured[term.name], large.rows.structured[other.name]
    arrays = [(first.codes, second.codes), (first.coordinates, second.coordinates), (first.by, second.by)]
    if not all(np.array_equal(np.asarray(a), np.asarray(b)) for a, b in arrays):
        return False
    return term.matrix is None or (term.matrix.shape == other.matrix.shape and not (term.matrix != other.matrix).sum())


def _contains_loadings(large: StructuredSpec, small: StructuredSpec) -> bool:
    if len(small.parts) == 1:
        return small.parts[0] in large.parts
    return large.parts == small.parts and large.coupling in ("correlated", small.coupling)


def _restrict_loadings(large: StructuredSpec, small: StructuredSpec, restrictions: Restrictions) -> None:
    """Record the removal of one of two unit processes. Setting a loading to 0 otherwise is a regular restriction."""
    small_count, large_count = (1 if term.coupling == "shared" else len(term.parts) for term in (small, large))
    if small_count < large_count:
        restrictions.boundary_parts += [part for part in large.parts if part not in small.parts] or ["both"]
        restrictions.is_unidentified |= bool(large.parameter_names)


def _is_same_prior(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two smooths' penalised columns, each (row_count, penalized_count), are equal up to their signs."""
    return first.shape == second.shape and np.allclose(first * np.sign(np.sum(first * second, axis=0)), second)
