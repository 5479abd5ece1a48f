"""A block at given parameters: the forward pass to the predictors, and the reverse pass to the gradient."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.distributions import Jet, LoglikTerm
from hurdlemix.likelihood.blocks import Block, CostCounter
from hurdlemix.likelihood.predictors import DeferredColumns, PredictorLayout
from hurdlemix.linalg.segments import SegmentIndex
from hurdlemix.linalg.stacked import contract_first_axis
from hurdlemix.runtime.threads import raise_if_cancelled


@dataclass(frozen=True)
class EvaluationPoint:
    """Values of a submodel's linear parameters and outer effects."""

    predictors: Mapping[str, PredictorLayout]
    linear_parameters: Floats
    inner_count: int  # latents of the inner factor
    outer_count: int  # outer effects in one row
    outer_effects: Floats  # (outer_effect_count,)

    @property
    def parameter_count(self) -> int:
        return len(self.linear_parameters)


@dataclass
class TermWorkspace:
    """A `TermData` at one point. Each predictor is `eta + inner_loadings . u`; `eta` includes the outer effects.

    The dictionaries are by predictor key, and the loadings omit the predictors that have none.
    """

    term: LoglikTerm
    groups: SegmentIndex
    y: Floats
    trials: Floats | None
    weights: Floats | None
    active_dimensions: tuple[bool, ...]
    cost_counter: CostCounter
    columns: dict[str, Floats]  # (parameter_count, row_count)
    outer_indices: Ints  # (outer_count, row_count)
    local_indices: Ints  # the same effects within each group's list; set by `GroupIncidence`
    outer_effects: Floats  # (outer_count, row_count)
    eta: dict[str, Floats]  # (row_count,), or a scalar for a constant predictor
    inner_loadings: dict[str, Floats]  # (inner_count, row_count)
    outer_loadings: dict[str, Floats]  # (outer_count, row_count)
    adjoints: dict[str, Floats]  # d objective / d (eta, inner loadings, outer loadings), on the first axis
    has_constant_loadings: bool = False  # whether it has rows and inner loadings, which are the same in every row
    interpolation_count: int = 0  # if positive, the points at which it is evaluated in place of the nodes

    @property
    def random_keys(self) -> str:
        """The keys of the predictors that have random effects."""
        return "".join(sorted(self.inner_loadings.keys() | self.outer_loadings.keys()))

    def compute_jet(self, eta: Mapping[str, Floats], derivative_keys: tuple[str, ...]) -> Jet:
        """Return the weighted log-likelihood term's derivatives at `eta`, whose last axis is the rows."""
        raise_if_cancelled()
        jet = self.term.compute_jet(self.y, eta, derivative_keys, self.trials)
        self.cost_counter.add_cost(self.term.estimate_cost(eta, jet))
        return jet if self.weights is None else {key: jet[key] * self.weights for key in derivative_keys}

    def weight_rows(self, values: Floats, group_weights: Floats | None) -> Floats:
        """Return `values` (..., row_count) times each row's element of `group_weights` (group_count,), if given."""
        return values if group_weights is None else values * self.groups.broadcast_to_rows(group_weights)

    def add_inner_effects(self, latents: Floats) -> dict[str, Floats]:
        """Return the predictors at the inner `latents` (inner_count, group_count)."""
        if not self.inner_loadings:
            return self.eta
        if self.has_constant_loadings:
            return self.eta | {
                key: self.eta[key] + self.groups.broadcast_to_rows(np.dot(loadings[:, 0], latents))
                for key, loadings in self.inner_loadings.items()
            }
        row_latents = self.groups.broadcast_to_rows(latents)
        return self.eta | {
            key: self.eta[key] + contract_first_axis(loadings, row_latents)
            for key, loadings in self.inner_loadings.items()
        }

    def stack_loadings(self, key: str, latent_count: int) -> Floats:
        """Return the inner, then the outer loadings of one predictor, zero-filled to (latent_count, row_count)."""
        inner_loadings, outer_loadings = self.inner_loadings.get(key), self.outer_loadings.get(key)
        if inner_loadings is not None and len(inner_loadings) == latent_count:
            return inner_loadings
        loadings = np.zeros((latent_count, len(self.y)))
        if inner_loadings is not None:
            loadings[: len(inner_loadings)] = inner_loadings
        if outer_loadings is not None:
            loadings[-len(outer_loadings) :] = outer_loadings
        return loadings

    def compute_effective_columns(self, key: str, point: EvaluationPoint) -> Floats:
        """Return one predictor's columns times their outer effects, leaving only 1 or an inner latent as multiplier."""
        predictor, columns = point.predictors[key], self.columns[key]
        if not predictor.has_outer_effects:
            return columns
        outer_parameters = np.flatnonzero(predictor.latent_indices > point.inner_count)
        columns = columns.copy()
        columns[outer_parameters] *= self.outer_effects[
            predictor.latent_indices[outer_parameters] - point.inner_count - 1
        ]
        return columns

    def slice_rows(self, group_slice: slice, start: int, stop: int) -> "TermWorkspace":
        """Return a view of the rows `start:stop`, which lie within `group_slice`. It shares the adjoint buffers."""
        if stop - start == len(self.y) and group_slice.stop - group_slice.start == len(self.groups):
            return self

        def slice_array(array: Any) -> Any:
            return array[..., start:stop] if np.ndim(array) else array

        def slice_values(arrays: dict[str, Floats]) -> dict[str, Floats]:
            return {key: slice_array(array) for key, array in arrays.items()}

        return TermWorkspace(
            self.term,
            self.groups.slice_rows(group_slice, start, stop),
            slice_array(self.y),
            slice_array(self.trials),
            slice_array(self.weights),
            self.active_dimensions,
            self.cost_counter,
            slice_values(self.columns),
            slice_array(self.outer_indices),
            slice_array(self.local_indices),
            slice_array(self.outer_effects),
            slice_values(self.eta),
            slice_values(self.inner_loadings),
            slice_values(self.outer_loadings),
            slice_values(self.adjoints),
            self.has_constant_loadings,
            self.interpolation_count,
        )


