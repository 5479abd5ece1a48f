"""Goodness-of-fit plots: rootogram, calibration, residual quantiles and residual trends."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design import Design, get_source_column
from hurdlemix.diagnostics import frequencies
from hurdlemix.diagnostics.calibration import assign_quantile_bins, choose_bin_count, compute_calibration
from hurdlemix.diagnostics.fitted_rows import compute_relative_weights, get_expanded_design
from hurdlemix.diagnostics.latent_sampler import make_posterior_sampler
from hurdlemix.diagnostics.residual_table import compute_quantile_residuals
from hurdlemix.diagnostics.responses import allows_zeros
from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted
from hurdlemix.inference.averages import normalize_names
from hurdlemix.presentation.plots.canvas import (
    BAND_COLOR,
    FOREGROUND_COLOR,
    PALETTE,
    Canvas,
    add_legend,
    format_label,
    get_level_positions,
    get_min_spacing,
    get_part_style,
    set_labels,
    set_level_ticks,
)

DEFAULT_TREND_COUNT = 6
_SCOPE_TITLES = {"group": "these groups", "population": "new groups"}
_RESIDUALS = {  # kind: title, part
    "quantile": ("Whole response", "both"),
    "occurrence": ("Occurrence", "occurrence"),
    "positive": ("Positives", "count"),
}
_MAX_PANEL_COUNT = 24
_MAX_QQ_POINT_COUNT = 200
_MAX_LEVEL_COUNT, _POOLED_BIN_COUNT = 40, 20


def _format_title(fit: Fitted, title: str, scope: str) -> str:
    return (
        f"{title}: {_SCOPE_TITLES.get(scope, f'{scope} effects')}" if fit.spec.factors or fit.spec.structured else title
    )


def plot_rootogram(
    fit: Fitted, canvas: Canvas, scope: str = "group", by: Any = None, largest: int | None = None, seed: Any = 0
) -> Any:
    """Draw a hanging rootogram (Kleiber and Zeileis 2016) for each combination of the `by` columns."""
    by_names = normalize_names(by)
    table = frequencies(fit, scope, by_names, largest=largest, seed=seed)
    bin_count = table["up_to"].nunique()
    panel_count = len(table) // bin_count
    if panel_count > _MAX_PANEL_COUNT:
        raise ValueError(
            f"by={by!r} makes {panel_count} panels, over the limit of {_MAX_PANEL_COUNT}: use frequencies(by=...)."
        )
    axes = canvas.create_panels(panel_count, 3, (3.4, 2.8) if by_names else (5.6, 3.6), "no by=")
    for index, ax in enumerate(axes):
        rows, x = table.iloc[index * bin_count : (index + 1) * bin_count], np.arange(bin_count)
        ax.use_sticky_edges = False
        observed, expected, low, high = np.sqrt(rows.iloc[:, -4:].to_numpy(float)).T
        bar_label, band_label = "Observed, hung from expected", "95% band for a bar's lower end"
        ax.bar(x, observed, 0.8, expected - observed, color=PALETTE[5], alpha=0.55, label=bar_label)
        ax.bar(x, high - low, 1, expected - high, color=FOREGROUND_COLOR, alpha=0.22, linewidth=0, label=band_label)
        ax.plot(x, expected, color=PALETTE[1], marker="o", markersize=3.5, label="Expected")
        ax.axhline(0, color=FOREGROUND_COLOR, linewidth=0.8)
        set_level_ticks(ax, list(rows["value"]), None, *((8, 34) if by_names else (14, 60)))
        by_values = zip(by_names, rows.iloc[0], strict=False)
        title = ", ".join(f"{format_label(name, 16)} = {format_label(value, 18)}" for name, value in by_values)
        title = title or _format_title(fit, "Rootogram", scope)
        set_labels(ax, title, format_label(fit.spec.response), "Square root of frequency")
    is_mode_left = np.argmax(table["expected"][:bin_count]) < bin_count / 4
    axes[0].set_ylim(top=axes[0].get_ylim()[1] * (1 if is_mode_left else 1.35))  # leaves space for the legend
    add_legend(axes[0], loc="upper right", fontsize=8 if by_names else 9)
    return axes[0]


def plot_calibration(fit: Fitted, canvas: Canvas, scope: str = "group", seed: Any = 0) -> Any:
    """Draw the observed proportion of positives against the fitted P(Y > 0)."""
    if not allows_zeros(fit.spec.distribution):
        raise ValueError("This model has no zeros, so there is no occurrence to calibrate: use plot('qq').")
    table = compute_calibration(fit, scope, np.random.default_rng(seed))
    (ax,) = canvas.create_panels(1, 1, (4.6, 3.6))
    x = table["expected"]
    ax.vlines(x, table["band_low"], table["band_high"], color=BAND_COLOR, linewidth=9, label="95% band")
    ax.axline((x.mean(), x.mean()), slope=1, color=FOREGROUND_COLOR, linewidth=0.8)
    ax.plot(x, table["observed"], linestyle="", label="Bin of rows", **get_part_style("occurrence"))
    limits = np.array([table.min().min(), table.max().max()]) + np.array([-0.03, 0.03])
    ax.set(xlim=limits, ylim=limits)
    set_labels(ax, _format_title(fit, "Calibration", scope), "Fitted P(Y > 0)", "Observed proportion positive")
    add_legend(ax, loc="upper left")
    return ax


def _compute_residuals(fit: Fitted, seed: Any) -> tuple[Design, dict[str, Floats]]:
    design = get_expanded_design(fit, "A plot of residuals")
    residuals = compute_quantile_residuals(make_posterior_sampler(fit, design), np.random.default_rng(seed))
    return design, residuals if allows_zeros(fit.spec.distribution) else {"positive": residuals["positive"]}


def plot_qq(fit: Fitted, canvas: Canvas, residual: str | None = None, seed: Any = 0) -> Any:
    """Draw normal Q-Q plots of the quantile residuals, with pointwise bands from the beta order statistics."""
    design, residuals = _compute_residuals(fit, seed)
    kinds = list(residuals) if residual is None else [validate_choice("residual", residual, residuals)]
    hint = "one with residual='quantile', 'occurrence' or 'positive'"
    axes = canvas.create_panels(len(kinds), 3, (3.3, 3.0), hint)
    for ax, kind in zip(axes, kinds, strict=True):
        values = _sort_by_weighted_rank(residuals[kind], compute_relative_weights(design))
        ranks = _select_qq_ranks(len(values))
        low, x, high = special.ndtri(special.betaincinv(ranks + 1, len(values) - ranks, [[0.025], [0.5], [0.975]]))
        title, part = _RESIDUALS[kind]
        ax.fill_between(x, low, high, color=BAND_COLOR, linewidth=0, label="95% pointwise band")
        ax.plot(x, x, color=FOREGROUND_COLOR, linewidth=0.8)
        ax.plot(x, values[ranks], linestyle="", markersize=2.2, **get_part_style(part))
        set_labels(ax, title, "Normal quantile", "Quantile residual" if ax is axes[0] else "")
    add_legend(axes[0], loc="upper left")
    return axes[0]


def _sort_by_weighted_rank(values: Floats, weights: Floats) -> Floats:
    """Return evenly spaced weighted quantiles of the values that are not NaN, as many as their effective number."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    cumulative = weights[order].cumsum()
    count = round(cumulative[-1] ** 2 / np.sum(weights[order] ** 2))
    return values[order[np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])]]


