"""The function that the optimiser takes, and its derivatives at one point."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.optimize.constraints import LinearConstraints
from hurdlemix.optimize.options import MAX_MAGNITUDE


@dataclass
class Evaluation:
    """A value, its gradient (n,) and its Hessian (n, n). Derivatives that were not requested are zero."""

    value: float
    gradient: Floats
    hessian: Floats

    @classmethod
    def allocate_zeros(cls, size: int) -> "Evaluation":
        return cls(0.0, np.zeros(size), np.zeros((size, size)))

    @property
    def is_finite(self) -> bool:
        """False for NaN too, and for numbers whose squares could overflow."""
        return bool(abs(self.value) + np.abs(self.gradient).sum() + np.abs(self.hessian).sum() < MAX_MAGNITUDE)

    def extrapolate_to(self, step: Floats) -> "Evaluation":
        """Return the second-order Taylor expansion at `step` (n,) from this point."""
        gradient = self.gradient + self.hessian @ step
        return Evaluation(float(self.value + (self.gradient + gradient) @ step / 2), gradient, self.hessian)

    def __add__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(self.value + other.value, self.gradient + other.gradient, self.hessian + other.hessian)

    def __sub__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(self.value - other.value, self.gradient - other.gradient, self.hessian - other.hessian)

    def set_summand(self, indices: Ints, summand: "Evaluation") -> None:
        """Include a summand that is a function of the parameters at `indices`, on which no other depends."""
        self.value += summand.value
        self.gradient[indices], self.hessian[np.ix_(indices, indices)] = summand.gradient, summand.hessian

    def add_in_place(self, other: "Evaluation") -> None:
        self.value += other.value
        self.gradient += other.gradient
        self.hessian += other.hessian

    @staticmethod
    def sum_in_place(terms: list["Evaluation"]) -> "Evaluation":
        """Return the total, accumulated in the first term's arrays."""
        for term in terms[1:]:
            terms[0].add_in_place(term)
        return terms[0]


class Objective(Protocol):
    """A function to maximise, whose parameters are scaled so that 1 is a large change."""

    @property
    def has_exact_hessian(self) -> bool:
        """If false, the Hessian only preconditions the steps, and the final one comes from finite differences."""

    @property
    def noise_tolerance(self) -> float:
        """The decrease in value that is accepted on a step that the gradients show to be an ascent."""

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        """Return linear constraints that `theta` satisfies, and that only feasible points satisfy."""

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation: ...


@runtime_checkable
class HessianCompletion(Protocol):
    """An optional method of an `Objective` whose Hessian is inexact, tried before finite differences."""

    def complete_hessian(self, theta: Floats, evaluation: Evaluation) -> Floats | None:
        """Return the accurate Hessian (n, n) given `evaluation` at `theta`, or `None`."""


@runtime_checkable
class Retraction(Protocol):
    """An optional method of an `Objective` that knows the curves along which its ridges run."""

    def retract_step(self, theta: Floats, step: Floats) -> Floats:
        """Return the displacement (n,) along a curve from `theta` whose tangent is `step`."""
