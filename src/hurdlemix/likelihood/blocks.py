"""Rows sorted by group, in blocks that are one thread's unit of work. Nothing here depends on the parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.distributions import LoglikTerm
from hurdlemix.linalg.segments import SegmentIndex
from hurdlemix.runtime.caching import cached_property


class CostLimitError(Exception):
    """An evaluation passed its `CostCounter.max_cost`."""


@dataclass
class CostCounter:
    """A deterministic count of derivative evaluations, shared by one `TermData` and its copies. Not thread-safe."""

    evaluation_cost: int = 0
    max_cost: float = np.inf

    def add_cost(self, cost: int) -> None:
        self.evaluation_cost += cost
        if self.evaluation_cost > self.max_cost:
            raise CostLimitError


@dataclass(frozen=True)
class TermData:
    """The rows of one block that one additive term of the log-likelihood applies to."""

    term: LoglikTerm
    groups: SegmentIndex
    y: Floats  # (row_count,), as are `trials`, `weights` and each offset
    trials: Floats | None
    weights: Floats | None
    columns: Mapping[str, Floats]  # by predictor key: (parameter_count, row_count)
    offsets: Mapping[str, Floats]  # by predictor key
    outer_indices: Ints  # (outer_count, row_count) indices into the vector of outer effects
    active_dimensions: tuple[bool, ...]  # the dimensions of the inner grid on which the predictors depend
    total_weights: (
        Floats | None
    )  # `weights` times the sampling weight of the row's group, for terms outside the integral
    cost_counter: CostCounter = field(default_factory=CostCounter)

    @cached_property
    def has_constant(self) -> bool:
        """Whether the term has a part that is evaluated outside the integral."""
        eta, trials = dict.fromkeys(self.term.auxiliary_keys, 0.0), None if self.trials is None else self.trials[:1]
        return self.term.compute_constant(self.y[:1], eta, ("",), trials) is not None

    @cached_property
    def distinct_responses(self) -> tuple[Floats, Floats | None, Floats]:
        return count_distinct_responses(self.y, self.trials, self.total_weights)


def count_distinct_responses(
    y: Floats, trials: Floats | None, weights: Floats | None
) -> tuple[Floats, Floats | None, Floats]:
    """Return the distinct (response, trials) pairs as two arrays, and the total weight of each pair."""
    pairs = y if trials is None else y + 1j * trials
    if weights is None:
        distinct_pairs, total_weights = np.unique(pairs, return_counts=True)
    else:
        distinct_pairs, inverse_indices = np.unique(pairs, return_inverse=True)
        total_weights = np.bincount(inverse_indices, weights)
    return distinct_pairs.real, None if trials is None else distinct_pairs.imag, total_weights.astype(float)


@dataclass(frozen=True, eq=False)
class Block:
    """Whole groups of the inner factor, or consecutive rows if there is no factor."""

    level_indices: Ints  # (group_count,) levels of the inner factor
    terms: tuple[TermData, ...]
    row_indices: tuple[Ints, ...]  # for each term, its rows in the design
    is_sampled: bool = False  # whether it belongs to the subsample

    def tile_rows(self, copy_count: int, level_count: int, outer_effect_count: int) -> "Block":
        """Return `copy_count` concatenated copies, each with its own range of levels and of outer effects."""
        if copy_count == 1:
            return self

        def tile_array(array: Any, increment: int = 0) -> Any:
            if array is None:
                return None
            return np.concatenate([array + index * increment for index in range(copy_count)], axis=-1)

        terms = tuple(
            replace(
                data,
                groups=SegmentIndex(
                    np.append(tile_array(data.groups.bounds[:-1], len(data.y)), copy_count * len(data.y))
                ),
                y=tile_array(data.y),
                trials=tile_array(data.trials),
                weights=tile_array(data.weights),
                columns={key: tile_array(columns) for key, columns in data.columns.items()},
                offsets={key: tile_array(offset) for key, offset in data.offsets.items()},
                outer_indices=tile_array(data.outer_indices, outer_effect_count),
            )
            for data in self.terms
        )
        return Block(tile_array(self.level_indices, level_count), terms, ())
