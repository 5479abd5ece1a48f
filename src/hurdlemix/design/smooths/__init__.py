"""Penalised regression splines in mixed-model form, with the meanings and defaults of mgcv's `s()`."""

from hurdlemix.design.smooths.spec import SmoothBlock, SmoothSpec, fit_smooth

__all__ = ["SmoothBlock", "SmoothSpec", "fit_smooth"]
