"""Pools the fits of multiply imputed tables."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hurdlemix import inference
from hurdlemix.api.fit import Fit
from hurdlemix.design import Spec, describe_options
from hurdlemix.errors import DataError, Problem, format_names
from hurdlemix.inference.pooled_tables import pool_coefficients, pool_term_tests
from hurdlemix.inference.pooling import Pooled
from hurdlemix.inference.problem_warnings import warn_of_problems


class PooledFits(Pooled):
    """Fits of one model to multiply imputed tables, from `hurdlemix.pool`.

    `wald_test`, `marginal_effects`, `marginal_means` and `total` take the arguments that they take on one fit.
    """

    coefficients = pool_coefficients
    test_terms = pool_term_tests
    wald_test = inference.wald_test
    marginal_effects = inference.marginal_effects
    marginal_means = inference.marginal_means
    total = inference.total

    def __repr__(self) -> str:
        return f"<hurdlemix.PooledFits {self.spec.options.formula!r}: {len(self.fits)} imputations>"


def pool(fits: Iterable[Fit]) -> PooledFits:
    """Combine fits of multiply imputed tables by Rubin's rules, with Barnard and Rubin's degrees of freedom.

    Args:
        fits: Two or more fits of one model, one for each imputed table.

    Raises:
        DataError: The fits are of different models.
    """
    if isinstance(fits, Mapping) or not isinstance(fits, Iterable):
        raise ValueError(f"pool takes a list of fits, one for each imputed table, not a {type(fits).__name__}.")
    items = tuple(fits)
    for number, fit in enumerate(items, start=1):
        if not isinstance(fit, Fit):
            raise ValueError(f"pool takes fits from hm.fit, but item {number} is a {type(fit).__name__}.")
    if len(items) < 2:
        raise ValueError(f"pool needs at least 2 fits, one for each imputed table, but it has {len(items)}.")
    for number, fit in enumerate(items[1:], start=2):
        for (name, first), (_, other) in zip(_iter_properties(items[0].spec), _iter_properties(fit.spec), strict=False):
            if first != other:
                raise DataError(
                    f"Fits 1 and {number} are of different models, so they cannot be pooled: {name} is {first!r} in "
                    f"one and {other!r} in the other."
                )
    warn_of_problems(_list_problems(items))
    return PooledFits(items)


def _iter_properties(spec: Spec) -> Iterator[tuple[str, Any]]:
    """Yield what defines a model, by name. Each name depends only on the values before it."""
    yield "the response", spec.response
    for name, value in describe_options(spec.options).items():
        if name != "formula" and name not in spec.parts:
            yield f"{name}=", value
    for name, part in spec.parts.items():
        yield f"the {name} part", "".join(part.formula.split()).replace("+", " + ").replace("|", " | ")
    for name, levels in spec.predictors.items():
        yield f"the list of levels of {name!r}", levels and list(levels)


def _list_problems(fits: tuple[Fit, ...]) -> Iterator[Problem]:
    if numbers := [number for number, fit in enumerate(fits, start=1) if not fit.converged]:
        message = f"The pooled results are unreliable, because these fits did not converge: {format_names(numbers)}."
        yield Problem("not_converged", message)
    if len(row_counts := {fit.nobs for fit in fits}) > 1:
        yield Problem(
            "dropped_rows",
            f"The fits have from {min(row_counts):,} to {max(row_counts):,} rows, but imputations of one table have "
            "equally many: check that the incomplete table is not among them.",
        )
