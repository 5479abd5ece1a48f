"""Intervals and tests beyond Wald's: profile likelihood, the bootstrap, the sandwich and likelihood ratios."""

from hurdlemix.resampling.intervals import confint

__all__ = ["confint"]
