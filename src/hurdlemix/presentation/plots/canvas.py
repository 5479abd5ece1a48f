"""Figure layout, and the style that all plots use."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.presentation.redaction import Redactor

# The Okabe-Ito palette, which is distinguishable under the common colour vision deficiencies. Markers differ too.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
FOREGROUND_COLOR, BAND_COLOR = "#333333", "#DDDDDD"
SERIES_STYLES = tuple({"color": color, "marker": marker} for color, marker in zip(PALETTE, MARKERS, strict=True))
_PART_STYLES = {
    "occurrence": SERIES_STYLES[0],
    "count": SERIES_STYLES[1],
    "both": {"color": FOREGROUND_COLOR, "marker": "D"},
}


@dataclass(frozen=True)
class Canvas:
    """The destination of a plot: the user's `ax`, or a new figure from `create_figure`."""

    create_figure: Callable[..., Any]
    ax: Any = None
    redactor: Redactor = field(default_factory=Redactor)

    def create_panels(
        self, panel_count: int, column_count: int, size: tuple[float, float], hint: str = "", **sharing: Any
    ) -> list[Any]:
        """Return `panel_count` axes of `size` inches each. `hint` names the options that select a single panel."""
        if self.ax is not None:
            if panel_count > 1:
                raise ValueError(
                    f"This plot has {panel_count} panels and ax= holds one: leave ax out, or choose {hint}."
                )
            axes = [self.ax]
        else:
            column_count = min(column_count, panel_count)
            row_count = -(-panel_count // column_count)
            width = max(size[0] * column_count, 4.5)
            figure = self.create_figure(figsize=(width, size[1] * row_count + 0.3), layout="constrained")
            figure.get_layout_engine().set(w_pad=0.08, h_pad=0.08)
            axes = list(figure.subplots(row_count, column_count, squeeze=False, **sharing).flat)
            for unused in axes[panel_count:]:
                unused.remove()
        for ax in axes[:panel_count]:
            ax.spines[["top", "right"]].set_visible(False)
            ax.tick_params(labelsize=9)
        return axes[:panel_count]


def get_part_style(part: str) -> dict[str, Any]:
    """Return the colour and marker of a part. The parts without random effects have one style."""
    return _PART_STYLES.get(part, SERIES_STYLES[2])


def format_label(label: object, max_length: int = 32) -> str:
    """Return a label from the data, shortened to `max_length` and escaped against Matplotlib's mathtext."""
    if isinstance(label, tuple):
        label = ":".join(map(str, label))
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(label))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[len(text) - max_length // 2 + 1 :]}"
    return text.replace("$", r"\$")


def set_labels(ax: Any, title: str = "", x: str = "", y: str = "") -> None:
    ax.set_title(title, loc="left", fontsize=10, fontweight="bold")
    ax.set_xlabel(x, fontsize=10)
    ax.set_ylabel(y, fontsize=10)


def are_numbers(levels: list[Any]) -> bool:
    """Return whether all of `levels` are finite numbers."""
    is_numeric = pd.api.types.infer_dtype(levels) in ("integer", "floating", "mixed-integer-float")
    return is_numeric and bool(np.isfinite(np.array(levels, dtype=float)).all())


def get_level_positions(levels: list[Any]) -> np.ndarray:
    """Return the x coordinate of each level: its value if all are numbers, and otherwise its index."""
    return np.array(levels if are_numbers(levels) else range(len(levels)), dtype=float)


def get_min_spacing(positions: np.ndarray) -> float:
    """Return the smallest distance between `positions`, or 1 if there is a single one."""
    return float(np.diff(np.sort(positions)).min()) if len(positions) > 1 else 1.0


def set_level_ticks(
    ax: Any, names: list[Any], positions: np.ndarray | None = None, max_count: int = 12, max_width: int = 30
) -> None:
    """Label up to `max_count` of `positions` (default 0, 1, ...), rotated if they exceed `max_width` characters."""
    positions = np.arange(len(names), dtype=float) if positions is None else positions
    order = np.argsort(positions)
    # Keep both ends, and drop a tick that would overlap its neighbour.
    min_distance, indices = np.ptp(positions) / max_count, [order[0]]
    for index in order[1:-1]:
        if min(positions[index] - positions[indices[-1]], positions[order[-1]] - positions[index]) > min_distance:
            indices.append(index)
    indices += list(order[1:][-1:])
    labels = [format_label(names[index], 16) for index in indices]
    rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    is_rotated = len(labels) * (max(map(len, labels)) + 1) > max_width
    ax.set_xticks(positions[indices], labels, **(rotation if is_rotated else {}))
    margin = max(0.7 * get_min_spacing(positions), 0.02 * np.ptp(positions))
    ax.set_xlim(positions.min() - margin, positions.max() + margin)


def add_legend(ax: Any, **options: Any) -> None:
    ax.legend(**{"frameon": False, "fontsize": 9} | options)


def add_grid(ax: Any) -> None:
    ax.grid(axis="y", color="#EEEEEE", linewidth=0.6)
    ax.set_axisbelow(True)
