"""One model fitted to each of many outcomes."""

from hurdlemix.api.many.fitting import fit_many
from hurdlemix.api.many.results import ManyFits

__all__ = ["ManyFits", "fit_many"]
