"""The independent latent components of a submodel, built from its bars, structured terms and smooths."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.structured import find_distinct_nodes
from hurdlemix.design.types import Design, ModelMatrices, Spec, StructuredRows, StructuredSpec
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.latent.independent import IndependentProcess
from hurdlemix.latent.matern import compute_location_spacing
from hurdlemix.latent.process import LatentProcess, ProcessParameter, Resolution
from hurdlemix.latent.registry import make_process
from hurdlemix.likelihood.layout import Layout

_MIN_DISTINCT_FRACTION = 0.75  # of locations to rows; below it, repeated locations identify the residual variance


@dataclass(frozen=True)
class Loading:
    """A linear parameter that multiplies a component's value and `column` in one latent predictor."""

    parameter_index: int
    key_index: int
    column: Floats | float


@dataclass(frozen=True)
class SparseComponent:
    """One unit process. Indices of parameters refer to the linear parameters."""

    name: str
    latent_index: int
    process: LatentProcess
    rows: StructuredRows
    loadings: tuple[Loading, ...]
    parameter_indices: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.intp))  # of `parameters`
    min_range: float = 0.0

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        """The process's parameters, with their bounds in this model."""
        return tuple(
            each.raise_lower_bound(self.min_range) if each.name == "range" else each for each in self.process.parameters
        )


@dataclass(frozen=True)
class DenseComponent:
    """Columns whose coefficients are iid with the SD at `parameter_index`, or have a flat prior if that is `None`."""

    name: str
    key_index: int
    columns: Floats  # (column_count, row_count)
    parameter_index: int | None


def select_latent_keys(spec: Spec, predictor_keys: str) -> str:
    """Return the keys whose predictors are treated as latent: count, occurrence, and any other with a smooth."""
    smoothed = {PREDICTOR_KEYS[smooth.part] for smooth in spec.smooths.values()}
    return "".join(key for key in predictor_keys if key in {"c", "o", *smoothed})


def build_sparse_components(
    design: Design,
    layout: Layout,
    row_indices: Ints | slice,
    latent_keys: str,
    resolutions: Mapping[str, Resolution],
    keeps_unused_nodes: bool,
) -> list[SparseComponent]:
    """Return the components of the bars, then of the structured terms, that load on `latent_keys`."""
    spec, rows = design.spec, design.rows
    components = [
        component
        for name in layout.factors
        for component in _build_factor_components(spec, layout, rows, row_indices, latent_keys, name)
    ]
    for name, term in spec.structured.items():
        term_layout, term_rows = layout.structured[name], rows.structured[name]
        column = (1.0 if term_rows.by is None else term_rows.by[row_indices]) / term_layout.scale
        term_rows = StructuredRows(term_rows.coordinates[row_indices], term_rows.codes[row_indices], None)
        first_index, process = _get_index_shift(layout) + term_layout.slice.start, None
        columns = [column] * len(term.parts)
        for latent_index, loadings in _list_loadings(
            term_layout.pattern, first_index, term.parts, columns, latent_keys
        ):
            if not (process or keeps_unused_nodes) and resolutions.get(name) == Resolution(0.0):
                process = make_process(replace(term, nodes=_select_nodes(design, name, row_indices)))
            process = process or make_process(term, resolutions.get(name))
            indices = _get_index_shift(layout) + term_layout.parameter_indices[latent_index]
            min_range = _compute_min_range(design, term, term.parts[latent_index])
            components.append(SparseComponent(name, latent_index, process, term_rows, loadings, indices, min_range))
    return components


def build_dense_components(
    spec: Spec, layout: Layout, rows: ModelMatrices, row_indices: Ints | slice, latent_keys: str
) -> list[DenseComponent]:
    return [
        DenseComponent(
            name,
            latent_keys.index(PREDICTOR_KEYS[smooth.part]),
            select_columns(rows.smooths[name], row_indices),
            _get_index_shift(layout) + layout.structured[name].slice.start,
        )
        for name, smooth in spec.smooths.items()
        if PREDICTOR_KEYS[smooth.part] in latent_keys
    ]


def select_columns(matrix: Floats, row_indices: Ints | slice) -> Floats:
    """Return the transpose of some rows of a design matrix, shape (column_count, row_count)."""
    return matrix.T[:, row_indices] if isinstance(row_indices, slice) else matrix.T.take(row_indices, axis=1)


def _select_nodes(design: Design, name: str, selection: Flags | Ints | slice) -> StructuredRows:
    """Return the distinct codes and coordinates of one structured term at some rows."""
    rows = design.rows.structured[name]
    return find_distinct_nodes(StructuredRows(rows.coordinates[selection], rows.codes[selection]))


def _compute_min_range(design: Design, term: StructuredSpec, part: str) -> float:
    """Return the shortest range at which a field in `part` can be distinguished from residual variance.

    Without repeated locations, a field with a range under their spacing is independent noise. Only the shape of the
    response's distribution would then separate it from the dispersion, or from the scale of the occurrence link.
    """
    if term.kind != "matern" or not (part == "occurrence" or "dispersion" in design.spec.parts):
        return 0.0
    nodes, row_count = term.nodes, design.nobs
    if part == "count" and design.spec.distribution.zeros == "hurdle" and design.y is not None:
        nodes, row_count = _select_nodes(design, term.name, design.y > 0), design.positive_count
    return compute_location_spacing(nodes) if len(nodes.codes) > _MIN_DISTINCT_FRACTION * row_count else 0.0


def _build_factor_components(
    spec: Spec, layout: Layout, rows: ModelMatrices, row_indices: Ints | slice, latent_keys: str, name: str
) -> Iterator[SparseComponent]:
    factor, structure = spec.factors[name], layout.factors[name]
    codes, level_count = rows.codes[name][row_indices], len(factor.levels)
    codes = np.where(codes < 0, level_count + np.cumsum(codes < 0) - 1, codes)  # each unseen row is a new level
    factor_rows = StructuredRows(np.zeros((len(codes), 0)), codes, None)
    columns = list(structure.whitening.T @ select_columns(rows.random[name], row_indices))
    parts, first_index = tuple(effect.part for effect in factor.effects), layout.get_linear_slices()[name].start
    for latent_index, loadings in _list_loadings(structure.pattern, first_index, parts, columns, latent_keys):
        yield SparseComponent(name, latent_index, IndependentProcess(level_count), factor_rows, loadings)


def _list_loadings(
    pattern: np.ndarray, first_index: int, parts: tuple[str, ...], columns: list, latent_keys: str
) -> Iterator[tuple[int, tuple[Loading, ...]]]:
    """Yield each latent that loads on `latent_keys`, given the pattern (effect_count, latent_count) of loadings."""
    indices = first_index + np.cumsum(pattern).reshape(pattern.shape) - 1
    for latent_index in range(pattern.shape[1]):
        loadings = tuple(
            Loading(int(indices[effect, latent_index]), latent_keys.index(PREDICTOR_KEYS[part]), columns[effect])
            for effect, part in enumerate(parts)
            if pattern[effect, latent_index] and PREDICTOR_KEYS[part] in latent_keys
        )
        if loadings:
            yield latent_index, loadings


def _get_index_shift(layout: Layout) -> int:
    """Return a structured term's index in the linear parameters minus its index in theta."""
    return 0 if layout.is_linear else len(layout.compute_linear_parameters(np.zeros(layout.size))) - layout.size
