"""Hurdle generalised linear mixed models, fitted by their exact joint likelihood.

Start with `fit(formula, data)`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hurdlemix import datasets
    from hurdlemix.api.compare import compare, compare_families
    from hurdlemix.api.fit import Fit, load
    from hurdlemix.api.many import ManyFits, fit_many
    from hurdlemix.api.model import Model, fit
    from hurdlemix.api.pooling import PooledFits, pool
    from hurdlemix.api.power import power
    from hurdlemix.api.regressor import HurdleRegressor as HurdleRegressor
    from hurdlemix.distributions import (
        NB1,
        NB2,
        Beta,
        BetaBinomial,
        Binomial,
        ComPoisson,
        Gamma,
        GenGamma,
        GenPoisson,
        Geometric,
        Hurdle,
        LogNormal,
        Poisson,
        Tweedie,
    )
    from hurdlemix.errors import DataError, FitWarning, FormulaError, Problem
    from hurdlemix.parameters import Parameters
    from hurdlemix.tables import read_table

__version__ = "0.2.0"

# HurdleRegressor is left out, so that `import *` and `help` do not need scikit-learn.
__all__ = [
    "NB1",
    "NB2",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "ComPoisson",
    "DataError",
    "Fit",
    "FitWarning",
    "FormulaError",
    "Gamma",
    "GenGamma",
    "GenPoisson",
    "Geometric",
    "Hurdle",
    "LogNormal",
    "ManyFits",
    "Model",
    "Parameters",
    "Poisson",
    "PooledFits",
    "Problem",
    "Tweedie",
    "compare",
    "compare_families",
    "datasets",
    "fit",
    "fit_many",
    "load",
    "pool",
    "power",
    "read_table",
]

# Names load on first use, so that `hurdlemix --help` does not wait for pandas. Any other is a distribution.
_MODULES = {
    name: module
    for module, names in {
        "api.model": ["fit", "Model"],
        "api.fit": ["Fit", "load"],
        "api.compare": ["compare", "compare_families"],
        "api.many": ["fit_many", "ManyFits"],
        "api.pooling": ["pool", "PooledFits"],
        "api.power": ["power"],
        "api.regressor": ["HurdleRegressor"],
        "parameters": ["Parameters"],
        "tables": ["read_table"],
        "errors": ["DataError", "FitWarning", "FormulaError", "Problem"],
    }.items()
    for name in names
}


def __getattr__(name: str) -> Any:
    if name not in __all__ and name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "datasets":
        return import_module("hurdlemix.datasets")
    globals()[name] = getattr(import_module(f"hurdlemix.{_MODULES.get(name, 'distributions')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
