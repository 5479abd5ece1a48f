"""The constraints on the parameter space."""

from dataclasses import dataclass, replace

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.distributions import PREDICTOR_KEYS, AuxiliaryConstraint
from hurdlemix.distributions.families.base import ZERO_VARIANCE_MESSAGE
from hurdlemix.estimation.options import ACTIVE_MARGIN, MAX_SD, MIN_LOG_VARIANCE_RATIO
from hurdlemix.likelihood.layout import Layout
from hurdlemix.optimize import LinearConstraints

_NO_NUGGET_MESSAGE = (
    "The structured terms leave no residual variance (nugget), so the dispersion is at its bound and has no standard "
    "error. The other estimates are those of the limiting model."
)


@dataclass(frozen=True)
class _RowConstraints:
    """One of the family's constraints, on each distinct row of the auxiliary predictors that it involves.

    By key, a predictor is `matrices[key] @ theta` plus any `offsets[key]`, of shape (row_count,).
    """

    constraint: AuxiliaryConstraint
    matrices: dict[str, Floats]
    offsets: dict[str, Floats]

    def linearize_at(self, theta: Floats) -> LinearConstraints:
        predictors = {key: each @ theta + self.offsets.get(key, 0.0) for key, each in self.matrices.items()}
        jet = self.constraint.compute_jet(predictors)
        matrix = np.sum([np.reshape(jet[key], (-1, 1)) * each for key, each in self.matrices.items()], axis=0)
        return LinearConstraints(matrix, matrix @ theta - jet[""])


@dataclass(frozen=True)
class _ModelConstraints(LinearConstraints):
    """Linear bounds and the family's constraints. `matrix` holds their linearisation at `theta` = 0."""

    bounds: LinearConstraints
    row_constraints: tuple[_RowConstraints, ...]

    def linearize_at(self, theta: Floats) -> LinearConstraints:
        return _stack_constraints([*(each.linearize_at(theta) for each in self.row_constraints), self.bounds])

    def is_feasible(self, theta: Floats) -> bool:
        return self.linearize_at(theta).is_feasible(theta)

    def project_to_feasible_set(self, theta: Floats) -> Floats:
        return self.linearize_at(theta).project_to_feasible_set(theta)

    def select_parameters(self, parameter_indices: Ints) -> LinearConstraints:
        selected = [
            replace(each, matrices={key: matrix[:, parameter_indices] for key, matrix in each.matrices.items()})
            for each in self.row_constraints
        ]
        return _combine_constraints(self.bounds.select_parameters(parameter_indices), selected)


def build_constraints(design: Design, layout: Layout) -> LinearConstraints:
    """Keep each row's auxiliary predictors within the family's constraints, and SDs where quadrature is reliable."""
    bounds = _stack_constraints([_bound_loadings(design, layout), _bound_residual_variance(design, layout)])
    return _combine_constraints(bounds, _build_row_constraints(design, layout))


def append_bounds(constraints: LinearConstraints, bounds: LinearConstraints) -> LinearConstraints:
    """Return `constraints` with further linear `bounds`."""
    if isinstance(constraints, _ModelConstraints):
        return _combine_constraints(append_bounds(constraints.bounds, bounds), list(constraints.row_constraints))
    return _stack_constraints([constraints, bounds])


def list_active_messages(design: Design, layout: Layout, theta: Floats) -> list[str]:
    """Return the messages of the family's constraints that are active at `theta`."""
    has_no_nugget = _bound_residual_variance(design, layout).compute_violations(theta).max(initial=-1) > -ACTIVE_MARGIN
    return [_NO_NUGGET_MESSAGE] * int(has_no_nugget) + [
        each.constraint.message
        for each in _build_row_constraints(design, layout)
        if each.linearize_at(theta).compute_violations(theta).max(initial=-np.inf) > -ACTIVE_MARGIN
    ]


def _combine_constraints(bounds: LinearConstraints, row_constraints: list[_RowConstraints]) -> LinearConstraints:
    involved = tuple(each for each in row_constraints if any(matrix.any() for matrix in each.matrices.values()))
    if not involved:
        return bounds
    stacked = _stack_constraints([*(each.linearize_at(np.zeros(bounds.matrix.shape[1])) for each in involved), bounds])
    return _ModelConstraints(stacked.matrix, stacked.lower_bounds, bounds, involved)


