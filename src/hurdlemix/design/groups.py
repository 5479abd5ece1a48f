"""The levels of a grouping factor, which may combine several columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hurdlemix.arrays import Ints
from hurdlemix.design.columns import Labels, format_canonical_label, match_levels, refuse_similar_labels


@dataclass(frozen=True)
class GroupLevels:
    """The levels of each column and, if there are several columns, the observed combinations."""

    by_column: tuple[pd.Index, ...]
    combinations: Ints | None  # (column_count, level_count)

    def format_labels(self) -> pd.Index:
        if self.combinations is None:
            return self.by_column[0]
        level_texts = [
            np.array([_escape_label(level) for level in levels.tolist()], dtype=object) for levels in self.by_column
        ]
        row_texts = (texts[codes] for texts, codes in zip(level_texts, self.combinations, strict=True))
        return pd.Index([":".join(texts) for texts in zip(*row_texts, strict=True)])

    def match_rows(self, columns: Mapping[str, Labels]) -> Ints:
        """Return each row's level index, or -1 where the label is missing or unseen."""
        codes = []
        for (name, labels), fitted_levels in zip(columns.items(), self.by_column, strict=True):
            level_indices = match_levels(labels.categories, fitted_levels)
            refuse_similar_labels(name, labels, fitted_levels, level_indices)
            codes.append(np.append(level_indices, -1)[labels.codes])
        if self.combinations is None:
            return codes[0]
        level_count = self.combinations.shape[1]
        joint = _combine_codes([np.append(old, new) + 1 for old, new in zip(self.combinations, codes, strict=True)])
        level_indices = np.full(joint.max() + 1, -1)
        level_indices[joint[:level_count]] = np.arange(level_count)
        return level_indices[joint[level_count:]]


def find_groups(columns: Sequence[Labels]) -> tuple[GroupLevels, Ints]:
    """Return the levels and each row's code. `columns` must have no missing value and no unused level."""
    by_column = tuple(labels.categories for labels in columns)
    codes = [labels.codes.astype(np.intp) for labels in columns]
    if len(columns) == 1:
        return GroupLevels(by_column, None), codes[0]
    joint = _combine_codes(codes)
    combinations = np.empty((len(columns), joint.max() + 1), dtype=np.intp)
    combinations[:, joint] = codes
    return GroupLevels(by_column, combinations), joint


def _escape_label(level: object) -> str:
    text = format_canonical_label(level)
    return f"({text})" if ":" in text else text


def _combine_codes(codes: Sequence[Ints]) -> Ints:
    """Number the combinations in order. Renumbering after each column keeps the keys from overflowing."""
    joint = codes[0]
    for column in codes[1:]:
        joint = pd.factorize(joint * (column.max() + 1) + column, sort=True)[0]
    return joint


def is_nested_in(inner: Ints, outer: Ints) -> bool:
    """Whether each inner level occurs with only one outer level."""
    parent = np.zeros(inner.max(initial=0) + 1, dtype=outer.dtype)
    parent[inner] = outer
    return bool((parent[inner] == outer).all())
