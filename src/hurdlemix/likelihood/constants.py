"""The parts of the log-likelihood that do not depend on the random effects, such as log factorials.

They are evaluated once outside the integral, and depend only on the auxiliary predictors (dispersion, shape).
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.distributions import Jet
from hurdlemix.likelihood.blocks import Block, TermData
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.workspace import EvaluationPoint
from hurdlemix.optimize import Evaluation


def evaluate_constants(block: Block, point: EvaluationPoint, derivative_order: int) -> Evaluation:
    """Return their sum over the block, with derivatives in the linear parameters up to `derivative_order`."""
    evaluation = Evaluation.allocate_zeros(point.parameter_count)
    for data in block.terms:
        if not data.has_constant:
            continue
        predictors = {key: point.predictors[key] for key in data.term.auxiliary_keys}
        is_uniform = all(predictor.constant_column for predictor in predictors.values())
        y, trials, weights = data.distinct_responses if is_uniform else (data.y, data.trials, data.total_weights)
        jet = _compute_weighted_jet(data, point, y, trials, weights, derivative_order)
        evaluation.value += jet[""].sum()
        columns = {
            key: np.full((1, len(y)), predictor.constant_column) if predictor.constant_column else data.columns[key]
            for key, predictor in predictors.items()
        }
        for key in predictors if derivative_order > 0 else ():
            evaluation.gradient[predictors[key].parameter_slice] += columns[key] @ jet[key]
        for key, other_key in product(predictors, repeat=2) if derivative_order > 1 else ():
            products = (columns[key] * jet[make_derivative_key(key, other_key)]) @ columns[other_key].T
            evaluation.hessian[predictors[key].parameter_slice, predictors[other_key].parameter_slice] += products
    return evaluation


def add_row_constants(block: Block, point: EvaluationPoint, row_logliks: Floats) -> None:
    """Add each row's value to `row_logliks` (row_count,)."""
    for _, row_indices, jet in _iterate_row_jets(block, point, 0):
        row_logliks[row_indices] += jet[""]


def add_row_constant_scores(block: Block, point: EvaluationPoint, row_scores: Floats) -> None:
    """Add each row's gradient in the linear parameters to `row_scores` (parameter_count, row_count)."""
    for data, row_indices, jet in _iterate_row_jets(block, point, 1):
        for key in jet.keys() - {""}:
            row_scores[point.predictors[key].parameter_slice, row_indices] += data.columns[key] * jet[key]


def _iterate_row_jets(block: Block, point: EvaluationPoint, order: int) -> Iterator[tuple[TermData, Ints, Jet]]:
    for data, row_indices in zip(block.terms, block.row_indices, strict=True):
        if data.has_constant:
            yield data, row_indices, _compute_weighted_jet(data, point, data.y, data.trials, data.total_weights, order)


def _compute_weighted_jet(
    data: TermData,
    point: EvaluationPoint,
    y: Floats,
    trials: Floats | None,
    weights: Floats | None,
    derivative_order: int,
) -> Jet:
    eta = {}
    for key in data.term.auxiliary_keys:
        predictor = point.predictors[key]
        columns = np.array([predictor.constant_column]) if predictor.constant_column else data.columns[key]
        eta[key] = point.linear_parameters[predictor.parameter_slice] @ columns + data.offsets.get(key, 0.0)
    jet = data.term.compute_constant(y, eta, list_derivative_keys(derivative_order, data.term.auxiliary_keys), trials)
    assert jet is not None
    return jet if weights is None else {key: values * weights for key, values in jet.items()}
