"""The array types that every layer uses, their JSON form, and quick forms of NumPy calls that a fit repeats."""

import base64
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

# Little-endian at a fixed width, so that a file reads the same on every machine.
_DTYPES = {"float64": "<f8", "int64": "<i8", "bool": "|b1"}
_DTYPE_NAMES_BY_KIND = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}
_BLOCK_ELEMENT_COUNT = 1 << 19
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # its multiples, modulo 1, are a low-discrepancy sequence


def compute_max(array: Floats) -> float:
    """`array.max()`, NaN included, at a third of its fixed cost."""
    return array.item(array.argmax())


def compute_min(array: Floats) -> float:
    """As `compute_max`, for `array.min()`."""
    return array.item(array.argmin())


@lru_cache(maxsize=16)
def get_identity(size: int) -> Floats:
    """A read-only identity matrix."""
    matrix = np.eye(size)
    matrix.flags.writeable = False
    return matrix


def encode_array(array: np.ndarray) -> dict[str, Any]:
    """Return the array's dtype, shape and row-major bytes."""
    dtype = _DTYPE_NAMES_BY_KIND[array.dtype.kind]
    data = array.astype(_DTYPES[dtype]).tobytes()
    return {"dtype": dtype, "shape": list(array.shape), "base64": base64.b64encode(data).decode()}


def decode_array(node: dict[str, Any]) -> np.ndarray:
    """Invert `encode_array`. The result is read-only."""
    data = base64.b64decode(node["base64"], validate=True)
    return np.frombuffer(data, _DTYPES[node["dtype"]]).reshape(node["shape"])


def is_broadcast(matrix: np.ndarray) -> bool:
    """Whether all rows of `matrix` are one row in memory, as those of a design matrix of intercepts are."""
    return matrix.strides[0] == 0


def take_columns(array: np.ndarray, indices: Ints) -> np.ndarray:
    """Return `array[..., indices]` in C order. `take` is faster, but first copies an `array` that is not contiguous."""
    return array.take(indices, axis=-1) if array.flags.c_contiguous else np.ascontiguousarray(array[..., indices])


def split_indices(indices: Ints, block_size: int) -> list[Ints]:
    """Return consecutive blocks of at most `block_size` indices; none if `indices` is empty."""
    return [indices[start : start + block_size] for start in range(0, len(indices), block_size)]


def split_rows(row_count: int, row_size: int) -> list[slice]:
    """Return consecutive blocks of rows, each of a few megabytes if a row has `row_size` elements."""
    block_size = max(_BLOCK_ELEMENT_COUNT // max(row_size, 1), 1)
    return [slice(start, start + block_size) for start in range(0, row_count, block_size)]
