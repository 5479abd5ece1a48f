"""`log1p` and `expm1` by way of `log` and `exp`, which NumPy computes in under half the time without AVX-512."""

import numpy as np

from hurdlemix.arrays import Floats

_MIN_DIRECT_EXPM1 = 1 / 64  # from this magnitude, `exp(x) - 1` has a relative error under 1e-14


def compute_log1p(x: Floats, rounded_sum: Floats) -> Floats:
    """Return log(1 + x) for finite x > -1 to full relative accuracy, given `rounded_sum` = 1 + x."""
    correction = 1 - rounded_sum
    correction += x  # exactly the rounding error of the sum
    correction /= rounded_sum
    correction += np.log(rounded_sum)
    return correction


def compute_expm1(x: Floats, exponential: Floats) -> Floats:
    """Return exp(x) - 1 for x <= 0, given `exponential` = exp(x)."""
    return np.expm1(x, out=np.asarray(exponential - 1), where=x > -_MIN_DIRECT_EXPM1)
