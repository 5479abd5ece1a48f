"""Contrast codings of factors. formulaic supplies the codings and their names."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from formulaic.transforms import ContrastsRegistry

from hurdlemix.arrays import Floats
from hurdlemix.design.columns import format_level
from hurdlemix.errors import FormulaError, format_names, suggest_name

CONTRASTS: dict[str, Any] = {
    **{
        f"contr.{kind}": getattr(ContrastsRegistry, kind)
        for kind in ("treatment", "SAS", "sum", "helmert", "diff", "poly")
    },
    "Treatment": ContrastsRegistry.treatment,
    "Sum": ContrastsRegistry.sum,
    "Helmert": ContrastsRegistry.helmert,
    "Diff": ContrastsRegistry.diff,
    "Poly": ContrastsRegistry.poly,
}


@dataclass(frozen=True)
class Contrast:
    """A kind of coding, and the reference level if the formula names one."""

    kind: str = "contr.treatment"
    base: Any = None

    def get_reference_level(self, name: str, levels: tuple[Any, ...]) -> Any:
        if self.base is None:
            return levels[-1 if self.kind == "contr.SAS" else 0]
        if self.base not in levels:
            raise FormulaError(
                f"The reference {self.base!r} of {name!r} is not one of its levels, {format_names(levels)}."
                + suggest_name(self.base, levels)
            )
        return self.base

    def build_coding(self, name: str, levels: tuple[Any, ...], reduced: bool) -> tuple[list[str], Floats]:
        """Return the column names and the coding matrix, of shape (column_count, level_count)."""
        if not reduced:
            return [f"{name}[{format_level(level)}]" for level in levels], np.eye(len(levels))
        if len(levels) == 1:
            return [], np.empty((0, 1))
        scheme = CONTRASTS[self.kind](*([] if self.base is None else [self.get_reference_level(name, levels)]))
        values = _build_coding_matrix(self.kind, len(levels), None if self.base is None else levels.index(self.base))
        template = scheme.get_factor_format(levels)
        fields = scheme.get_coding_column_names(levels)
        return [template.format(name=name, field=format_level(field)) for field in fields], values


@lru_cache(maxsize=16)
def _build_coding_matrix(kind: str, level_count: int, base: int | None) -> Floats:
    # Indices replace the levels, so the result is cached by level count.
    scheme = CONTRASTS[kind](*([] if base is None else [base]))
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(scheme.get_coding_matrix(list(range(level_count))).to_numpy(dtype=float).T)
    values.flags.writeable = False
    return values