def compute_predictors(block: Block, point: EvaluationPoint) -> list[TermWorkspace]:
    """Return a workspace for each of the block's terms at `point`, with zero adjoints."""
    workspaces = []
    for data in block.terms:
        outer_effects = point.outer_effects[data.outer_indices]
        groups = SegmentIndex(data.groups.bounds) if isinstance(data.columns, DeferredColumns) else data.groups
        workspace = TermWorkspace(
            data.term, groups, data.y, data.trials, data.weights, data.active_dimensions, data.cost_counter,
            dict(data.columns), data.outer_indices, data.outer_indices, outer_effects, {}, {}, {}, {},
        )  # fmt: skip
        for key, columns in workspace.columns.items():
            predictor = point.predictors[key]
            parameters = point.linear_parameters[predictor.parameter_slice]
            is_random = predictor.multiplier_count > 1 or predictor.has_outer_effects
            multiplier_count = 1 + point.inner_count + point.outer_count if is_random else 1
            workspace.adjoints[key] = np.zeros((multiplier_count, len(data.y)))
            if predictor.constant_column:
                workspace.eta[key] = parameters[0] * predictor.constant_column
                continue
            parameters_by_multiplier = np.zeros((multiplier_count, len(columns)))
            parameters_by_multiplier[predictor.latent_indices, np.arange(len(columns))] = parameters
            loadings = parameters_by_multiplier @ columns
            workspace.eta[key] = loadings[0]
            if key in data.offsets:
                workspace.eta[key] += data.offsets[key]
            if predictor.multiplier_count > 1:
                workspace.inner_loadings[key] = loadings[1 : predictor.multiplier_count]
            if predictor.has_outer_effects:
                workspace.outer_loadings[key] = loadings[1 + point.inner_count :]
                workspace.eta[key] += contract_first_axis(workspace.outer_loadings[key], outer_effects)
        if workspace.inner_loadings and len(data.y):
            workspace.has_constant_loadings = not any(point.predictors[key].has_inner_slopes for key in data.columns)
        workspaces.append(workspace)
    return workspaces


def accumulate_gradient(
    workspaces: list[TermWorkspace], point: EvaluationPoint, group_weights: Floats | None = None
) -> Floats:
    """Return the gradient in the linear parameters that the adjoints imply, shape (parameter_count,)."""
    gradient = np.zeros(point.parameter_count)
    for workspace in workspaces:
        for key, columns in workspace.columns.items():
            predictor = point.predictors[key]
            adjoint = workspace.weight_rows(_compute_total_adjoint(workspace, key, point), group_weights)
            products = np.dot(columns, adjoint.T)
            gradient[predictor.parameter_slice] += products[np.arange(len(columns)), predictor.latent_indices]
    return gradient


def accumulate_group_gradients(workspaces: list[TermWorkspace], point: EvaluationPoint) -> Floats:
    """Return `accumulate_gradient` for each group separately, shape (group_count, parameter_count)."""
    gradients = np.zeros((len(workspaces[0].groups), point.parameter_count))
    for workspace in workspaces:
        for key, columns in workspace.columns.items():
            predictor = point.predictors[key]
            row_gradients = columns * _compute_total_adjoint(workspace, key, point)[predictor.latent_indices]
            gradients[:, predictor.parameter_slice] += workspace.groups.sum_rows(row_gradients)
    return gradients


def add_row_gradients(
    block: Block, workspaces: list[TermWorkspace], point: EvaluationPoint, group_weights: Floats | None, out: Floats
) -> None:
    """Add each row's term of `accumulate_gradient` to `out` (parameter_count, the design's row_count)."""
    for workspace, row_indices in zip(workspaces, block.row_indices, strict=True):
        for key, columns in workspace.columns.items():
            predictor = point.predictors[key]
            adjoint = workspace.weight_rows(_compute_total_adjoint(workspace, key, point), group_weights)
            for row, column, index in zip(
                out[predictor.parameter_slice], columns, predictor.latent_indices, strict=True
            ):
                np.add.at(row, row_indices, column * adjoint[index])


def accumulate_outer_gradient(
    workspaces: list[TermWorkspace], point: EvaluationPoint, group_weights: Floats | None = None
) -> Floats:
    """Return the gradient in the outer effects that the adjoints imply, shape (outer_effect_count,)."""
    gradient = np.zeros(len(point.outer_effects))
    for workspace in workspaces:
        for key, loadings in workspace.outer_loadings.items():
            row_gradients = workspace.weight_rows(workspace.adjoints[key][0], group_weights) * loadings
            gradient += np.bincount(workspace.outer_indices.ravel(), row_gradients.ravel(), len(gradient))
    return gradient


def _compute_total_adjoint(workspace: TermWorkspace, key: str, point: EvaluationPoint) -> Floats:
    """Return the adjoint with the outer loadings' contribution through `eta` added."""
    adjoint = workspace.adjoints[key]
    if key not in workspace.outer_loadings:
        return adjoint
    adjoint = adjoint.copy()
    adjoint[1 + point.inner_count :] += adjoint[0] * workspace.outer_effects
    return adjoint
