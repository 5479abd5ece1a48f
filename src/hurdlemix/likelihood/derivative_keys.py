"""Keys of the partial derivatives in a jet: sorted strings of predictor keys, such as "cco" for d3 / dc2 do."""

from functools import cache
from itertools import combinations_with_replacement


@cache
def make_derivative_key(*keys: str) -> str:
    """Return the key of the derivative with respect to all of `keys`, each a predictor key or a derivative key."""
    return "".join(sorted("".join(keys)))


@cache
def list_derivative_keys(max_order: int, predictor_keys: str, hessian_keys: str = "") -> tuple[str, ...]:
    """Return the keys of all derivatives in `predictor_keys` up to `max_order`, lowest order first.

    The first derivatives of the Hessian in `hessian_keys` are added, for the gradient of a log determinant.
    """
    keys = {
        make_derivative_key(*combination)
        for order in range(max_order + 1)
        for combination in combinations_with_replacement(predictor_keys, order)
    }
    for first, second in combinations_with_replacement(hessian_keys, 2):
        for key in predictor_keys:
            keys |= {make_derivative_key(prefix, key) for prefix in ("", first, second, first + second)}
    return tuple(sorted(keys, key=lambda key: (len(key), key)))
