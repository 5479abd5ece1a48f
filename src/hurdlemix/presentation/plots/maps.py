"""Maps of predictions, of spatial fields and of residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import encode_table
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.design.types import Spec, StructuredRows, StructuredSpec
from hurdlemix.diagnostics import residuals
from hurdlemix.diagnostics.checks.spatial import read_coordinate, require_coordinate_names
from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted, predict
from hurdlemix.inference.effects import format_values, list_reported_kinds
from hurdlemix.presentation.plots.canvas import Canvas, format_label, set_labels
from hurdlemix.presentation.plots.estimates import describe_scale
from hurdlemix.tables import to_frame

MAX_PANEL_COUNT = 24
_GRID_SIZE = 50  # cells along the longer side of a field's default grid
_MAX_CELLS_PER_POINT = 10  # of a lattice that is drawn as a raster
_LABELS = {
    "mean": "Mean {}",
    "occurrence": "P({} > 0)",
    "positive_mean": "Mean {} if positive",
    "parent_mean": "Mean {} if at risk",
    "at_risk": "P(at risk)",
}


@dataclass(frozen=True)
class _Layer:
    """Values at points (point_count, 2), each in one of the panels `titles`."""

    points: Floats
    values: Floats
    panel_indices: Ints
    titles: list[str]
    axis_labels: Sequence[str]


def plot_map(
    fit: Fitted,
    canvas: Canvas,
    data: Any = None,
    by: str | None = None,
    kind: str = "mean",
    part: str | None = None,
    term: str | None = None,
    coordinates: Sequence[str] | None = None,
    seed: Any = 0,
) -> Any:
    """Draw a kind of prediction, a `"field"` or the `"residual"` over space, with a panel for each value of `by`."""
    spec, response = fit.spec, format_label(fit.spec.response, 20)
    validate_choice("kind of map", kind, [*list_reported_kinds(spec.distribution), "field", "residual"])
    if (term is not None and kind != "field") or (part is not None and kind in _LABELS):
        raise ValueError(f"A map of kind={kind!r} takes no {'part' if term is None else 'term'}=: leave it out.")
    if kind == "field":
        field = _select_field(spec, term)
        part = validate_choice("part", part or field.parts[0], field.parts)
        name = "field" if field.effect == "Intercept" else f"slope of {format_label(field.effect, 16)}"
        label = f"{get_part_label(spec, part).capitalize()} {name} ({describe_scale(spec, part)})"
        if coordinates is not None:
            raise ValueError("A field is drawn over its own coordinates: leave coordinates= out.")
        return _draw_layer(canvas, _evaluate_field(fit, canvas, field, part, data, by), label, "diverging")
    names = _select_coordinates(spec, coordinates)
    if kind == "residual":
        if data is not None:
            raise ValueError("Residuals belong to the fitted rows: leave data= out.")
        column = {None: "quantile", "count": "positive", "occurrence": "occurrence"}
        values = residuals(fit, column[part and validate_choice("part", part, ("count", "occurrence"))], seed=seed)
        label, scale = "Quantile residual" + f", {get_part_label(spec, part or '')} part" * bool(part), "diverging"
    else:
        values, label = predict(fit, data, kind, corrected=False)["estimate"], _LABELS[kind].format(response)
        scale = "linear" if kind in ("occurrence", "at_risk") else "log"
    frame = _read_columns(fit, data, [*names, *filter(None, [by])])
    points = np.column_stack([read_coordinate(frame[name]) for name in names])
    return _draw_layer(canvas, _Layer(points, values.to_numpy(), *_assign_panels(frame, by), names), label, scale)


def list_fields(spec: Spec) -> list[StructuredSpec]:
    return [term for term in spec.structured.values() if term.kind == "matern"]


def _select_field(spec: Spec, name: str | None) -> StructuredSpec:
    fields = {term.name: term for term in list_fields(spec)}
    if not fields:
        raise ValueError("This model has no field to map: add a term such as matern(east, north).")
    return fields[next(iter(fields)) if name is None else validate_choice("term", name, fields)]


def _select_coordinates(spec: Spec, coordinates: Sequence[str] | None) -> Sequence[str]:
    if coordinates is not None:
        return require_coordinate_names(coordinates)
    pairs = [term.encoder.term.locations for term in list_fields(spec)]
    pairs += [smooth.encoder.expression.covariates for smooth in spec.smooths.values()]
    for pair in pairs:
        if len(pair) == 2 and all(len(each.variables) == 1 for each in pair):
            return [name for each in pair for name in each.variables]
    raise ValueError("This model has no coordinates: name two columns, as in coordinates=['east', 'north'].")


def _read_columns(fit: Fitted, data: Any, names: list[str]) -> pd.DataFrame:
    """Return some columns of `data`, or of every row of the fitted table."""
    names = list(dict.fromkeys(names))
    if data is not None:
        return to_frame(data, names)
    design = fit.require_design("A map without `data`")
    if design.source is not None:
        return to_frame(design.source, names)
    return to_frame(design.frame, names).set_axis(design.row_indices).reindex(range(len(design.index)))


def _assign_panels(frame: pd.DataFrame, by: str | None) -> tuple[Ints, list[str]]:
    if by is None:
        return np.zeros(len(frame), dtype=np.intp), [""]
    codes, levels = pd.factorize(frame[by], sort=True)
    if len(levels) > MAX_PANEL_COUNT:
        raise ValueError(f"by={by!r} has {len(levels):,} values, over the limit of {MAX_PANEL_COUNT} panels.")
    return codes, [_format_title(by, level) for level in levels]


def _format_title(name: str, value: Any) -> str:
    return f"{format_label(name, 14)} = {format_label(format_values(value), 20)}"


def _evaluate_field(fit: Fitted, canvas: Canvas, field: StructuredSpec, part: str, data: Any, by: str | None) -> _Layer:
    from hurdlemix.inference.latent.term_effects import compute_term_effects

    if data is not None:
        rows = encode_table(fit.spec, data)
        inputs, is_complete = rows.structured[field.name], rows.complete_mask
        panel_indices, titles = _assign_panels(_read_columns(fit, data, [by] if by else []), by)
    elif by is not None and by not in field.variables[2:]:
        raise ValueError(f"Without data=, the panels are those of {field.name!r}: leave by= out.")
    else:
        inputs, panel_indices, titles = _make_field_grid(field, canvas)
        is_complete = np.ones(len(panel_indices), dtype=bool)
    values = compute_term_effects(fit, field.name, inputs)[0, field.parts.index(part)]
    axis_labels = [each.name for each in field.encoder.term.locations]
    return _Layer(inputs.coordinates[:, :2], np.where(is_complete, values, np.nan), panel_indices, titles, axis_labels)


def _make_field_grid(field: StructuredSpec, canvas: Canvas) -> tuple[StructuredRows, Ints, list[str]]:
    """Return a grid with round limits around the fitted locations, repeated for the first replicates or times."""
    from hurdlemix.inference.latent.term_effects import decode_coordinates

    nodes, term = field.nodes, field.encoder.term
    locations = nodes.coordinates[:, :2]
    step = float(f"{np.ptp(locations, axis=0).max() / _GRID_SIZE:.1g}") or 1.0
    axes = [step * np.arange(np.floor(x.min() / step) - 1, np.ceil(x.max() / step) + 2) for x in locations.T]
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    keys = np.column_stack([nodes.codes, nodes.coordinates[:, 2:]])
    panels = np.unique(keys, axis=0, return_index=True)[1][:MAX_PANEL_COUNT]
    titles = [""]
    if term.time is not None:
        titles = [_format_title(term.time.name, x) for x in decode_coordinates(field, nodes)[term.time.name][panels]]
    elif field.levels is not None:
        is_redacted = not canvas.redactor.labels.keys().isdisjoint(term.group)
        labels = [f"#{code + 1}" if is_redacted else field.levels[code] for code in nodes.codes[panels]]
        titles = [_format_title(":".join(term.group), label) for label in labels]
    node_indices = panels.repeat(len(points))
    coordinates = np.hstack([np.tile(points, (len(panels), 1)), nodes.coordinates[node_indices, 2:]])
    return StructuredRows(coordinates, nodes.codes[node_indices]), np.arange(len(panels)).repeat(len(points)), titles


def _draw_layer(canvas: Canvas, layer: _Layer, label: str, scale: str) -> Any:
    is_drawn = np.isfinite(layer.points).all(axis=1) & np.isfinite(layer.values) & (layer.panel_indices >= 0)
    if not is_drawn.any():
        raise ValueError("No row has both a location and a finite value to map.")
    width, height = np.ptp(layer.points[is_drawn], axis=0)
    aspect, count = float(np.clip(height / max(width, 1e-300), 0.4, 1.6)), len(layer.titles)
    column_count = count if count <= 3 else int(np.ceil(np.sqrt(count * aspect)))
    panel_width = 4.2 if count == 1 else min(3.0, 8.4 / column_count)
    size = (panel_width + 1.5 / column_count, panel_width * aspect + 0.5)
    axes = canvas.create_panels(count, column_count, size, "one value of by=", sharex=True, sharey=True)
    if canvas.ax is None:
        axes[0].figure.set_layout_engine("compressed")  # removes the gaps that a fixed aspect ratio leaves
    style, extend = _make_color_style(layer.values[is_drawn], scale)
    for index, (ax, title) in enumerate(zip(axes, layer.titles, strict=True)):
        mask = is_drawn & (layer.panel_indices == index)
        values = np.maximum(layer.values[mask], style["norm"].vmin) if scale == "log" else layer.values[mask]
        artist = _draw_points(ax, layer.points[mask], values, style, panel_width)
        is_bottom, is_left = index + column_count >= count, index % column_count == 0
        x_label, y_label = map(format_label, layer.axis_labels)
        set_labels(ax, title, x_label * is_bottom, y_label * is_left)
        ax.set_aspect("equal" if 0.1 * width < height < 10 * width else "auto")
        ax.tick_params(labelbottom=is_bottom)
        ax.locator_params(nbins=4)
    shrink = 1 / np.sqrt(np.ceil(count / column_count))
    axes[0].figure.colorbar(artist, ax=axes, label=label, extend=extend, shrink=0.9 * shrink, pad=0.02)
    return axes[0]


def _make_color_style(values: Floats, scale: str) -> tuple[dict[str, Any], str]:
    """Return the colour map and norm that all panels use, and which ends of the colour bar are open."""
    from matplotlib import colors

    if scale == "diverging":
        limit = max(np.abs(values).max(), 1e-3)
        return {"cmap": "RdBu_r", "norm": colors.Normalize(-limit, limit)}, "neither"
    low, high = values.min(), values.max()
    if scale == "linear" or high <= 20 * low:
        return {"cmap": "viridis", "norm": colors.Normalize(low, high)}, "neither"
    # Means near 0 would otherwise take most of a logarithmic scale.
    vmin = max(low, high / 1000)
    return {"cmap": "viridis", "norm": colors.LogNorm(vmin, high)}, "min" if low < vmin else "neither"


def _draw_points(ax: Any, points: Floats, values: Floats, style: dict[str, Any], panel_width: float) -> Any:
    """Draw distinct points of a regular lattice as a raster, and any others as dots."""
    if (lattice := _find_lattice(points)) is None:
        area = float(np.clip(1600 * panel_width**2 / max(len(points), 1), 2, 30))
        return ax.scatter(*points.T, s=area, c=values, edgecolors="#888888", linewidths=0.2, rasterized=True, **style)
    indices, steps = lattice
    raster = np.full(indices.max(axis=0) + 1, np.nan)
    raster[tuple(indices.T)] = values
    limits = np.column_stack([points.min(axis=0) - steps / 2, points.max(axis=0) + steps / 2])
    edges = [np.linspace(low, high, size + 1) for (low, high), size in zip(limits, raster.shape, strict=True)]
    return ax.pcolormesh(*edges, raster.T, rasterized=True, **style)


def _find_lattice(points: Floats) -> tuple[Ints, Floats] | None:
    """Return each point's cell (point_count, 2) and the cells' sides, if the points fill much of a lattice."""
    gaps = [np.diff(np.unique(x)) for x in points.T]
    if not all(map(len, gaps)):
        return None
    steps = np.array([np.median(each) for each in gaps])
    positions = (points - points.min(axis=0)) / steps
    indices = np.rint(positions).astype(np.intp)
    is_dense = np.prod(positions.max(axis=0) + 1) <= _MAX_CELLS_PER_POINT * len(points)
    is_lattice = (
        is_dense and np.abs(positions - indices).max() < 0.05 and len(np.unique(indices, axis=0)) == len(points)
    )
    return (indices, steps) if is_lattice else None
