"""The rows to average over in each fit of a pool. A single fit is a set of one."""

from collections.abc import Callable
from typing import Any

from hurdlemix.errors import DataError
from hurdlemix.inference.averages import Sample
from hurdlemix.inference.estimand import Estimand
from hurdlemix.inference.pooling import FitOrPool, list_fits


class SampleSet:
    """One `Sample` for each fit, built with the same arguments.

    Attributes:
        first: The sample that defines the table's rows, which are the same for all.
    """

    def __init__(self, fit: FitOrPool, method_name: str, data: Any = None, **options: Any) -> None:
        self.fit, self.samples = fit, [Sample(each, method_name, data, **options) for each in list_fits(fit)]
        self.first = self.samples[0]
        for number, sample in enumerate(self.samples[1:], start=2):
            if not sample.subsets.astype(object).equals(self.first.subsets.astype(object)):
                raise DataError(
                    f"by= makes different subsets in fits 1 and {number}, so they cannot be pooled: use columns whose "
                    "values occur in every imputation."
                )

    @property
    def has_separation(self) -> bool:
        return any(sample.fit.profiles for sample in self.samples)

    def compute_estimands(self, function: Callable[[Sample], Estimand]) -> list[Estimand]:
        return [function(sample) for sample in self.samples]
