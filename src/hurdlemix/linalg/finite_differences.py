"""Numerical derivatives: finite differences and the complex step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats

_COMPLEX_STEP = 1e-30


def compute_derivative(function: Callable[[float], Any], step: float, base_value: Any = None) -> Floats:
    """Return the derivative of `function(offset)` at `offset = 0`, with the shape of its value.

    The difference is central, `(f(h) - f(-h)) / 2h` with error O(h^2). If `base_value = f(0)` is given it is forward,
    `(f(h) - f(0)) / h` with error O(h), and takes one evaluation.
    """
    if base_value is None:
        return (np.asarray(function(step)) - function(-step)) / (2 * step)
    return (np.asarray(function(step)) - base_value) / step


def compute_jacobian(
    function: Callable[[Floats], Any],
    point: Floats,
    step: float | Floats,
    directions: Floats | None = None,
    base_value: Any = None,
) -> Floats:
    """Return the directional derivatives of `function` at `point`, with shape (direction_count, *value_shape).

    Args:
        function: Maps an array like `point` to a scalar or an array.
        point: Shape (parameter_count,).
        step: The step length; a scalar, or shape (direction_count,).
        directions: Shape (direction_count, parameter_count). The default is the coordinate axes.
        base_value: `function(point)`, which selects forward differences; see `compute_derivative`.
    """
    directions = np.eye(len(point)) if directions is None else directions
    if not len(directions):
        return np.zeros((0, *np.shape(function(point) if base_value is None else base_value)))

    def differentiate_along(direction: Floats, length: float) -> Floats:
        return compute_derivative(lambda offset: function(point + offset * direction), length, base_value)

    return np.array(list(map(differentiate_along, directions, np.broadcast_to(step, len(directions)))))


def compute_gradient_and_hessian(
    function: Callable[[Floats], Any], point: Floats, step: float
) -> tuple[Floats, Floats]:
    """Return the gradient (n,) and Hessian (n, n) of a scalar function from n^2 + n + 1 values, with error O(step^2).

    Mixed derivatives use the seven-point formula, Abramowitz and Stegun 25.3.27.
    """
    offsets, base_value = step * np.eye(len(point)), function(point)
    forward, backward = (np.array([function(point + sign * offset) for offset in offsets]) for sign in (1, -1))
    hessian = np.diag(forward + backward - 2 * base_value)
    for i, j in zip(*np.triu_indices(len(point), 1), strict=True):
        diagonal_sum = function(point + offsets[i] + offsets[j]) + function(point - offsets[i] - offsets[j])
        hessian[i, j] = hessian[j, i] = (diagonal_sum - 2 * base_value - hessian[i, i] - hessian[j, j]) / 2
    return (forward - backward) / (2 * step), hessian / step**2


def compute_complex_step_jacobian(function: Callable[[Any], Any], point: Floats) -> Floats:
    """Return `Im f(x + ih) / h` along each axis, with shape (parameter_count, *value_shape), exact to rounding.

    `function` must be analytic, and map a stack of points (parameter_count, parameter_count) to a stack of values.
    Reference: Squire and Trapp (1998), SIAM Review 40, 110-112.
    """
    return function(point + 1j * _COMPLEX_STEP * np.eye(len(point))).imag / _COMPLEX_STEP
