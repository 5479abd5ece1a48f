"""Each kind of prediction as an occurrence factor times a conditional mean."""

from typing import NamedTuple

from hurdlemix.distributions import KINDS, Distribution
from hurdlemix.errors import validate_choice

# Kinds for variance decompositions: E[Y^2], and P(Y > 0) E[Y | Y > 0]^2.
SECOND_MOMENT = "second_moment"
SQUARED_POSITIVE_MEAN = "squared_positive_mean"
QUADRATIC_KINDS = (SECOND_MOMENT, SQUARED_POSITIVE_MEAN)
_KINDS_WITH_OCCURRENCE = ("mean", "occurrence", "at_risk", *QUADRATIC_KINDS)


class FactorPowers(NamedTuple):
    """The occurrence factor is q^probability (n / q)^scale."""

    probability: int
    scale: int


def require_kind(distribution: Distribution, kind: str) -> str:
    """Return `kind` if the model has it."""
    if validate_choice("kind", kind, KINDS) == "at_risk" and distribution.zeros != "inflated":
        raise ValueError("kind='at_risk' needs zeros='inflated': for P(Y > 0) use kind='occurrence'.")
    return kind


def factorize_kind(distribution: Distribution, kind: str) -> tuple[bool, str | None]:
    """Return whether `kind` has the factor q, and the kind of its conditional mean (`None` for 1)."""
    has_occurrence = distribution.has_occurrence and kind in _KINDS_WITH_OCCURRENCE
    if kind == "mean":
        return has_occurrence, "positive_mean" if distribution.is_truncated else "parent_mean"
    if kind == "at_risk" or (kind == "occurrence" and distribution.is_truncated):
        return has_occurrence, None
    return has_occurrence, kind


def get_factor_powers(distribution: Distribution, has_occurrence: bool, mean_kind: str | None) -> FactorPowers:
    """Return the powers in the occurrence factor, given the result of `factorize_kind`."""
    is_scaled = mean_kind is not None and distribution.link.scales_positive_mean
    return FactorPowers(int(has_occurrence), is_scaled * (2 if mean_kind in QUADRATIC_KINDS else 1))