def _stack_constraints(items: list[LinearConstraints]) -> LinearConstraints:
    return LinearConstraints(
        np.vstack([each.matrix for each in items]), np.hstack([each.lower_bounds for each in items])
    )


def _bound_loadings(design: Design, layout: Layout) -> LinearConstraints:
    """A smooth's SD has no bound: it is large whenever the function is much rougher than a quadratic."""
    indices = list(range(layout.fixed_size, layout.structured_start))
    indices += [index for name in design.spec.structured for index in layout.structured[name].loading_indices]
    options, loadings = design.spec.options, np.eye(layout.size)[indices]
    if options.classes:  # bounds on the differences between classes do not depend on their order
        points = np.pad(loadings.reshape(-1, options.classes - 1, layout.size), ((0, 0), (1, 0), (0, 0)))
        differences = (points[:, :, np.newaxis] - points[:, np.newaxis]).reshape(-1, layout.size)
        differences = differences[differences.any(axis=1)]
        return LinearConstraints(differences, np.full(len(differences), -2 * MAX_SD))
    if options.integration in ("laplace", 1):
        return LinearConstraints.make_empty(layout.size)
    return LinearConstraints(np.vstack([loadings, -loadings]), np.full(2 * len(loadings), -MAX_SD))


def _bound_residual_variance(design: Design, layout: Layout) -> LinearConstraints:
    """A process can interpolate amounts at a finite likelihood, so the maximum may be where the residuals vanish."""
    distribution, family = design.spec.distribution, design.spec.distribution.family
    if family.discrete or not design.spec.structured or not layout.parts["dispersion"].basis.size:
        return LinearConstraints.make_empty(layout.size)
    assert design.y is not None
    sign = 1 if family.dispersion_limits.get(-1) == ZERO_VARIANCE_MESSAGE else -1  # of the variance's slope in d
    is_log_sd = sign > 0 and not family.has_zero_mass
    rows, offsets = design.rows.fixed["dispersion"], design.rows.offset.get("dispersion")
    extremes = np.unique([rows.argmin(axis=0), rows.argmax(axis=0)])
    bound = sign * distribution.estimate_start(design.y)["d"] + MIN_LOG_VARIANCE_RATIO / (1 + is_log_sd)
    lower_bounds = bound - sign * (np.zeros(len(extremes)) if offsets is None else offsets[extremes])
    return LinearConstraints(sign * _build_predictor_matrix(layout, "dispersion", rows[extremes]), lower_bounds)


def _build_row_constraints(design: Design, layout: Layout) -> list[_RowConstraints]:
    assert design.y is not None
    family, fixed, offset, result = design.spec.distribution.family, design.rows.fixed, design.rows.offset, []
    for constraint in family.list_constraints(design.y, design.weights):
        keys = constraint.compute_jet({PREDICTOR_KEYS[part]: np.zeros(()) for part in family.auxiliary_parts})
        names = [part for part in family.auxiliary_parts if PREDICTOR_KEYS[part] in keys]
        columns = np.column_stack([each[name] for name in names for each in (fixed, offset) if name in each])
        indices = np.unique(columns[:1] if (columns == columns[0]).all() else columns, axis=0, return_index=True)[1]
        for name in names:  # a row whose predictor is infinite or not estimable is not constrained
            if (limits := layout.parts[name].compute_limits(fixed[name][indices])) is not None:
                indices = indices[limits == 0]
        matrices = {PREDICTOR_KEYS[name]: _build_predictor_matrix(layout, name, fixed[name][indices]) for name in names}
        offsets = {PREDICTOR_KEYS[name]: offset[name][indices] for name in names if name in offset}
        result.append(_RowConstraints(constraint, matrices, offsets))
    return result


def _build_predictor_matrix(layout: Layout, part: str, rows: Floats) -> Floats:
    """Return the (row_count, len(theta)) matrix that maps `theta` to the predictor at model-matrix `rows`."""
    return rows @ layout.parts[part].basis @ np.eye(layout.size)[layout.parts[part].slice]