def _select_qq_ranks(value_count: int) -> Ints:
    """Return ranks evenly spaced on the normal scale, which keeps every point in both tails."""
    if value_count <= _MAX_QQ_POINT_COUNT:
        return np.arange(value_count)
    limit = -special.ndtri(0.5 / value_count)
    probabilities = special.ndtr(np.linspace(-limit, limit, _MAX_QQ_POINT_COUNT))
    return np.unique((probabilities * value_count).astype(int).clip(0, value_count - 1))


def plot_trends(fit: Fitted, canvas: Canvas, variable: str | Iterable[str] | None = None, seed: Any = 0) -> Any:
    """Draw each part's mean quantile residual in bins of each variable."""
    design, residuals = _compute_residuals(fit, seed)
    names = normalize_names(variable) or list(fit.spec.predictors)[:DEFAULT_TREND_COUNT] or list(fit.spec.factors)[:1]
    if not names:
        raise ValueError("This model has no predictors: name a column, as in plot('trend', 'age').")
    columns = [_bin_column(design, name) for name in names]
    axes = canvas.create_panels(len(names), 3, (3.3 if len(names) > 2 else 4.6, 2.8), "one variable", sharey=True)
    kinds = [kind for kind in ("occurrence", "positive") if kind in residuals]
    for index, (ax, name, (bins, x, levels)) in enumerate(zip(axes, names, columns, strict=True)):
        dodge = 0.12 * get_min_spacing(x) if levels else np.ptp(x) / 150
        for kind, offset in zip(kinds, [-dodge, dodge] if len(kinds) > 1 else [0], strict=True):
            row_mask = (bins >= 0) & ~np.isnan(residuals[kind])
            weights = compute_relative_weights(design)[row_mask]
            sizes, squares = (np.bincount(bins[row_mask], each, len(x)) for each in (weights, weights**2))
            bin_mask, (title, part) = sizes > 0, _RESIDUALS[kind]
            means = np.bincount(bins[row_mask], weights * residuals[kind][row_mask], len(x))[bin_mask] / sizes[bin_mask]
            style = {"linestyle": "" if levels else "-", "linewidth": 0.8, "markersize": 4, **get_part_style(part)}
            ax.errorbar(
                x[bin_mask] + offset, means, 1.96 * np.sqrt(squares[bin_mask]) / sizes[bin_mask], label=title, **style
            )
        ax.axhline(0, color=FOREGROUND_COLOR, linewidth=0.8)
        if levels:
            set_level_ticks(ax, levels, x)
        set_labels(ax, x=format_label(name), y="" if index % 3 else "Mean residual, 95% interval")
    add_legend(axes[0], loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return axes[0]


def _bin_column(design: Design, name: str) -> tuple[Ints, Floats, list[Any] | None]:
    """Return each row's bin (-1 if missing), each bin's x coordinate, and the bins' labels for a factor."""
    column, spec = get_source_column(design, name), design.spec
    is_factor = spec.predictors.get(name) is not None or (name in spec.factors and name not in spec.predictors)
    if is_factor or not pd.api.types.is_any_real_numeric_dtype(column):
        codes, levels = pd.factorize(column, sort=True)
        if len(levels) <= _MAX_LEVEL_COUNT:
            return codes, get_level_positions(list(levels)), list(levels)
        pooled = np.arange(_POOLED_BIN_COUNT)
        first_levels = list(levels[-(-pooled * len(levels) // _POOLED_BIN_COUNT)])
        return codes * _POOLED_BIN_COUNT // len(levels), pooled.astype(float), first_levels
    values = column.to_numpy(float, na_value=np.nan)
    finite_mask, bins = np.isfinite(values), np.full(len(values), -1)
    bins[finite_mask] = assign_quantile_bins(values[finite_mask], choose_bin_count(len(values)))
    return bins, np.bincount(bins[finite_mask], values[finite_mask]) / np.bincount(bins[finite_mask]), None
