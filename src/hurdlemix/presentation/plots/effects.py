"""Effect plots: the population's occurrence, positive mean and mean against a predictor."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import Design
from hurdlemix.diagnostics.calibration import assign_quantile_bins, choose_bin_count
from hurdlemix.diagnostics.checks.advice import find_smooth
from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted, marginal_means
from hurdlemix.inference.averages import Sample, normalize_names
from hurdlemix.inference.effects import format_values, list_reported_kinds
from hurdlemix.inference.settings import require_predictor
from hurdlemix.presentation.options import validate_flag
from hurdlemix.presentation.plots.canvas import (
    FOREGROUND_COLOR,
    SERIES_STYLES,
    Canvas,
    add_grid,
    add_legend,
    are_numbers,
    format_label,
    get_level_positions,
    get_min_spacing,
    get_part_style,
    set_labels,
    set_level_ticks,
)

MAX_AVERAGED_ROW_COUNT = 3000
MAX_SERIES_COUNT = len(SERIES_STYLES)
DEFAULT_VARIABLE_COUNT = 4
_MAX_LEVEL_COUNT = 30
_MAX_POINT_COUNT = 6  # a number with no more values, such as the week of a visit, is drawn at those values
_GRID_SIZE, _SMOOTH_GRID_SIZE = 21, 81
_QUANTITIES = {  # kind: title, y label, part
    "occurrence": ("Occurrence", "P({} > 0)", "occurrence"),
    "positive_mean": ("Positive mean", "Mean {}\nif positive", "count"),
    "mean": ("Mean", "Mean {}", "both"),
}


def plot_effects(
    fit: Fitted,
    canvas: Canvas,
    variable: str | Iterable[str] | None = None,
    by: str | None = None,
    quantity: str | None = None,
    level: float = 0.95,
    observed: bool = False,
) -> Any:
    """Draw marginal means against each variable, with one series for each value of `by`."""
    design = fit.require_design("A plot of effects")
    validate_flag("observed", observed)
    names = [require_predictor(fit, name) for name in normalize_names(variable)]
    names = names or [name for name in fit.spec.predictors if name != by][:DEFAULT_VARIABLE_COUNT]
    if not names or by in names:
        raise ValueError("A plot of effects needs a predictor of the model, other than the one in by=.")
    available = [kind for kind in _QUANTITIES if kind in list_reported_kinds(fit.spec.distribution)]
    kinds = available if quantity is None else [validate_choice("quantity", quantity, available)]
    series = {} if by is None else {by: _select_series_values(design, require_predictor(fit, by))}
    rows = _sample_rows(fit, design)
    size = (3.3 if len(kinds) > 1 else 4.6, 2.5 if len(names) > 1 else 2.9)
    # The panels of one quantity have one y axis, so that a weak association is not magnified.
    hint, sharey = "one variable and one quantity=", "col" if len(kinds) > 1 else "all"
    axes = canvas.create_panels(len(names) * len(kinds), max(len(kinds), 2), size, hint, sharey=sharey)
    for name_index, name in enumerate(names):
        values = _select_axis_values(design, name)
        is_curve = design.spec.predictors[name] is None and len(values) > _MAX_POINT_COUNT
        table = marginal_means(fit, None, kinds, at={**series, name: values}, data=rows, level=level)
        estimates = table[["estimate", "conf_low", "conf_high"]].to_numpy().reshape(len(kinds), -1, len(values), 3)
        for ax, kind, curves in zip(axes[name_index * len(kinds) :], kinds, estimates, strict=False):
            title, y_label, part = _QUANTITIES[kind]
            means = _compute_observed_means(design, kind, name, values, is_curve, series) if observed else None
            styles = SERIES_STYLES[: len(curves)] if series else (get_part_style(part),)
            _draw_panel(ax, values, curves, styles, is_curve, means)
            title = title if name_index == 0 or len(kinds) == 1 else ""
            set_labels(ax, title, format_label(name), y_label.format(format_label(fit.spec.response, 20)))
    labels = [
        f"{format_label(key, 14)} = {format_label(format_values(value), 14)}" for key in series for value in series[key]
    ]
    entries = list(zip(labels, SERIES_STYLES, strict=False))
    if observed:
        entries.append(("Observed mean", {"color": FOREGROUND_COLOR, "marker": "x"}))
    if entries:
        _add_series_legend(canvas, axes, entries)
    return axes[0]


def select_representative_values(design: Design, name: str) -> list[Any]:
    """Return a factor's levels; a numeric predictor's values if it has few, or its 10%, 50% and 90% quantiles."""
    if (levels := design.spec.predictors[name]) is not None:
        return list(levels)
    x = _get_numbers(design, name)
    if len(distinct := np.unique(x)) <= 3:
        return distinct.tolist()
    quantiles = np.quantile(x, [0.1, 0.5, 0.9], weights=design.average_weights, method="inverted_cdf")
    return list(dict.fromkeys(float(f"{quantile:.4g}") for quantile in quantiles))


def _select_series_values(design: Design, by: str) -> list[Any]:
    values = select_representative_values(design, by)
    if len(values) > MAX_SERIES_COUNT:
        raise ValueError(f"by={by!r} has {len(values)} levels, over the limit of {MAX_SERIES_COUNT} for one panel.")
    return values


def _select_axis_values(design: Design, name: str) -> list[Any]:
    """Return a factor's first levels; a numeric predictor's values if it has few, or a grid from 1% to 99% of it."""
    if (levels := design.spec.predictors[name]) is not None:
        return list(levels[:_MAX_LEVEL_COUNT])
    x = _get_numbers(design, name)
    if len(distinct := np.unique(x)) <= _MAX_POINT_COUNT:
        return distinct.tolist()
    quantiles = np.unique(np.quantile(x, [0.01, 0.99], weights=design.average_weights, method="inverted_cdf"))
    limits = quantiles if len(quantiles) > 1 else distinct
    is_smoothed = any(find_smooth(design.spec, part, name) for part in design.spec.parts)
    grid = np.linspace(limits[0], limits[-1], _SMOOTH_GRID_SIZE if is_smoothed else _GRID_SIZE)
    return (np.unique(grid.round()) if name == design.spec.options.trials else grid).tolist()


def _get_numbers(design: Design, name: str) -> Floats:
    return pd.to_numeric(design.frame[name]).to_numpy(float)


def count_averaged_rows(design: Design) -> int:
    """Return how many rows a marginal mean averages over, which includes those with a missing response."""
    return design.rows.row_count + (0 if design.missing_response is None else len(design.missing_response.frame))


def _sample_rows(fit: Fitted, design: Design) -> pd.DataFrame | None:
    """Return a seeded random sample of a long table, or `None` to average over every row."""
    if count_averaged_rows(design) <= MAX_AVERAGED_ROW_COUNT:
        return None
    sample, is_weighted = Sample(fit, "A plot of effects"), design.weights is not None
    if len(sample.frame) <= MAX_AVERAGED_ROW_COUNT:
        return None
    rng, weights = np.random.default_rng(0), sample.weights if is_weighted else None
    rows = sample.frame.take(rng.choice(len(sample.frame), MAX_AVERAGED_ROW_COUNT, is_weighted, weights))
    return rows.assign(**{str(design.spec.options.weights): 1}) if is_weighted else rows


def _match_values(design: Design, name: str, values: list[Any]) -> Ints:
    """Return the index in `values` of each row's level (-1 if absent), or of the number nearest to the row's."""
    if design.spec.predictors[name] is not None:
        return pd.Index(values, tupleize_cols=False).get_indexer(design.frame[name].astype(object))
    return np.abs(_get_numbers(design, name)[:, np.newaxis] - values).argmin(axis=1)


def _compute_observed_means(
    design: Design, kind: str, name: str, values: list[Any], is_curve: bool, series: dict[str, list[Any]]
) -> tuple[Floats, Floats]:
    """Return x (bin_count,) and the unadjusted means (series_count, bin_count), with NaN for an empty bin."""
    assert design.y is not None
    weights = np.ones(design.rows.row_count) if design.average_weights is None else design.average_weights
    if is_curve:
        numbers = _get_numbers(design, name)
        bins = assign_quantile_bins(numbers, max(choose_bin_count(design.rows.row_count), 8))
        x: Floats = np.bincount(bins, weights * numbers) / np.bincount(bins, weights)
    else:
        bins, x = _match_values(design, name, values), get_level_positions(values)
    weights = weights * (bins >= 0) * (design.y > 0 if kind == "positive_mean" else 1)
    codes, series_count = np.maximum(bins, 0), 1
    for by, by_values in series.items():
        codes, series_count = codes + len(x) * _match_values(design, by, by_values), len(by_values)
    responses = design.y > 0 if kind == "occurrence" else design.y
    totals, counts = (np.bincount(codes, each, series_count * len(x)) for each in (weights * responses, weights))
    return x, (totals / np.where(counts > 0, counts, np.nan)).reshape(series_count, -1)


def _draw_panel(
    ax: Any,
    values: list[Any],
    curves: Floats,
    styles: Sequence[dict[str, Any]],
    is_curve: bool,
    observed_means: tuple[Floats, Floats] | None,
) -> None:
    """Draw `curves` (series_count, len(values), 3): each series' estimates, lower limits and upper limits."""
    positions, series_count = get_level_positions(values), len(curves)
    dodge = 0 if is_curve else 0.5 * get_min_spacing(positions) / series_count
    for index, (curve, style) in enumerate(zip(curves, styles, strict=True)):
        offset, color = dodge * (index - (series_count - 1) / 2), style["color"]
        x, (estimate, low, high) = positions + offset, np.where(np.isfinite(curve), curve, np.nan).T
        if is_curve:
            ax.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
            ax.plot(x, estimate, markevery=max(len(x) // 4, 1), markersize=4 * (series_count > 1), **style)
        else:
            ax.vlines(x, low, high, color=color, linewidth=1.3)
            is_connected = are_numbers(values) and (np.diff(x) > 0).all()
            ax.plot(x, estimate, linestyle="-" if is_connected else "", linewidth=0.8, markersize=4.5, **style)
        if observed_means is not None:
            ax.plot(observed_means[0] + offset, observed_means[1][index], "x", color=color, label="Observed")
    if not is_curve:
        set_level_ticks(ax, [format_values(value) for value in values], positions)
    add_grid(ax)


def _add_series_legend(canvas: Canvas, axes: list[Any], entries: list[tuple[str, dict[str, Any]]]) -> None:
    """Add a legend of (label, style) `entries`: below a new figure, or inside the user's axes."""
    from matplotlib.lines import Line2D

    # Matplotlib omits a label that starts with an underscore, hence the leading space.
    handles = [Line2D([], [], linestyle="", markersize=5, label=f" {label}", **style) for label, style in entries]
    if canvas.ax is None:
        add_legend(axes[0].figure, handles=handles, loc="outside lower center", ncols=4 if len(axes) > 1 else 2)
    else:
        add_legend(canvas.ax, handles=handles)
