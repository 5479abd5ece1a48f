"""How `theta` encodes the loadings, autocorrelation and range of one structured term or smooth."""

from dataclasses import dataclass

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import Design
from hurdlemix.likelihood.values import ProcessValues


@dataclass(frozen=True)
class ProcessLayout:
    """`theta[slice]` holds `scale * loadings[pattern]`, then each latent's atanh(rho) and log(range)."""

    slice: slice
    pattern: Flags  # (part_count, latent_count)
    scale: float  # the root mean square over the rows of what a unit loading adds to the predictor
    parameter_names: tuple[str, ...]  # of one latent process

    @classmethod
    def from_coupling(
        cls, start: int, part_count: int, coupling: str, scale: float, parameter_names: tuple[str, ...]
    ) -> "ProcessLayout":
        """Return the layout whose parameters begin at index `start` of `theta`."""
        ones = np.ones((part_count, part_count), dtype=bool)
        pattern = {"correlated": np.tril(ones), "independent": np.eye(part_count, dtype=bool), "shared": ones[:, :1]}
        size = np.count_nonzero(pattern[coupling]) + pattern[coupling].shape[1] * len(parameter_names)
        return cls(slice(start, start + int(size)), pattern[coupling], scale, parameter_names)

    @property
    def loading_indices(self) -> Ints:
        """The indices in `theta` of `loadings[pattern]`."""
        return self.slice.start + np.arange(np.count_nonzero(self.pattern))

    @property
    def parameter_indices(self) -> Ints:
        """The indices in `theta` of the processes' parameters, shape (latent_count, len(parameter_names))."""
        indices = np.arange(self.slice.start + np.count_nonzero(self.pattern), self.slice.stop)
        return indices.reshape(self.pattern.shape[1], len(self.parameter_names))

    def decode_values(self, term_theta: Floats) -> ProcessValues:
        """Return the values that `term_theta = theta[slice]` encodes."""
        loadings, count = np.zeros(self.pattern.shape), np.count_nonzero(self.pattern)
        loadings[self.pattern] = term_theta[:count] / self.scale
        encoded = term_theta[count:].reshape(self.parameter_indices.shape)
        return ProcessValues(loadings, decode_parameters(self.parameter_names, encoded)[0])

    def encode_values(self, values: ProcessValues) -> Floats:
        """Return `theta[slice]`, the inverse of `decode_values`."""
        encoded = encode_parameters(self.parameter_names, values.parameters)
        return np.append(values.loadings[self.pattern] * self.scale, encoded)


def decode_parameters(names: tuple[str, ...], encoded: Floats) -> tuple[Floats, Floats]:
    """Return parameters in natural units and their elementwise derivatives; the last axis follows `names`."""
    is_range = np.array([name == "range" for name in names], dtype=bool)
    values = np.where(is_range, np.exp(encoded), np.tanh(encoded))
    return values, np.where(is_range, values, 1 - values**2)


def encode_parameters(names: tuple[str, ...], values: Floats) -> Floats:
    """Return the inverse of `decode_parameters`."""
    is_range = np.array([name == "range" for name in names], dtype=bool)
    with np.errstate(all="ignore"):
        return np.where(is_range, np.log(values), np.arctanh(values))


def make_process_layouts(design: Design, start: int) -> dict[str, ProcessLayout]:
    """Return the layout of each structured term and smooth, with parameters from index `start` on."""
    layouts = {}
    for name, term in design.spec.structured.items():
        by = design.rows.structured[name].by
        variance = 1.0 if by is None else np.average(np.square(by), weights=design.weights)
        variance *= term.matrix.diagonal().mean() if term.kind == "known" else 1
        layouts[name] = ProcessLayout.from_coupling(
            start, len(term.parts), term.coupling, float(np.sqrt(variance)) or 1.0, term.parameter_names
        )
        start = layouts[name].slice.stop
    for index, name in enumerate(design.spec.smooths):
        layouts[name] = ProcessLayout.from_coupling(start + index, 1, "independent", 1.0, ())
    return layouts
