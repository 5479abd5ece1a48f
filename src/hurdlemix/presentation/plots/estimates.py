"""Plots of the coefficients and the random effects."""

from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.design import FactorSpec, Spec
from hurdlemix.design.part_labels import get_part_label, list_display_parts
from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted, coefficients, random_effects
from hurdlemix.presentation.plots.canvas import (
    FOREGROUND_COLOR,
    PALETTE,
    Canvas,
    add_grid,
    add_legend,
    format_label,
    get_part_style,
    set_labels,
)

_MAX_TERM_COUNT = 80
_MAX_LABELLED_LEVEL_COUNT = 40
_MAX_DRAWN_LEVEL_COUNT = 150


def describe_scale(spec: Spec, part: str) -> str:
    links = {
        "occurrence": "log" if spec.distribution.link.scales_positive_mean else spec.distribution.link.name,
        "count": spec.distribution.family.mean_link,
        "dispersion": "log",
        "shape": "identity" if spec.distribution.family.shape_term else "logit",
    }
    return f"{links[part]} scale"


def _draw_intervals(ax: Any, table: pd.DataFrame, y: Any, part: str, size: float = 4.5) -> None:
    style = get_part_style(part)
    ax.axvline(0, color=FOREGROUND_COLOR, linewidth=0.8)
    ax.hlines(y, table["conf_low"], table["conf_high"], color=style["color"], linewidth=size / 3.5, alpha=0.6)
    ax.plot(table["estimate"], y, linestyle="", markersize=size, **style)


