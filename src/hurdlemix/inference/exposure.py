"""Effects of a predictor that determines the exposure, such as a baseline of 8 weeks and visits of 2.

The occurrence part then cannot separate that predictor from the exposure, and a row with one changed and not the
other is not estimable. The rate is: such a row is predicted at the exposure that the design gives it, and its mean is
rescaled to its own exposure.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import ModelMatrices
from hurdlemix.errors import Problem
from hurdlemix.inference.fitted import Fitted


def match_fixed_exposure(
    fit: Fitted, rows: ModelMatrices, changed: Iterable[str]
) -> tuple[ModelMatrices, Floats | None, list[Problem]]:
    """Move the exposure of `rows` to where the occurrence part is estimable, unless `changed` names it.

    Returns:
        The rows, the factor (row_count,) that rescales their means or `None` if nothing moved, and a problem if so.
    """
    spec, basis = fit.spec, fit.estimate.layout.parts.get("occurrence")
    if basis is None or not basis.collinear_directions.size or spec.distribution.family.mean_link != "log":
        return rows, None, []
    columns, matrix = spec.parts["occurrence"].columns, rows.fixed["occurrence"]
    for offset in spec.parts["count"].encoder.offsets:
        if offset.name not in columns or not set(offset.variables).isdisjoint(changed):
            continue
        index = columns.index(offset.name)
        loadings = basis.collinear_directions[index]
        if (
            np.abs(loadings).max() * basis.scale[index]
            < 1e-7 * np.abs(basis.collinear_directions.T * basis.scale).max()
        ):
            continue
        shift = -(matrix @ basis.collinear_directions) @ loadings / (loadings @ loadings)
        if np.abs(shift).max() < 1e-10:
            continue
        shifted = matrix.copy(order="F")
        shifted[:, index] += shift
        offsets = {**rows.offset, "count": rows.offset["count"] + shift}
        message = (
            f"The predictors determine {offset.name!r}, so means are compared per unit of exposure, and the "
            "occurrence and the positive mean at the exposure that each setting has in the data."
        )
        shifted_rows = replace(rows, fixed={**rows.fixed, "occurrence": shifted}, offset=offsets)
        return shifted_rows, np.exp(-shift), [Problem("fixed_exposure", message)]
    return rows, None, []
