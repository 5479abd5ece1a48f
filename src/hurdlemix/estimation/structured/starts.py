"""Starting points with structured terms and smooths, in the order in which they are tried."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Design
from hurdlemix.estimation.estimability import Estimable
from hurdlemix.estimation.options import WARM_START_SD
from hurdlemix.estimation.starts import START_SETTINGS, StartGenerator, StartSettings
from hurdlemix.estimation.structured.options import AUXILIARY_START_SD, START_SHIFTS
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.likelihood.process_layout import encode_parameters
from hurdlemix.likelihood.values import ParameterValues


class StructuredStarts:
    """Extends the starts of the coefficients and bars.

    Attributes:
        first: The first start, without the ranges and autocorrelations, which depend on the processes.
        min_count: The number of starts that are always tried: a shared effect has a maximum for each sign.
        is_multimodal: Whether further starts are worth trying while they are cheap.
    """

    def __init__(self, design: Design, estimable: Estimable, warm: ParameterValues | None) -> None:
        self.spec, self.layout, self.warm = design.spec, estimable.layout, warm
        self.generator = StartGenerator(design, estimable, warm)
        self.first = self._append_loadings(self.generator.first, START_SETTINGS[0], warm)
        couplings = [term.coupling for term in self.spec.structured.values()]
        couplings += [factor.coupling for factor in self.spec.factors.values()]
        self.min_count = 1 + (warm is None and "shared" in couplings)
        self.is_multimodal = warm is None and self.generator.initial_count > 1

    def iterate_starts(self, submodel: LatentSubmodel) -> Iterator[Floats]:
        for index, (start, settings) in enumerate(zip(self.generator, cycle(START_SETTINGS))):
            warm = None if index else self.warm
            theta = self._append_loadings(start, settings, warm)
            for component in submodel.components:
                if (parameters := component.parameters) and not self._has_values(component.name, warm):
                    term = self.layout.structured[component.name]
                    encoded = encode_parameters(term.parameter_names, np.array([each.start for each in parameters]))
                    shifts = [START_SHIFTS[name][index % len(START_SHIFTS[name])] for name in term.parameter_names]
                    theta[term.parameter_indices[component.latent_index]] = encoded + shifts
            yield theta

    def _append_loadings(self, start: Floats, settings: StartSettings, warm: ParameterValues | None) -> Floats:
        theta = np.pad(start, (0, self.layout.size - len(start)))
        sds = {"count": settings.count_sd, "occurrence": settings.occurrence_sd}
        for name, term in self.layout.structured.items():
            parts = (
                self.spec.structured[name].parts if name in self.spec.structured else (self.spec.smooths[name].part,)
            )
            rows, columns = term.pattern.nonzero()
            is_pivot = (rows == columns) | (term.pattern.shape[1] == 1)
            if warm and self._has_values(name, warm):
                theta[term.slice] = term.encode_values(warm.structured[name])
                pivots = term.loading_indices[is_pivot]
                theta[pivots] = np.copysign(np.hypot(theta[pivots], WARM_START_SD), theta[pivots])
            else:
                theta[term.loading_indices] = (
                    is_pivot * np.array([sds.get(part, AUXILIARY_START_SD) for part in parts])[rows]
                )
        return theta

    def _has_values(self, name: str, warm: ParameterValues | None) -> bool:
        values = warm.structured.get(name) if warm else None
        return values is not None and values.loadings.shape == self.layout.structured[name].pattern.shape
