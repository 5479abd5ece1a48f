"""Coefficients that diverge or are not estimable."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from hurdlemix.arrays import Flags
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.design.types import Design
from hurdlemix.distributions.families.base import ZERO_VARIANCE_MESSAGE
from hurdlemix.errors import DataError, Problem, format_names
from hurdlemix.estimation.constraints import list_active_messages
from hurdlemix.estimation.estimability import Estimable
from hurdlemix.estimation.interpolation import find_interpolated_rows, select_amount_rows
from hurdlemix.estimation.options import MAX_LISTED_LEVELS, MIN_LIMIT_LOADING, MIN_LIMIT_SHIFT
from hurdlemix.estimation.result import Estimate


def find_separated(design: Design, estimable: Estimable, estimate: Estimate) -> Iterator[Problem]:
    """Yield the separation that was found from the design, before the fit."""
    assert design.y is not None
    for name, row_mask in estimable.separated_masks.items():
        part, y = estimate.layout.parts[name], design.y[row_mask]
        pattern = f"all {y[0]:.0f}" if np.ptp(y) == 0 else "all at the bounds of their range"
        remedy = "Merge that level with another, drop the term from this part, or report the observed outcome."
        if name == "occurrence":
            pattern = "all positive" if y.all() else "split exactly into zeros and positives" if y.any() else "all zero"
        elif name == "shape":
            pattern, remedy = design.spec.distribution.family.describe_shape_separation(y)
        elif not part.basis.size:
            remedy = "The response is effectively binary, so only the occurrence part is informative."
        is_diverging = np.asarray(part.compute_limits_along(np.eye(len(part.basis)), part.basis[:, :0])) != 0
        yield Problem(
            "separation",
            f"Separation: the {'positive ' * (name != 'occurrence' and bool(y.all()))}responses "
            f"{_describe_rows(design, name, row_mask, estimable.informative_masks[name])} are {pattern}, so there is "
            f"no finite estimate of {_describe_columns(design, name, is_diverging)}. Predictions there are the limit, "
            f"and the other coefficients of that part are estimated without those rows. {remedy}",
        )


def find_nonestimable(design: Design, estimate: Estimate) -> Iterator[Problem]:
    for name, part in estimate.layout.parts.items():
        if part.aliased.any():
            yield Problem(
                "not_estimable",
                f"Rank-deficient model matrix: {_describe_columns(design, name, part.aliased)} is empty or collinear "
                "with earlier columns, so it is NaN and the other coefficients take it as zero. Drop the redundant "
                "term, or merge levels to fill the empty cell.",
            )
        if part.nonestimable_directions.size:
            matrices = np.eye(len(part.basis)), design.rows.fixed[name]
            column_mask, row_mask = (
                np.isnan(np.asarray(part.compute_limits_along(each, part.nonestimable_directions))) for each in matrices
            )
            yield Problem(
                "not_estimable",
                f"No response {_describe_rows(design, name, row_mask, None)} informs "
                f"{_describe_columns(design, name, column_mask)} (they are at a bound of their range, or separated), "
                "so it is not estimable and is NaN. Merge that level with another, or drop the term from this part.",
            )


def find_limits(design: Design, estimate: Estimate) -> Iterator[Problem]:
    """Yield the boundaries that the optimiser reached: active constraints, and null directions of the Hessian."""
    family, limits = design.spec.distribution.family, estimate.limit_directions
    if estimate.active_normals.size:
        for message in list_active_messages(design, estimate.layout, estimate.theta):
            yield Problem("boundary", message)
    column_masks, shifts = {}, {}
    for name, part in estimate.layout.parts.items() if limits.size else ():
        if np.abs(limits[part.slice]).max(initial=0) > MIN_LIMIT_LOADING:
            values, _ = estimate.evaluate_contrasts(name, np.eye(len(part.basis)))
            displacement = part.basis @ limits[part.slice] @ (estimate.displacement @ limits)
            column_masks[name] = ~np.isfinite(values) & ~part.aliased
            shifts[name] = design.rows.fixed[name] @ displacement
    row_masks = {name: np.abs(shift) >= min(MIN_LIMIT_SHIFT, np.abs(shift).max()) for name, shift in shifts.items()}
    if "dispersion" in shifts:
        names = [name for name, mask in column_masks.items() if name != "occurrence" and mask.any()]
        signs = [sign for sign in family.dispersion_limits if (sign * shifts["dispersion"] > MIN_LIMIT_SHIFT).any()]
        reason = "; ".join(family.dispersion_limits[sign] for sign in signs)
        if design.spec.structured:
            reason = reason.replace(ZERO_VARIANCE_MESSAGE, "the structured terms leave no residual variance (nugget)")
        yield Problem(
            "boundary",
            "The dispersion diverged, so there is no finite estimate of "
            f"{' and '.join(_describe_columns(design, name, column_masks[name]) for name in names)}, and the other "
            f"estimates are those of the limiting model: {reason or 'simplify dispersion=, or change family='}.",
        )
        assert design.y is not None
        if "count" in shifts and design.y[row_masks["count"]].max() > 1:
            del shifts["count"]  # the mean diverges with the dispersion, and is not separated
    for name in (name for name in ("count", "occurrence") if name in shifts):
        kind, remedy = "separation", "Merge that level with another, or drop the term."
        quantity = "parent's mean" if name == "count" else "probability of a positive"
        if name == "occurrence" and design.spec.distribution.zeros == "inflated":
            kind, quantity = "boundary", "zero-inflation probability"
            remedy = "Simplify the occurrence formula, or use zeros='plain' or zeros='hurdle'."
        yield Problem(
            kind,
            f"The {quantity} reached its limit {_describe_rows(design, name, row_masks[name], None)}, so there is no "
            f"finite estimate of {_describe_columns(design, name, column_masks[name])}. The other estimates and their "
            f"standard errors assume that limit, and may differ greatly without it. {remedy}",
        )


def refuse_unbounded(design: Design, estimate: Estimate) -> None:
    """Raise `DataError` if a continuous density is unbounded, because its mean can interpolate the responses."""
    is_exact = is_positive = select_amount_rows(design)
    if np.count_nonzero(is_positive) > estimate.layout.parts["count"].basis.shape[1]:
        if estimate.converged:
            return
        is_exact = find_interpolated_rows(design, estimate.layout, estimate.displacement)
    if is_exact.any():
        raise DataError(
            "The likelihood has no maximum, since the predictors and random effects can fit the positive amounts "
            f"{_describe_rows(design, 'dispersion', is_exact, is_positive & ~is_exact)} exactly: use fewer terms in "
            "the formula and in dispersion=, or more data."
        )


def _describe_columns(design: Design, part: str, column_mask: Flags) -> str:
    names = format_names(np.array(design.spec.parts[part].columns)[column_mask]) or "the coefficients"
    return f"{names} in the {get_part_label(design.spec, part)} part"


def _describe_rows(design: Design, part: str, row_mask: Flags, other_mask: Flags | None) -> str:
    """Name the levels that occur in `row_mask` but not in `other_mask` (by default the rest), and count other rows."""
    other_mask = ~row_mask if other_mask is None else other_mask
    if not other_mask.any():
        return "throughout the table"
    conditions, remaining = [], row_mask.copy()
    for term in design.spec.parts[part].terms:
        names = sorted(term.variables)
        if names and all(design.spec.predictors[name] or design.frame[name].nunique() <= 2 for name in names):
            codes, levels = pd.MultiIndex.from_frame(design.frame[names]).factorize()
            for code in np.setdiff1d(codes[remaining], codes[other_mask]):
                pairs = zip(names, levels[code], strict=True)
                conditions.append(" and ".join(f"{name} is {str(level)!r}" for name, level in pairs))
                remaining &= codes != code
    if len(conditions) > MAX_LISTED_LEVELS:
        conditions[MAX_LISTED_LEVELS:] = [f"{len(conditions) - MAX_LISTED_LEVELS} more levels"]
    count = int(np.count_nonzero(remaining))
    rows = f"in {count:,} {'more ' * bool(conditions)}row{'s' * (count != 1)}"
    return f"where {', or '.join(conditions)}" + f" (and {rows})" * bool(count) if conditions else rows
