"""Splits the information about the coefficients by row, to measure each cluster's leverage.

Each part is treated as a linear mixed model at the random effects' modes, with response covariance V. Its *working
columns* are X' V^(-1/2), so that their cross-products over one cluster's rows are that cluster's information.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.estimation import Estimate
from hurdlemix.inference.working_rows import index_predictors_by_key
from hurdlemix.likelihood.derivative_keys import list_derivative_keys
from hurdlemix.likelihood.row_loglik import iterate_term_rows
from hurdlemix.posterior.predictors import compute_conditional_predictors

_RIDGE = 1e-12  # relative to the trace of the information


@dataclass(frozen=True)
class WorkingColumns:
    """One part's working columns, as `information_factor @ orthonormal`.

    Attributes:
        orthonormal: (parameter_count, row_count), with orthonormal rows.
        information_factor: (parameter_count, parameter_count), a Cholesky factor of the part's information.
        effect_columns: By factor and effect index, (row_count,) the effect's column given the inner factors.
    """

    orthonormal: Floats
    information_factor: Floats
    effect_columns: Mapping[tuple[str, int], Floats]


def build_working_columns(design: Design, estimate: Estimate, modes: Mapping[str, Floats]) -> dict[str, WorkingColumns]:
    """Return the working columns by part, given each nested factor's modes, shape (level_count, effect_count)."""
    factors = sorted(design.spec.factors.values(), key=lambda factor: -len(factor.levels))
    row_weights, pseudo_weights, result = design.compute_row_weights(), design.pseudo_weights, {}
    for part, information in _compute_row_information(design, estimate, modes).items():
        scale = np.sqrt(information if row_weights is None else information * row_weights)
        columns = estimate.layout.parts[part].basis.T @ design.rows.fixed[part].T * scale
        effect_columns = {
            (factor.name, index): design.rows.random[factor.name][:, index] * scale
            for factor in factors
            for index, effect in enumerate(factor.effects)
            if effect.part == part
        }
        for depth, factor in enumerate(factors):
            if not (indices := [index for name, index in effect_columns if name == factor.name]):
                continue
            codes = design.rows.codes[factor.name]
            if pseudo_weights is not None:  # a level's weight multiplies its prior too
                for index in indices:
                    effect_columns[factor.name, index] /= np.sqrt(pseudo_weights.levels[factor.name])[codes]
            variances, axes = np.linalg.eigh(estimate.values.effects[factor.name].covariance[np.ix_(indices, indices)])
            latent_columns = np.dot(
                (axes * np.sqrt(variances.clip(0))).T, [effect_columns[factor.name, index] for index in indices]
            )
            outer_names = {outer.name for outer in factors[depth + 1 :]}
            outer_columns = [column for (name, _), column in effect_columns.items() if name in outer_names]
            _absorb_latents([*columns, *outer_columns], latent_columns, codes)
        products = columns @ columns.T
        information_factor = np.linalg.cholesky(
            products + (_RIDGE * np.trace(products) + 1e-300) * np.eye(len(products))
        )
        result[part] = WorkingColumns(np.linalg.inv(information_factor) @ columns, information_factor, effect_columns)
    return result


def _compute_row_information(design: Design, estimate: Estimate, modes: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return minus each row's second derivative in each mean predictor; for another part, 1 if the row informs it."""
    assert design.y is not None
    predictors = compute_conditional_predictors(design, estimate, modes)
    eta = index_predictors_by_key(predictors)
    information = {key: np.zeros(len(design.y)) for key in eta}
    for rows in iterate_term_rows(design.spec.distribution, design.y, design.rows.trials):
        mean_keys = "".join(key for key in rows.term.predictor_keys if key not in rows.term.auxiliary_keys)
        jet = rows.compute_jet(eta, list_derivative_keys(2, mean_keys))
        for key in rows.term.predictor_keys:
            information[key][rows.indices] += -jet[2 * key] if key in mean_keys else 1
    return {part: np.fmax(information[PREDICTOR_KEYS[part]], 0) for part in predictors}


def _absorb_latents(columns: list[Floats], latent_columns: Floats, codes: Ints) -> None:
    """Multiply each level's rows of `columns` by (I + Z Z')^(-1/2) in place; Z' is `latent_columns`."""
    products = np.array([[np.bincount(codes, left * right) for right in latent_columns] for left in latent_columns])
    eigenvalues, eigenvectors = np.linalg.eigh(products.T)
    roots = np.sqrt(1 + eigenvalues)
    shrinkage = (eigenvectors / (roots * (1 + roots))[:, np.newaxis]) @ eigenvectors.swapaxes(1, 2)
    for column in columns:
        sums = [np.bincount(codes, column * latent) for latent in latent_columns]
        for latent, coefficients in zip(latent_columns, np.einsum("gab,bg->ag", shrinkage, sums), strict=True):
            column -= latent * coefficients.take(codes)
