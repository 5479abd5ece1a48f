"""Jets: a function's value with its partial derivatives, and the chain rule on them.

A key lists the predictors differentiated by, in alphabetical order: "" is the value, "ccd" a third derivative.
An absent key means that the derivative is zero.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import product
from operator import mul
from typing import Any

import numpy as np

from hurdlemix.arrays import Floats
from hurdlemix.distributions.numerics.elementary import compute_expm1

Jet = dict[str, Floats]
Keys = tuple[str, ...]
# Linear predictors by key: arrays, or a float for a predictor that is constant.
Predictors = Mapping[str, Any]
VALUE_KEYS: Keys = ("",)


@cache
def get_max_order(keys: Keys) -> int:
    """Return the highest derivative order among `keys`."""
    return max(map(len, keys))


@cache
def select_keys(keys: Keys, predictor_keys: str) -> Keys:
    """Return the keys that involve only `predictor_keys`."""
    return tuple(key for key in keys if set(key) <= set(predictor_keys))


def make_dispersion_jet(terms: list[Floats], plus: Floats) -> Jet:
    """Return the jet of a function of d alone, from its successive derivatives and a term to add to its value."""
    return dict(zip(("", "d", "dd"), [terms[0] + plus, *terms[1:]], strict=False))


def compose_jet(outer: Sequence[Floats | None], inner: Jet, keys: Keys, onto: Jet | None = None) -> Jet:
    """Return the jet of g(inner) by Faà di Bruno's formula, in new arrays apart from the value.

    Args:
        outer: g and its successive derivatives at the inner value. `None` omits that order's terms.
        inner: The jet of the argument.
        keys: The derivatives to compute.
        onto: A jet to add the result to, in place. Its arrays must be distinct, writable and of the full shape.
    """
    products, terms = _plan_composition(keys, tuple(inner), tuple([term is not None for term in outer]))
    partial_products: list = list(outer)
    for index, key in products:
        partial_products.append(partial_products[index] * inner[key])
    jet = {} if onto is None else onto
    if outer[0] is not None:
        _add_term(jet, "", outer[0])
    for key, index, last_key, multiplicity in terms:
        term = partial_products[index] * inner[last_key]
        _add_term(jet, key, term if multiplicity == 1 else term * multiplicity)
    return jet


def substitute_jet(outer: Jet, inner: Jet, keys: Keys) -> Jet:
    """Return the jet of g(inner, ...), where the first argument of g is a function of the predictors.

    Args:
        outer: The jet of g at the inner value, in which "c" denotes the first argument. Any other key denotes a
            predictor on which g depends directly.
        inner: The jet of the first argument. Its value is not used.
        keys: The derivatives to compute.
    """
    jet: Jet = {}
    for key in keys:
        terms = [
            reduce(mul, [inner[block] for block in blocks] + [multiplicity] * (multiplicity > 1), outer[outer_key])
            for (outer_key, blocks), multiplicity in _expand_substitution(key).items()
            if outer_key in outer and all(block in inner for block in blocks)
        ]
        if terms:
            jet[key] = sum(terms[1:], terms[0])
    return jet


@cache
def list_outer_keys(keys: Keys, inner_keys: Keys, predictor_keys: str) -> Keys:
    """Return the keys that `substitute_jet` needs of an outer function of `predictor_keys`."""
    required = {
        outer_key for key in keys for outer_key, blocks in _expand_substitution(key) if set(blocks) <= set(inner_keys)
    }
    return select_keys(tuple(sorted(required, key=lambda key: (len(key), key))), predictor_keys)


def compute_log1mexp_jet(hazard: Jet, keys: Keys, sign: int = 1, onto: Jet | None = None) -> Jet:
    """Return the jet of sign * log(1 - exp(-hazard)). `onto` is as in `compose_jet`."""
    return compose_jet(_differentiate_log1mexp(-hazard[""], get_max_order(keys), sign), hazard, keys, onto)


def _add_term(jet: Jet, key: str, term: Floats) -> None:
    if key in jet:
        jet[key] += term
    else:
        jet[key] = term


def _differentiate_log1mexp(log_zero_probability: Floats, max_order: int, sign: int) -> list[Floats]:
    zero_probability = np.exp(log_zero_probability)
    negated = compute_expm1(log_zero_probability, zero_probability)  # -(1 - exp(-hazard))
    derivatives = [np.log(-negated) if sign > 0 else -np.log(-negated)]
    if max_order > 0:
        derivatives.append(zero_probability / (-negated if sign > 0 else negated))
    if max_order > 1:
        derivatives.append(derivatives[1] / negated)
    if max_order > 2:
        derivatives.append(derivatives[2] * (1 + 2 / negated))
    return derivatives


@cache
def _plan_composition(keys: Keys, inner_keys: Keys, has_order: tuple[bool, ...]) -> tuple[list, list]:
    """Return the partial products to form once, and each term as (key, product index, last factor, multiplicity)."""
    index_by_prefix: dict[tuple, int] = {(order,): order for order in range(len(has_order))}
    products, terms = [], []
    for key in filter(None, keys):
        for blocks, multiplicity in sorted(_count_partitions(key).items(), key=lambda item: -len(item[0])):
            if not has_order[len(blocks)] or not set(blocks) <= set(inner_keys):
                continue
            prefix: tuple = (len(blocks),)
            for block in blocks[:-1]:
                if (*prefix, block) not in index_by_prefix:
                    products.append((index_by_prefix[prefix], block))
                    index_by_prefix[(*prefix, block)] = len(index_by_prefix)
                prefix = (*prefix, block)
            terms.append((key, index_by_prefix[prefix], blocks[-1], multiplicity))
    return products, terms


@cache
def _expand_substitution(key: str) -> Counter[tuple[str, Keys]]:
    """Return the multiplicity of each (outer key, inner keys) product in one derivative of g(inner, ...)."""
    terms: Counter[tuple[str, Keys]] = Counter()
    for is_direct in product(*[(False,) if predictor == "c" else (False, True) for predictor in key]):
        direct = "".join(predictor for predictor, flag in zip(key, is_direct, strict=True) if flag)
        indirect = "".join(predictor for predictor, flag in zip(key, is_direct, strict=True) if not flag)
        for blocks, multiplicity in _count_partitions(indirect).items():
            terms["c" * len(blocks) + direct, blocks] += multiplicity
    return terms


def _count_partitions(key: str) -> Counter[Keys]:
    return Counter(tuple(sorted(blocks, key=lambda block: (len(block), block))) for blocks in _iter_partitions(key))


def _iter_partitions(key: str) -> Iterator[list[str]]:
    if not key:
        yield []
        return
    for blocks in _iter_partitions(key[1:]):
        yield [key[0], *blocks]
        for index, block in enumerate(blocks):
            yield [*blocks[:index], key[0] + block, *blocks[index + 1 :]]
