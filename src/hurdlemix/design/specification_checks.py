"""Detects misspecified offsets, too few trials, and random effects that are confounded with fixed effects."""

from collections.abc import Iterator

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.evaluation import Evaluator
from hurdlemix.design.expressions import Expression
from hurdlemix.design.types import Design
from hurdlemix.errors import DataError, Problem, format_names

_NATURAL_LOGS = {"log", "log1p"}
_OTHER_LOGS = {"log2", "log10"}
_MAX_LOG_EXPOSURE = 50.0  # exp(50) is 5e21
_MIN_RATE_MISMATCH = 10.0  # under exposure exp(offset), between the rows with small and with large offsets
_MAX_RATE_MISMATCH = 2.0  # the same under exposure `offset`
_SCREENING_ROW_COUNT = 2_000
_SPAN_TOLERANCE = 1e-6


def check_offset_magnitude(design: Design) -> None:
    """Refuse a non-negative offset that is too large to be the logarithm of any exposure."""
    for part, offset, values in _iter_unlogged_offsets(design):
        if values.max() > _MAX_LOG_EXPOSURE:
            raise DataError(
                f"The offset {offset.name!r} of the {part} part reaches {values.max():.4g}, but an offset is added to "
                f"the linear predictor, so an exposure needs its logarithm: write offset(log({offset.text}))."
            )


def check_trial_counts(design: Design) -> None:
    """Refuse a model with more predictors than the distribution of a response has free probabilities.

    A response out of n trials has n free probabilities, or n - 1 given that it is positive.
    """
    trials, distribution = design.rows.trials, design.spec.distribution
    if trials is None or trials.max() > len(distribution.parts):
        return
    parts = [part for part in distribution.parts if part != "occurrence" or distribution.zeros == "inflated"]
    is_truncated = distribution.zeros in ("hurdle", "truncated")
    if (np.unique(trials) - is_truncated).sum() < len(parts):
        raise DataError(
            f"The largest number of trials in column {design.spec.options.trials!r} is {trials.max():.0f}, "
            f"too few to identify the {' and '.join(parts)} part{'s' * (len(parts) > 1)} of "
            f"family={distribution.family.name!r} with zeros={distribution.zeros!r}: use family='binomial' with "
            "zeros='plain', or sum the trials of rows that share their predictors."
        )


def report_offset_scale(design: Design) -> Iterator[Problem]:
    """Report offsets that appear to be an exposure itself, or its logarithm to another base."""
    for part, part_spec in design.spec.parts.items():
        for offset in part_spec.encoder.offsets:
            if offset.function in _OTHER_LOGS:
                yield Problem(
                    "offset_scale",
                    f"The offset {offset.name!r} of the {part} part is not a natural logarithm, so the model is not "
                    f"proportional to that exposure. Write offset(log({offset.operands[0].text})).",
                )
    for part, offset, values in _iter_unlogged_offsets(design):
        if np.ptp(values) == 0:
            continue
        if values.max() > 1 and (values == np.rint(values)).all():
            evidence = "holds only whole numbers"
        elif part == "count" and _is_response_proportional(design, values):
            evidence = "is roughly proportional to the response"
        else:
            continue
        yield Problem(
            "offset_scale",
            f"The offset {offset.name!r} of the {part} part {evidence}, so it looks like an exposure, but the model "
            f"takes it as the logarithm of one. If it is the exposure, every estimate is wrong: write "
            f"offset(log({offset.text})).",
        )


def report_confounded_effects(design: Design) -> Iterator[Problem]:
    """Report random effects whose design columns lie in the column space of their part's fixed effects."""
    rows = design.rows
    for name, factor in design.spec.factors.items():
        labels = [
            effect.label
            for effect, column in zip(factor.effects, rows.random[name].T, strict=True)
            if _is_spanned(rows.fixed[effect.part], column, rows.codes[name], len(factor.levels))
        ]
        if labels:
            yield Problem(
                "not_estimable",
                f"The fixed effects already give each level of {name!r} a separate {format_names(labels)}, so the "
                "variance of that random effect is not estimable, and the tests and intervals of those fixed effects "
                f"are not valid. Make {name!r} either fixed or random.",
            )


def _iter_unlogged_offsets(design: Design) -> Iterator[tuple[str, Expression, Floats]]:
    """Yield the part, expression and values of each non-negative offset that takes no logarithm."""
    encoder_state = design.spec.parts["count"].encoder.encoder_state
    evaluator = Evaluator(design.columns, design.locator, encoder_state)
    for part, part_spec in design.spec.parts.items():
        for offset in part_spec.encoder.offsets:
            if not any(node.function in _NATURAL_LOGS | _OTHER_LOGS for node in offset.iter_nodes()):
                values = evaluator.compute_basis(offset)[0]
                if values.min() >= 0:
                    yield part, offset, values


def _is_response_proportional(design: Design, offset: Floats) -> bool:
    """Whether the response scales with `offset` and clearly not with exp(offset), comparing two halves of the rows."""
    if design.y is None or design.spec.distribution.family.mean_link != "log":
        return False
    weights = np.ones(len(offset)) if design.weights is None else design.weights
    upper_mask = offset > np.average(offset, weights=weights)

    def compute_ratio(values: Floats) -> float:
        return (weights * values)[upper_mask].sum() / (weights * values)[~upper_mask].sum()

    with np.errstate(all="ignore"):
        response_ratio = compute_ratio(design.y)
        return bool(
            compute_ratio(np.exp(offset)) / response_ratio > _MIN_RATE_MISMATCH
            and abs(np.log(compute_ratio(offset) / response_ratio)) < np.log(_MAX_RATE_MISMATCH)
        )


def _is_spanned(fixed: Floats, column: Floats, codes: Ints, level_count: int) -> bool:
    """Whether `column * u[codes]` is in the column space of `fixed` for every u.

    A generic u decides this. A subsample of the rows rules out nearly every model at a fixed cost.

    Args:
        fixed: Shape (row_count, column_count).
        column: The covariate of one random effect, of shape (row_count,).
        codes: Each row's level index, of shape (row_count,).
        level_count: The length of u.
    """
    if level_count > fixed.shape[1] or not column.any():
        return False
    generic_effects = np.random.default_rng(0).normal(size=level_count)
    for stride in dict.fromkeys([len(column) // _SCREENING_ROW_COUNT + 1, 1]):
        matrix, target = fixed[::stride], column[::stride] * generic_effects[codes[::stride]]
        matrix = matrix / np.maximum(np.abs(matrix).max(axis=0), np.finfo(float).tiny)
        target = target / max(np.abs(target).max(), np.finfo(float).tiny)
        residual = target - matrix @ np.linalg.lstsq(matrix, target, rcond=None)[0]
        if np.abs(residual).max() > _SPAN_TOLERANCE:
            return False
    return True
