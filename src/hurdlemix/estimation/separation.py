"""Complete and quasi-complete separation: directions of recession of the likelihood (Geyer 2009).

Each row has a sign: +1 or -1 if its likelihood rises to 1 as its predictor diverges that way, and 0 if its maximum is
finite. A direction of recession is the same for every link, family and random-effects structure, so it is found once
from the design, and the separated rows leave the fit.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from hurdlemix.arrays import Flags, Floats, Ints, compute_max, get_identity
from hurdlemix.errors import DataError
from hurdlemix.estimation import options as tolerances
from hurdlemix.estimation.options import SEPARATION_ROUNDING, SEPARATION_SAMPLE_ROWS, SEPARATION_TOLERANCE

_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Separation:
    """The mask of separated rows, and directions of recession (p, k).

    The first direction moves every separated row by at least 1. The others lie on the boundary of the recession cone.
    """

    row_mask: Flags
    directions: Floats


def find_separation(matrix: Floats, basis: Floats, signs: Ints, row_mask: Flags | None) -> Separation | None:
    """Find any separation in `matrix[row_mask] @ basis`, which must be well scaled and of full column rank."""
    if not basis.size or not np.count_nonzero(signs):
        return None
    row_count = len(matrix) if row_mask is None else np.count_nonzero(row_mask)
    if (
        row_count > 2 * SEPARATION_SAMPLE_ROWS
    ):  # rows only add constraints, so a full-rank sample can exclude separation
        sample = np.arange(0, len(matrix), row_count // SEPARATION_SAMPLE_ROWS)
        sample = sample if row_mask is None else sample[row_mask[sample]]
        columns = matrix[sample] @ basis
        if not _compute_null_space(columns).size and _find_recession_cone(columns, signs[sample]) is None:
            return None
    indices = np.arange(len(matrix)) if row_mask is None else row_mask.nonzero()[0]
    if (separation := _find_recession_cone(matrix[indices] @ basis, signs[indices])) is None:
        return None
    separated_mask = np.zeros(len(matrix), dtype=bool)
    separated_mask[indices[separation.row_mask]] = True
    return Separation(separated_mask, basis @ separation.directions)


def _find_recession_cone(columns: Floats, signs: Ints) -> Separation | None:
    subspace = get_identity(columns.shape[1]) if signs.all() else _compute_null_space(columns[signs == 0])
    if not subspace.size:
        return None
    signed = (columns @ subspace) * signs[:, np.newaxis]
    signed[np.abs(signed) < SEPARATION_ROUNDING] = 0
    direction = find_direction_by_newton(signed)
    direction = find_direction_by_linprog(signed) if direction is None else direction
    if not (row_mask := signed @ direction > 0.5).any():
        return None
    cone = _compute_null_space(signed[~row_mask])
    return Separation(row_mask, subspace @ cone @ _sample_cone_boundary(signed[row_mask] @ cone, direction @ cone))


def find_direction_by_newton(signed: Floats) -> Floats | None:
    """Return d with each element of `signed @ d` either 0 or at least 1, and fewest zeros; `None` if inconclusive.

    Logistic regression on the rows of `signed` (n, p) diverges along such a direction.
    """
    coefficients = np.zeros(signed.shape[1])
    for _ in range(tolerances.MAX_SEPARATION_ITERATIONS):
        margins = signed @ coefficients
        residuals = expit(-margins)
        information = (signed.T * (residuals * (1 - residuals))) @ signed
        ridge = tolerances.SEPARATION_RIDGE * (tolerances.MIN_SEPARATION_INFORMATION + information.trace())
        step = np.linalg.solve(information + ridge * get_identity(len(coefficients)), residuals @ signed)
        change, is_diverging = signed @ step, margins > tolerances.SEPARATED_MARGIN
        # Positive weights that balance the other rows prove that those are not separated (Stiemke's lemma).
        if (((1 - residuals) * change < 0.5) | is_diverging).all():
            if not is_diverging.any():
                return 0 * coefficients
            cone = _compute_null_space(signed[~is_diverging])
            direction, is_moved = cone @ (coefficients @ cone), (np.abs(signed @ cone) > SEPARATION_TOLERANCE).any(1)
            if (min_margin := (signed[is_moved] @ direction).min(initial=np.inf)) > tolerances.MIN_SEPARATING_MARGIN:
                return direction / min_margin
        coefficients += step / max(1, compute_max(-change / np.maximum(margins, tolerances.MAX_MARGIN_DECREASE)))
    return None


def find_direction_by_linprog(signed: Floats) -> Floats:
    """As `find_direction_by_newton`, by maximising sum(t) subject to `signed @ d >= t` and 0 <= t <= 1."""
    from scipy import optimize, sparse

    rows = np.unique(signed, axis=0)
    row_count, size = rows.shape
    cost, bounds = np.repeat([0, -1], [size, row_count]), [(None, None)] * size + [(0, 1)] * row_count
    result = optimize.linprog(cost, sparse.hstack([-rows, sparse.eye(row_count)]), np.zeros(row_count), bounds=bounds)
    if not result.success:
        raise DataError(f"The test for separation failed ({result.message}): remove nearly collinear predictors.")
    return result.x[:size]


def _compute_null_space(rows: Floats) -> Floats:
    """Return an orthonormal basis of the null space of well-scaled rows (n, p)."""
    eigenvalues, eigenvectors = np.linalg.eigh(rows.T @ rows)
    if eigenvalues[0] > SEPARATION_TOLERANCE * (1 + eigenvalues[-1]) or not len(rows):
        return eigenvectors[:, :0] if len(rows) else eigenvectors
    _, singular_values, vectors = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    return vectors[np.count_nonzero(singular_values > SEPARATION_ROUNDING * (1 + singular_values[0])) :].T


def _sample_cone_boundary(normals: Floats, centre: Floats) -> Floats:
    """Return `centre`, and points where random rays from it leave the cone. A limit is known only if all agree."""
    if len(centre) == 1:
        return centre[:, np.newaxis]
    ray_count = min(tolerances.RAYS_PER_DIMENSION * len(centre), tolerances.MAX_RAY_COUNT)
    rays = np.random.default_rng(0).standard_normal((len(centre), ray_count))
    chunks = np.split(normals / (normals @ centre)[:, np.newaxis], range(_CHUNK_ROWS, len(normals), _CHUNK_ROWS))
    slopes = np.max([(-chunk @ rays).max(axis=0, initial=0) for chunk in chunks], axis=0)
    return np.column_stack([centre, centre[:, np.newaxis] * slopes + rays])
