"""Removes the labels of groups from a report."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from hurdlemix.design import Design, get_source_column
from hurdlemix.design.columns import format_level


@dataclass(frozen=True)
class Redactor:
    """Replaces group labels in text by numbers. The default instance changes nothing.

    Attributes:
        labels: By column, the labels that identify groups.
    """

    labels: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_design(cls, design: Design, clusters: Iterable[str] = ()) -> "Redactor":
        """Redact the grouping columns and `clusters`. In `(1 | arm:id)`, a predictor `arm` identifies no group."""
        spec, columns = design.spec, list(clusters)
        if spec.options.cluster is not None and spec.options.cluster not in spec.predictors:
            columns.append(spec.options.cluster)
        for factor in spec.factors.values():
            columns += [name for name in factor.variables if name not in spec.predictors] or factor.variables
        for term in spec.structured.values():
            columns += [name for name in term.encoder.term.group if name not in spec.predictors]
        return cls(
            {name: list(map(format_level, pd.unique(get_source_column(design, name).dropna()))) for name in columns}
        )

    def redact_text(self, text: str) -> str:
        """Replace the labels in a text that names their column: quoted, or in brackets as in `site[T.north]`."""
        for column, replacements in self._replacements.items():
            name = rf"(?<!\w){re.escape(column)}(?!\w)"
            # Labels are matched in context, because one such as "1" or "a" also occurs in numbers and in words.
            if column in text and any(delimiter in text for delimiter in "['\"") and re.search(name, text):
                text = _replace_labels(text, name, replacements)
        return text

    @cached_property
    def _replacements(self) -> dict[str, dict[str, str]]:
        return {
            column: {key: f"#{index + 1}" for index, label in enumerate(labels) for key in (label, repr(label)[1:-1])}
            for column, labels in self.labels.items()
        }


def _replace_labels(text: str, name_pattern: str, replacements: dict[str, str]) -> str:
    present = sorted((label for label in replacements if label in text), key=len, reverse=True)
    if not present:
        return text
    label = "|".join(map(re.escape, present))
    patterns = (
        rf"(?P<prefix>{name_pattern}[^\[\]:]*\[(?:[A-Z]\.)?)(?P<label>{label})(?=\])",
        rf"(?P<prefix>['\"])(?P<label>{label})(?=\\?(?P=prefix))",
    )
    for pattern in patterns:
        text = re.sub(pattern, lambda match: match["prefix"] + replacements[match["label"]], text)
    return text
