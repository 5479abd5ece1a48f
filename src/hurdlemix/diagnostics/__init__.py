"""Goodness of fit: frequency tables, residuals and model checks."""

from hurdlemix.diagnostics.checklist import Checks, check
from hurdlemix.diagnostics.frequency_table import frequencies
from hurdlemix.diagnostics.residual_table import residuals

__all__ = ["Checks", "check", "frequencies", "residuals"]
