"""Interpolation of amounts: a continuous density is unbounded where its mean fits some responses exactly."""

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.estimation.options import UNBOUNDED_SHIFT
from hurdlemix.likelihood.layout import Layout


def select_amount_rows(design: Design) -> Flags:
    """Return the mask of rows whose likelihood is a density."""
    assert design.y is not None
    family = design.spec.distribution.family
    return np.zeros(len(design.y), dtype=bool) if family.discrete else (design.y > 0) & ~family.is_atom(design.y)


def find_interpolated_rows(design: Design, layout: Layout, displacement: Floats) -> Flags:
    """Return the mask of amounts whose dispersion has diverged, given `theta` minus its first start."""
    if (row_mask := select_amount_rows(design)).any():
        part = layout.parts["dispersion"]
        row_mask &= np.abs(design.rows.fixed["dispersion"] @ (part.basis @ displacement[part.slice])) > UNBOUNDED_SHIFT
    return row_mask


def has_interpolated_rows(design: Design, layout: Layout, start: Floats, indices: Ints, theta: Floats) -> bool:
    """The same test for one submodel, whose parameters `theta` are at `indices` of the model's."""
    displacement = np.zeros(layout.size)
    displacement[indices] = theta - start[indices]
    return bool(find_interpolated_rows(design, layout, displacement).any())
