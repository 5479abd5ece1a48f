"""Samples that are too small for the model's asymptotic theory."""

from collections.abc import Iterator
from itertools import combinations

from hurdlemix.design.groups import is_nested_in
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.design.types import Design
from hurdlemix.errors import Problem
from hurdlemix.estimation.options import MIN_LEVEL_COUNT, MIN_POSITIVES_PER_PARAMETER, MIN_ROWS_PER_LEVEL
from hurdlemix.estimation.result import Estimate


def find_small_samples(design: Design, estimate: Estimate) -> Iterator[Problem]:
    factors, codes = design.spec.factors, design.rows.codes
    for name, factor in factors.items():
        if len(factor.levels) < MIN_LEVEL_COUNT:
            yield Problem(
                "few_groups",
                f"The grouping factor {name!r} has only {len(factor.levels)} levels, too few to estimate a variance "
                "well: make it a fixed effect, or treat its SD and comparisons between its levels with caution.",
            )
        if design.nobs < MIN_ROWS_PER_LEVEL * len(factor.levels):
            yield Problem(
                "weak_identification",
                f"{name!r} has about one row per level, so this observation-level random effect is identified only by "
                "distributional assumptions: drop it, especially from the occurrence part.",
            )
    for first, second in combinations(factors.values(), 2):
        overlap = {effect.label for effect in first.effects} & {effect.label for effect in second.effects}
        if overlap and len(first.levels) == len(second.levels) and is_nested_in(codes[first.name], codes[second.name]):
            yield Problem(
                "weak_identification",
                f"{first.name!r} and {second.name!r} define the same groups, so only the sum of their variances is "
                "identified: drop one.",
            )
    size, label = estimate.layout.parts["count"].basis.shape[1], get_part_label(design.spec, "count")
    if design.positive_count < MIN_POSITIVES_PER_PARAMETER * size:
        yield Problem(
            "sparse_positives",
            f"Only {design.positive_count} positive responses inform {size} {label} coefficient{'s' * (size != 1)}, "
            f"under {MIN_POSITIVES_PER_PARAMETER} each, so their estimates and Wald intervals are unreliable: "
            f"use fewer predictors in the {label} part.",
        )
