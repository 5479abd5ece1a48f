"""Newton's method for the mode of the outer effects, warm-started from the previous parameters' mode."""

from dataclasses import replace

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.likelihood.integrators.order import QuadratureOrder
from hurdlemix.likelihood.integrators.outer_log_joint import OuterApproximation, OuterLogJoint

_MAX_ITERATIONS = 30
_MAX_BACKTRACKS = 6
_MAX_STEP = 3.0  # in prior SDs
_FAILURE_DECREMENT = 0.1  # on the squared Newton decrement

_MAX_UPDATE_ERROR, _UPDATE_ERROR_PER_TOLERANCE = 1e-3, 30.0  # see `OuterPrecision`

# Below these, the next Newton iterate is likely to be the last. They affect only the speed.
_SHORT_SQUARED_DISTANCE = 2e-3  # from the cached parameters
_SMALL_DECREMENT = 30.0


class OuterModeSearch:
    """The latest mode, from which the next search starts.

    Attributes:
        effects: (outer_effect_count,) the mode.
        parameters: (parameter_count,) the linear parameters that it belongs to.
        order: The quadrature order that it belongs to.
        sensitivity: (outer_effect_count, parameter_count) its derivative in the parameters. The caller updates it.
    """

    def __init__(self, log_joint: OuterLogJoint) -> None:
        self._log_joint, submodel = log_joint, log_joint.submodel
        self.effects: Floats = np.zeros(submodel.outer_effect_count)
        self.parameters: Floats = np.zeros(len(submodel.parameter_indices))
        self.order: QuadratureOrder | None = None
        self.sensitivity: Floats = np.zeros((len(self.effects), len(self.parameters)))

    def extrapolate_mode(self, linear_parameters: Floats) -> Floats:
        """Return the latest mode's linear extrapolation, shape (outer_effect_count,), moved by at most a prior SD."""
        shift = self.sensitivity @ (linear_parameters - self.parameters)
        return self.effects + shift / max(1, np.abs(shift).max())

    def find_mode(
        self,
        linear_parameters: Floats,
        order: QuadratureOrder,
        tolerance: float,
        needs_derivatives: bool = False,
        needs_inverse: bool = True,
    ) -> OuterApproximation | None:
        """Run Newton's method from the cached mode's linear extrapolation. Return `None` if it finds no mode.

        `tolerance` is on the squared Newton decrement. Unless `needs_inverse`, the factorisation may be approximate.
        """

        def expand_at(effects: Floats, is_likely_final: bool) -> OuterApproximation | None:
            point = self._log_joint.submodel.make_point(linear_parameters, effects)
            return self._log_joint.expand_at(point, order, needs_derivatives and is_likely_final)

        displacement = linear_parameters - self.parameters
        start = self.extrapolate_mode(linear_parameters)
        current = expand_at(start, bool(displacement @ displacement < _SHORT_SQUARED_DISTANCE))
        if current is None:
            return None
        # At a low inner order the value and the gradient are inconsistent, and a monotone test could cycle.
        max_log_joint = -np.inf
        for _ in range(_MAX_ITERATIONS):
            decrement, max_log_joint = current.decrement, max(max_log_joint, current.log_joint)
            if not decrement > tolerance:
                break
            current.retained_posteriors.clear()
            step = current.newton_step * min(1, _MAX_STEP / np.abs(current.newton_step).max())
            for _ in range(_MAX_BACKTRACKS):
                trial = expand_at(current.effects + step, decrement < _SMALL_DECREMENT)
                if trial and (trial.log_joint > max_log_joint or trial.decrement < min(decrement, 1)):
                    break
                step = step / 3
            else:
                break
            current = trial
        if needs_inverse:  # in a finite difference, its error must be of second order in the step
            max_error = min(_UPDATE_ERROR_PER_TOLERANCE * tolerance, _MAX_UPDATE_ERROR)
            if (
                factorization := self._log_joint.precision.refine_factorization(current.factorization, max_error)
            ) is None:
                return None
            if factorization is not current.factorization:
                current = replace(current, factorization=factorization)
        if not current.decrement < _FAILURE_DECREMENT:
            return None
        self.parameters, self.effects = linear_parameters.copy(), current.effects + current.newton_step
        self.order = order
        return current
