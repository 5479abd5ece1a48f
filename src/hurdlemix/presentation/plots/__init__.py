"""Matplotlib figures of a fit."""

from hurdlemix.presentation.plots.registry import PLOTS, plot

__all__ = ["PLOTS", "plot"]
