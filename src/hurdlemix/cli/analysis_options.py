"""The flags of the commands that write one table from a fit, and the parsers of their values."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from hurdlemix.cli.options import ModelFlags

if TYPE_CHECKING:
    from hurdlemix.design import Spec

Names = Annotated[list[str] | None, Parameter(consume_multiple=True)]
_WEIGHTED_NAME = r"\s*(.+?)\s*=\s*([-+]?\.?\d[\d.]*(?:[eE][-+]?\d+)?)\s*(?:,|$)"


@dataclass(frozen=True, kw_only=True)
class AveragedModelFlags(ModelFlags):
    """The options of `hurdlemix.fit`, in the commands whose --weights is that of the average or the total."""

    weights: Annotated[str | None, Parameter(name="--frequency-weights")] = None


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    """Where and how to write the table.

    Attributes:
        out: Write the CSV to this file in place of printing it.
        json: Print a JSON list in place of the CSV.
    """

    out: Path | None = None
    json: bool = False


@dataclass(frozen=True, kw_only=True)
class SumFlags:
    """The arguments that `total` shares with `marginal_effects` and `marginal_means`.

    Attributes:
        data: A file of the rows to use, such as a prediction grid. Default: the fitted table.
        by: Columns whose subsets of the rows each get a result.
        weights: A column of weights for the rows, such as each cell's area.
        scope: population, group, mode or typical. Default: group for a total, otherwise population.
        level: Of the confidence intervals.
        uncorrected: Omit the small-sample correction.
    """

    data: Path | None = None
    by: Names = None
    weights: str | None = None
    scope: str | None = None
    level: float = 0.95
    uncorrected: bool = False

    def get_options(self, spec: "Spec") -> dict[str, Any]:
        """Return the method's keyword arguments other than `data`."""
        options = {"by": self.by, "weights": self.weights, "level": self.level, "corrected": not self.uncorrected}
        return options | ({"scope": self.scope} if self.scope else {})


@dataclass(frozen=True, kw_only=True)
class AverageFlags(SumFlags):
    """The other arguments of `marginal_effects` and `marginal_means`.

    Attributes:
        kind: One or several of mean, occurrence, positive_mean, and so on.
        at: Values to set in every row, as time=12,24. Give one for each column.
        average_over: A column whose levels count equally, however many rows each has.
        scale: Of the contrasts.
        pairwise: Contrast each pair.
        hypothesis: A named combination of the table's rows, as late=0,-1,1. Give as many as needed.
        joint: Test all the hypotheses at once.
        adjust: For multiple comparisons. Default: tukey with --pairwise, otherwise none.
    """

    kind: Names = None
    at: Names = None
    average_over: str | None = None
    scale: Literal["difference", "ratio"] = "difference"
    pairwise: bool = False
    hypothesis: Names = None
    joint: bool = False
    adjust: Literal["tukey", "holm", "bonferroni", "none"] | None = None

    def get_options(self, spec: "Spec") -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("average_over", "scale", "pairwise", "joint", "adjust")}
        options |= {"at": parse_settings(spec, self.at), "hypothesis": _parse_lists("hypothesis", self.hypothesis)}
        return super().get_options(spec) | options | ({"kind": self.kind} if self.kind else {})


def parse_settings(spec: "Spec", items: list[str] | None) -> dict[str, list[Any]]:
    """Parse the values of `--at`."""
    return {name: match_levels(spec, name, texts) for name, texts in (_parse_lists("at", items) or {}).items()}


def match_levels(spec: "Spec", name: str, texts: list[str]) -> list[Any]:
    """Replace each text that spells a level of the predictor `name` by that level. The library checks the rest."""
    from hurdlemix.design.columns import format_canonical_label

    levels = spec.predictors.get(name) or ()
    level_by_text = {spell(level): level for spell in (format_canonical_label, str) for level in levels}
    return [level_by_text.get(text, text) for text in texts]


def split_values(text: str) -> list[str]:
    """Split at commas, except within double quotes."""
    return [item.strip() for item in next(csv.reader([text], skipinitialspace=True), [])]


def parse_combination(text: str) -> dict[str, float]:
    """Parse `count:a=1,count:b=-1`, or one coefficient's name. A name may contain commas and equals signs."""
    if not re.fullmatch(f"(?>{_WEIGHTED_NAME})+", text):
        return {text: 1.0}
    weights: dict[str, float] = {}
    for name, weight in re.findall(_WEIGHTED_NAME, text):
        weights[name] = weights.get(name, 0) + float(weight)
    return weights


def _parse_lists(flag: str, items: list[str] | None) -> dict[str, list[str]] | None:
    """Parse items of the form `name=a,b,c`."""
    lists: dict[str, list[str]] = {}
    for item in items or ():
        name, _, text = (part.strip() for part in item.partition("="))
        if not (name and text) or name in lists:
            raise ValueError(f"Invalid --{flag}: expected name=value,value with each name once, not {item!r}.")
        lists[name] = split_values(text)
    return lists or None


AveragedModelArguments = Annotated[AveragedModelFlags, Parameter(name="*", group="Model")]
OutputArguments = Annotated[OutputFlags, Parameter(name="*", group="Output")]
SumArguments = Annotated[SumFlags, Parameter(name="*")]
AverageArguments = Annotated[AverageFlags, Parameter(name="*")]

DEFAULT_AVERAGED_MODEL_FLAGS = AveragedModelFlags()
DEFAULT_OUTPUT_FLAGS = OutputFlags()
DEFAULT_SUM_FLAGS = SumFlags()
DEFAULT_AVERAGE_FLAGS = AverageFlags()
