"""A self-contained HTML report of a fit."""

from hurdlemix.presentation.report.page import report

__all__ = ["report"]
