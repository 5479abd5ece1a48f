"""The volcano plot of many outcomes' fold changes."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hurdlemix.errors import format_names, validate_alpha, validate_choice
from hurdlemix.presentation.plots.canvas import FOREGROUND_COLOR, PALETTE, Canvas, add_legend, format_label, set_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANEL_COUNT = 12
_MIN_P_VALUE = 1e-300


def plot_volcano(
    table: pd.DataFrame,
    *,
    variable: str | None = None,
    contrast: str | None = None,
    alpha: float = 0.05,
    label_count: int = 10,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw each outcome's p-value against its ratio of population means, with one panel per contrast.

    Args:
        table: The result of `fits.marginal_effects()`.
        variable: One predictor; by default all.
        contrast: One contrast; by default all.
        alpha: Outcomes whose `p_adjusted` is at most this are highlighted.
        label_count: How many highlighted outcomes to name in each panel, smallest p-value first.
        ax: Axes to draw on, for a plot of one contrast.

    Returns:
        The Matplotlib figure.
    """
    from matplotlib import pyplot

    validate_alpha(alpha)
    if not isinstance(label_count, Integral) or label_count < 0:
        raise ValueError(f"label_count must be a non-negative integer, not {label_count!r}.")
    for column, value in {"variable": variable, "contrast": contrast}.items():
        if value is not None:
            table = table[table[column] == validate_choice(column, value, table[column].unique())]
    panels = list(table.groupby(["variable", "contrast"], sort=False, observed=True))
    if not panels:
        raise ValueError("No outcome has an effect to plot: see fits.status.")
    if len(panels) > _MAX_PANEL_COUNT:
        raise ValueError(
            f"{len(panels)} contrasts are over the limit of {_MAX_PANEL_COUNT} panels: "
            f"choose one with contrast=, from {format_names(table['contrast'].unique())}."
        )
    axes = Canvas(pyplot.figure, ax).create_panels(len(panels), 2, (5.2, 4.0), "one with variable= and contrast=")
    for panel, (names, rows) in zip(axes, panels, strict=True):
        _draw_panel(panel, rows, alpha, int(label_count))
        title = ": ".join(format_label(name, 24) for name in names)
        set_labels(panel, title, "log₂ ratio of means", "\u2212log₁₀ p-value")
    return axes[0].get_figure(root=True)


def _draw_panel(ax: Any, rows: pd.DataFrame, alpha: float, label_count: int) -> None:
    with np.errstate(divide="ignore"):
        points = rows.assign(x=np.log2(rows["estimate"]), y=-np.log10(rows["p_value"].clip(lower=_MIN_P_VALUE)))
    points = points[np.isfinite(points["x"]) & points["y"].notna()]
    significant_mask = points["p_adjusted"] <= alpha
    categories = [
        (f"Lower, adjusted p ≤ {alpha:g}", significant_mask & (points["x"] < 0), PALETTE[0], "v"),
        (f"Higher, adjusted p ≤ {alpha:g}", significant_mask & (points["x"] >= 0), PALETTE[1], "^"),
        ("Not significant", ~significant_mask, "#AAAAAA", "o"),
    ]
    for name, mask, color, marker in categories:
        style = {"color": color, "markersize": 4.5, "mew": 0, "alpha": 0.8, "rasterized": len(points) > 2000}
        ax.plot(points["x"][mask], points["y"][mask], marker, label=f"{name} ({mask.sum():,})", **style)
    if omitted_count := len(rows) - len(points):
        ax.plot([], [], " ", label=f"No finite ratio or p-value ({omitted_count:,})")
    ax.axvline(0, color=FOREGROUND_COLOR, linewidth=0.8)
    x_limit, y_limit = (
        1.45 * np.max(np.abs(points["x"].to_numpy()), initial=0.1),
        1.08 * np.max(points["y"].to_numpy(), initial=2),
    )
    ax.set(xlim=(-x_limit, x_limit), ylim=(0, y_limit))
    labelled = points[significant_mask].nlargest(label_count, "y")
    for sign in (-1, 1):
        label_y = np.inf
        for row in labelled[np.sign(labelled["x"]) == sign].itertuples():
            label_y = min(row.y, label_y - 0.04 * y_limit)  # stack downwards, so that labels do not overlap
            ax.annotate(
                format_label(row.outcome, 18),
                (row.x, row.y),
                (row.x + sign * 0.04 * x_limit, label_y),
                ha="left" if sign > 0 else "right",
                va="center",
                fontsize=8,
                arrowprops={"arrowstyle": "-", "color": "#999999", "lw": 0.5, "relpos": (sign < 0, 0.5), "shrinkA": 0},
            )
    add_legend(ax, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, fontsize=8)
