"""Independent standard normal effects as a process, for a bar beside structured terms."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.types import StructuredRows
from hurdlemix.latent.process import LatentProcess, ProcessParameter, ProcessPrior, RowNodes


@dataclass(frozen=True)
class IndependentProcess(LatentProcess):
    level_count: int

    @property
    def node_count(self) -> int:
        return self.level_count

    @property
    def parameters(self) -> tuple[ProcessParameter, ...]:
        return ()

    @property
    def precision_pattern(self) -> tuple[Ints, Ints]:
        return np.arange(self.level_count), np.arange(self.level_count)

    def build_prior(self, parameters: Floats) -> ProcessPrior:
        return ProcessPrior(np.ones(self.level_count), np.zeros((0, self.level_count)), 0.0, np.zeros(0), np.asarray)

    def locate_rows(self, rows: StructuredRows) -> RowNodes:
        return RowNodes(rows.codes[:, np.newaxis])

    def extend_nodes(self, rows: StructuredRows, parameters: Floats) -> tuple[LatentProcess, Ints]:
        level_count = max(self.level_count, int(rows.codes.max(initial=0)) + 1)
        return IndependentProcess(level_count), np.arange(self.level_count)
