"""Factorising the outer effects' posterior precision, or updating an earlier inverse where that is as accurate.

When many levels are crossed at random, the precision is dense but its elements between levels are small. Its cubic
cost would then dominate a fit, although it changes little from one evaluation to the next.
"""

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.submodel import SubmodelData
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout
from hurdlemix.linalg.factorization import Factorization
from hurdlemix.linalg.perturbation import PerturbedFactorization, ReferenceInverse, SubblockLayout

_RIDGES = 4.0 ** np.arange(15) - 1  # a positive ridge is needed only far from a mode
_MAX_COUPLING = 0.004  # an update's relative error in the information about an outer variance is 2 to 3 times this
_MAX_RELATIVE_CHANGE = 0.3  # with more, an update does not even give a useful Newton step


class OuterPrecision:
    """Keeps the latest exact inverse as a reference, if its largest block has at least `min_updated_size` effects."""

    def __init__(self, submodel: SubmodelData, layout: BlockDiagonalLayout, min_updated_size: int) -> None:
        self._layout = layout
        self._subblock_layout = SubblockLayout(layout, [term.effect_indices.T for term in submodel.outer_terms])
        self._diagonal_indices = layout.get_flat_indices(*[np.arange(submodel.outer_effect_count)] * 2)
        self._allows_updates = layout.block_members[-1].shape[1] >= min_updated_size
        self._reference: ReferenceInverse | None = None
        self._latest_subblocks: tuple[Factorization, list[Floats]] | None = None

    @property
    def has_reference(self) -> bool:
        return self._reference is not None

    def discard_reference(self) -> None:
        """Make every factorisation exact until `refine_factorization` is next called."""
        self._reference = None

    def factorize_matrix(self, information: Floats) -> Factorization | None:
        """Add the prior's precision to the flat `information`, in place, and factorise it well enough for a step."""
        information[self._diagonal_indices] += 1
        if self._reference is not None:
            update = PerturbedFactorization(self._reference, information)
            if update.relative_change < _MAX_RELATIVE_CHANGE:
                return update
        return self._factorize_exactly(information)

    def refine_factorization(self, factorization: Factorization, max_error: float) -> Factorization | None:
        """Return one whose error in the log-likelihood, and in its gradient in standard errors, is within `max_error`.

        The caller must need its inverse, which becomes the reference if it is exact.
        """
        if isinstance(factorization, PerturbedFactorization):
            # Over m effects, a variance's score has an error of m times that of one effect, and an SD of sqrt(2 m).
            total_change = factorization.relative_change * len(self._diagonal_indices) ** 0.5
            if factorization.reference.coupling * max(total_change, total_change**2) < max_error:
                return factorization
            if (exact := self._factorize_exactly(factorization.elements)) is None:
                return None
            factorization = exact
        if self._latest_subblocks and self._latest_subblocks[0] is factorization:
            reference = ReferenceInverse(self._subblock_layout, self._latest_subblocks[1], factorization)
            self._reference = reference if reference.coupling < _MAX_COUPLING else None
        self._latest_subblocks = None
        return factorization

    def _factorize_exactly(self, precision: Floats) -> Factorization | None:
        self._reference = self._latest_subblocks = None
        for ridge in _RIDGES:
            elements = precision.copy()
            elements[self._diagonal_indices] += ridge
            if factorization := self._layout.factorize_matrix(elements):
                if self._allows_updates and not ridge:
                    self._latest_subblocks = factorization, self._subblock_layout.get_subblocks(precision)
                return factorization
        return None