def _set_row_ticks(ax: Any, names: Any) -> None:
    ax.set_yticks(range(len(names)), [format_label(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)


def plot_coefficients(fit: Fitted, canvas: Canvas, part: str | None = None, level: float = 0.95) -> Any:
    """Draw a forest plot of each part's coefficients."""
    table = coefficients(fit, level)
    if part is not None:
        table = table[table["part"] == validate_choice("part", part, fit.spec.parts)]
    is_constant = table["term"] == "Intercept"
    is_constant |= (table["part"] == "shape") & (fit.spec.distribution.family.shape_term is not None)
    if not is_constant.all():
        table = table[~is_constant]
    max_statistic = table["statistic"].abs().groupby(table["term"], sort=False).max().fillna(0)
    terms = max_statistic.index[max_statistic.rank(method="first", ascending=False) <= _MAX_TERM_COUNT]
    parts = [name for name in list_display_parts(fit.spec) if (table["part"] == name).any()]
    if not parts:
        raise ValueError("This model has no fixed effects to plot.")
    size = (4.6 if len(parts) < 3 else 3.3, 0.9 + 0.22 * max(len(terms), 3))
    axes = canvas.create_panels(len(parts), len(parts), size, "one with part=", sharey=True)
    for ax, name in zip(axes, parts, strict=True):
        rows = table[(table["part"] == name) & table["term"].isin(terms)]
        y, finite_mask = terms.get_indexer(rows["term"]), np.isfinite(rows["estimate"]).to_numpy()
        _draw_intervals(ax, rows[finite_mask], y[finite_mask], name)
        for position, value in zip(y[~finite_mask], rows["estimate"][~finite_mask], strict=True):
            alignment, text = ("left", "← diverges") if value < 0 else ("right", "diverges →")
            ax.annotate(
                "not estimable" if np.isnan(value) else text,
                (0.01 if alignment == "left" else 0.99, position),
                xycoords=("axes fraction", "data"),
                ha=alignment,
                va="center",
                fontsize=8,
                style="italic",
                backgroundcolor="white",
            )
        add_grid(ax)
        title = get_part_label(fit.spec, name).capitalize()
        if len(terms) < len(max_statistic):
            title += f": {len(terms)} most significant of {len(max_statistic)}"
        set_labels(ax, title, f"Coefficient ({describe_scale(fit.spec, name)}), {100 * level:g}% interval")
    _set_row_ticks(axes[0], terms.map(canvas.redactor.redact_text))
    return axes[0]


def _get_factor(fit: Fitted, group: str | None) -> FactorSpec:
    factors = fit.spec.factors
    if group in fit.spec.structured or (fit.spec.structured and not factors):
        raise ValueError(
            "This plot is for grouping factors: use random_effects() for a structured term, or plot('map')."
        )
    if not factors:
        raise ValueError("This model has no random effects to plot: add a term such as (1 | group).")
    return factors[next(iter(factors)) if group is None else validate_choice("group", group, factors)]


def _describe_effect(fit: Fitted, canvas: Canvas, part: str, term: str) -> str:
    return f"{get_part_label(fit.spec, part).capitalize()}: {format_label(canvas.redactor.redact_text(term), 20)}"


def plot_random_effects(
    fit: Fitted, canvas: Canvas, group: str | None = None, effect: str | None = None, level: float = 0.95
) -> Any:
    """Draw a caterpillar plot of each random effect of one grouping factor."""
    factor = _get_factor(fit, group)
    table, level_count = random_effects(fit, factor.name, level=level), len(factor.levels)
    effects = {each.label: each for each in sorted(factor.effects, key=lambda each: each.part != "occurrence")}
    names = list(effects) if effect is None else [validate_choice("effect", effect, effects)]
    is_small = level_count <= _MAX_LABELLED_LEVEL_COUNT
    is_labelled = is_small and canvas.redactor.labels.keys().isdisjoint(factor.variables)
    size = (4.6 if len(names) != 3 else 3.3, 1.0 + 0.16 * max(level_count, 5) if is_labelled else 3.6)
    axes = canvas.create_panels(len(names), 3 if len(names) == 3 else 2, size, f"one with effect={names[0]!r}")
    for ax, name in zip(axes, names, strict=True):
        part, term = effects[name].part, effects[name].term
        rows = table[(table["part"] == part) & (table["term"] == term)].sort_values("estimate", ascending=False)
        ranks = np.unique(np.linspace(0, level_count - 1, _MAX_DRAWN_LEVEL_COUNT).round().astype(int))
        _draw_intervals(ax, rows.iloc[ranks], ranks if is_labelled else ranks + 1, part, 4 if is_small else 2)
        if is_labelled:
            _set_row_ticks(ax, rows["level"])
            y_label = format_label(factor.name)
        else:
            ax.invert_yaxis()
            ax.locator_params("y", integer=True)
            y_label = f"Rank of {format_label(factor.name, 16)}"
            y_label += f" ({len(ranks)} of {level_count:,} drawn)" * (len(ranks) < level_count)
        x_label = f"Effect ({describe_scale(fit.spec, part)}), {100 * level:g}% interval"
        set_labels(ax, _describe_effect(fit, canvas, part, term), x_label, y_label)
    return axes[0]


def find_effect_pairs(factor: FactorSpec) -> dict[str, tuple[int, int]]:
    """Return, by term, the indices of an occurrence effect and of the count effect to plot against it."""
    occurrence, count = (
        {effect.term: index for index, effect in enumerate(factor.effects) if effect.part == part}
        for part in ("occurrence", "count")
    )
    pairs = {term: (occurrence[term], count[term]) for term in occurrence if term in count}
    return pairs or {term: (occurrence[term], min(count.values())) for term in occurrence if count}


def plot_effect_pairs(fit: Fitted, canvas: Canvas, group: str | None = None, term: str | None = None) -> Any:
    """Draw each level's count effect against its occurrence effect, with the fitted distribution."""
    factor = _get_factor(fit, group)
    pairs = find_effect_pairs(factor)
    if not pairs:
        raise ValueError(f"{factor.name!r} has effects in only one part: use plot('random_effects').")
    pair = list(pairs[next(iter(pairs)) if term is None else validate_choice("term", term, pairs)])
    x, y = fit.posterior.mean[factor.name][:, pair].T
    (ax,) = canvas.create_panels(1, 1, (5.6, 3.8))
    ax.axhline(0, color="#BBBBBB", linewidth=0.8)
    ax.axvline(0, color="#BBBBBB", linewidth=0.8)
    is_dense = len(x) > 500
    style = {"markersize": 2.5 if is_dense else 5, "alpha": float(np.clip(1500 / len(x), 0.1, 0.75)), "mew": 0}
    ax.plot(x, y, "o", color=PALETTE[0], rasterized=is_dense, label="Posterior mean of a level", **style)
    population = fit.estimate.values.effects[factor.name]
    if population.masses is None:
        variances, directions = np.linalg.eigh(population.covariance[np.ix_(pair, pair)])
        angles = np.linspace(0, 2 * np.pi, 120)
        ellipse = directions * np.sqrt(np.maximum(-2 * np.log(0.05) * variances, 0)) @ [np.cos(angles), np.sin(angles)]
        ax.plot(*ellipse, color=PALETTE[1], linewidth=1.2, zorder=1.9, label="95% of the fitted population")
    else:
        area = 40 + 400 * population.masses
        ax.scatter(*population.loadings[pair], area, facecolor="none", edgecolor=PALETTE[1], label="Class, by its mass")
    axis_labels = [
        f"{_describe_effect(fit, canvas, effect.part, effect.term)} ({describe_scale(fit.spec, effect.part)})"
        for effect in (factor.effects[index] for index in pair)
    ]
    set_labels(ax, f"Effects of {format_label(factor.name)} in the two parts", *axis_labels)
    ax.set_ylim(top=ax.get_ylim()[1] + 0.2 * np.ptp(ax.get_ylim()))
    add_legend(ax, loc="upper left")
    for handle in ax.get_legend().legend_handles:
        handle.set_alpha(1)
    return ax
