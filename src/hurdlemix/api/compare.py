"""Model comparison by information criteria and likelihood-ratio tests."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.api.fit import Fit, make_fit
from hurdlemix.design import build_design, derive_options, make_options
from hurdlemix.design.types import Design
from hurdlemix.distributions import FAMILIES, Family
from hurdlemix.errors import DataError, FitWarning, FormulaError
from hurdlemix.inference.prediction import predict_estimates
from hurdlemix.likelihood.layout import MEAN_PARTS
from hurdlemix.resampling.nesting import find_null_distribution
from hurdlemix.resampling.ratio import compute_ratio_test, uses_laplace
from hurdlemix.resampling.refits import Seed, count_design_elements
from hurdlemix.runtime.workers import map_each
from hurdlemix.tables import to_frame

_MEASURE_COLUMNS = ["n_params", "loglik", "delta_loglik", "aic", "delta_aic", "bic", "delta_bic"]
_MEASURE_COLUMNS += ["zeros_observed", "zeros_fitted"]
_TEST_COLUMNS = ["against", "statistic", "df", "p_value", "null"]


def compare(
    *fits: Fit,
    names: Sequence[str] | None = None,
    corrected: bool = True,
    bootstrap: int = 0,
    seed: Seed = None,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Compare fits of the same rows by information criteria and, where they are nested, by likelihood ratio.

    Each fit is tested against the largest of the others that is nested in it. The null distribution
    allows for a variance, a dispersion or a probability of structural zeros on the boundary of its range. Fits with
    `reml=True` are refitted by maximum likelihood unless all have the same fixed terms.

    Args:
        *fits: Fits of one response on the same rows.
        names: A name for each fit. By default, the options in which the fits differ.
        corrected: Whether a test of fixed terms carries the small-sample correction. `False` gives chi-squared.
        bootstrap: Take each p-value from this many data sets simulated from the smaller model. This is the only
            test where no null distribution is known, as for 2 classes against 3.
        seed: Makes the bootstrap repeatable.
        executor: Where to run the bootstrap; by default on every core.

    Returns:
        One row a fit, in the order given: `model`, `n_params`, `loglik`, `aic`, `bic`, their distances from the best
        (`delta_aic`...), the fractions `zeros_observed` and `zeros_fitted`, and `converged`. A tested fit also has
        `against`, `statistic`, `df`, `p_value` and `null`, which names the distribution.

    Raises:
        DataError: The fits are of different rows, or some are of counts and some of amounts.
    """
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise ValueError("compare takes fits as separate arguments: hm.compare(first, second) or hm.compare(*fits).")
    if isinstance(bootstrap, bool) or not isinstance(bootstrap, Integral) or bootstrap < 0:
        raise ValueError(f"bootstrap must be a number of simulations, such as 999, not {bootstrap!r}.")
    if not bootstrap and (seed is not None or executor is not None):
        raise ValueError("seed= and executor= apply only to the bootstrap: add bootstrap=999, or leave them out.")
    if bootstrap and not corrected:
        raise ValueError("corrected=False has no effect on a bootstrap test: leave out one of the two.")
    if isinstance(names, str):
        raise ValueError(f"names must be a list with one name for each fit, not the string {names!r}.")
    labels = _make_labels(fits) if names is None else list(names)
    if len(labels) != len(fits):
        raise ValueError(f"There are {len(fits)} fits but {len(labels)} names: give one name for each fit.")
    for number, fit in enumerate(fits, 1):
        _require_comparable(fits[0].require_design("compare"), fit.require_design("compare"), number)

    if bootstrap and fits[0].spec.options.uses_sandwich:
        raise ValueError(
            "The bootstrap would ignore these fits' cluster-robust or survey design: leave out bootstrap=."
        )

    if not _have_comparable_likelihoods(fits):
        fits = tuple(map(_refit_by_maximum_likelihood, fits))
    if len({uses_laplace(fit) for fit in fits if fit.spec.factors or fit.spec.has_latent_terms}) > 1:
        message = "Only some of these fits use Laplace's approximation, whose error can outweigh their differences"
        warnings.warn(f"{message}: give them all the same integration.", FitWarning, stacklevel=2)

    largest_first = sorted(zip(labels, fits, strict=True), key=lambda pair: (-pair[1].n_params, -pair[1].loglik))
    records = []
    for label, fit in zip(labels, fits, strict=True):
        records.append({"model": label, **_compute_measures(fit)})
        for other_label, other in largest_first:
            aligned = _have_same_order(other.require_design("compare"), fit.require_design("compare"))
            if aligned and (null := find_null_distribution(other, fit)):
                records[-1] |= {"against": other_label} | compute_ratio_test(
                    other, fit, null, corrected, bootstrap, seed, executor
                )
                break
    return _build_table(records, ["model", *_MEASURE_COLUMNS, "converged", *_TEST_COLUMNS])


def compare_families(formula: str, data: Any, *, executor: Executor | None = None, **options: Any) -> pd.DataFrame:
    """Fit every family and kind of zeros that suits the response, and rank them by AIC.

    All are fitted to the same rows. A model that cannot be fitted gets a row that says why.

    Args:
        formula: As for [`fit`][hurdlemix.fit].
        data: As for `fit`.
        executor: Where to run the fits; by default on every core.
        **options: Those of `fit`. Giving `family` or `zeros` fixes that choice. An option that does not apply to a
            model, such as `occurrence` in a plain model, is dropped for it.

    Returns:
        One row a model, best first: `family`, `zeros`, the measures of [`compare`][hurdlemix.compare], a `status`
        (`ok`, `not_converged` or `failed`) and a `message`: the kinds of its problems, or why it failed.
    """
    if options.get("reml"):
        raise FormulaError("compare_families ranks models with different coefficients, which reml=True cannot do.")
    design = build_design(make_options(formula, **{"family": _select_general_family(options)} | options), data)
    if design.y is None:
        raise FormulaError(f"{formula!r} needs a response that is a column of the data, as in 'y ~ x + (1 | g)'.")
    if not design.y.any():
        raise DataError(f"The response {design.spec.response!r} has only zeros, so there is nothing to fit.")
    records = map_each(
        partial(_fit_candidate, formula, _mask_dropped_rows(design, data), options),
        _list_candidates(design.y, options),
        title="Fitting each family",
        element_count=count_design_elements(design),
        executor=executor,
    )
    table = _build_table(records, ["family", "zeros", *_MEASURE_COLUMNS, "status", "message"])
    return table.sort_values("aic", kind="stable", ignore_index=True)


def _select_general_family(options: dict[str, Any]) -> str:
    """Return a family that accepts `options`, and every response that any candidate does."""
    if options.get("trials"):
        return "betabinomial"
    if "shape" in options:
        return "zoib"
    return "lognormal" if options.get("zeros") in ("hurdle", None) else "tweedie"


def _mask_dropped_rows(design: Design, data: Any) -> pd.DataFrame:
    """Return the model's columns, with a missing response in each row that `design` dropped.

    Every candidate then fits the same rows, and a survey design still counts the clusters of the others.
    """
    table, response = to_frame(data, design.columns), design.spec.response
    table[response] = table[response].where(np.isin(np.arange(len(table)), design.row_indices))
    return table


def _have_comparable_likelihoods(fits: Sequence[Fit]) -> bool:
    """Whether all likelihoods are unrestricted, or all are restricted with the same coefficients integrated out."""
    if not any(fit.spec.options.reml for fit in fits):
        return True

    def describe_mean_model(fit: Fit) -> tuple[Any, ...]:
        options = fit.spec.options
        columns = [fit.spec.parts[part].columns for part in MEAN_PARTS if part in fit.spec.parts]
        return options.reml, options.zeros, options.link, fit.spec.distribution.family.mean_link, columns

    first = fits[0].require_design("compare").rows.fixed
    return all(
        describe_mean_model(fit) == describe_mean_model(fits[0])
        and all(np.array_equal(fit.require_design("compare").rows.fixed[p], first[p]) for p in MEAN_PARTS if p in first)
        for fit in fits
    )


def _refit_by_maximum_likelihood(fit: Fit) -> Fit:
    if not fit.spec.options.reml:
        return fit
    design = fit.require_design("compare")
    spec = replace(design.spec, options=replace(design.spec.options, reml=False))
    return make_fit(replace(design, spec=spec), warn=False)


def _list_candidates(y: np.ndarray, options: dict[str, Any]) -> list[tuple[str, str]]:
    if "family" in options:
        families = [options["family"]]
    elif options.get("trials"):
        families = ["binomial", "betabinomial"]
    elif (y == np.round(y)).all():
        families = ["compois", "genpois", "nb1", "nb2", "geometric", "poisson"]  # slowest first, for load balancing
    elif y.max() == 1 or "shape" in options:
        families = ["zoib"]  # the others give a 1 a density, which AIC cannot compare with a probability
    else:
        families = ["tweedie", "gengamma", "gamma", "lognormal", *["beta"] * bool(y.max() < 1)]

    def list_zeros(family: type[Family]) -> list[str]:
        if options.get("zeros"):
            return [options["zeros"]]
        if y.all():
            return ["truncated", "plain"] if family.discrete else ["plain"]
        return ["inflated", "hurdle", "plain"] if family.discrete else [family.default_zeros]

    return [(family, zeros) for family in families for zeros in list_zeros(FAMILIES[family])]


def _fit_candidate(
    formula: str, frame: pd.DataFrame, options: dict[str, Any], model: tuple[str, str]
) -> dict[str, Any]:
    choice = {"family": model[0], "zeros": model[1]}
    try:
        fit = make_fit(build_design(derive_options(options, formula=formula, **choice), frame), warn=False)
        kinds = ", ".join(dict.fromkeys(problem.kind for problem in fit.problems))
        return (
            choice | _compute_measures(fit) | {"status": "ok" if fit.converged else "not_converged", "message": kinds}
        )
    except Exception as error:  # one model's failure must not stop the others
        return choice | {"status": "failed", "message": str(error)}


def _compute_measures(fit: Fit) -> dict[str, Any]:
    design = fit.require_design("compare")
    occurrence = predict_estimates(fit, design.rows, "occurrence", "population")
    return {name: getattr(fit, name) for name in ("n_params", "loglik", "aic", "bic", "converged")} | {
        "zeros_observed": np.average(design.y == 0, weights=design.average_weights),
        "zeros_fitted": 1 - np.average(occurrence, weights=design.average_weights),
    }


def _build_table(records: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(records, columns=columns)
    return table.assign(
        delta_loglik=table["loglik"] - table["loglik"].max(),
        delta_aic=table["aic"] - table["aic"].min(),
        delta_bic=table["bic"] - table["bic"].min(),
    )


def _make_labels(fits: Sequence[Fit]) -> list[str]:
    """Label each fit by the options in which the fits differ, with its number if the labels are not unique."""
    settings = [vars(fit.spec.options) for fit in fits]
    varying = [name for name in settings[0] if any(other[name] != settings[0][name] for other in settings)]
    bare_names = ("formula", "family", "zeros", "link", "coupling")
    labels = [
        ", ".join(
            f"{'' if name in bare_names else f'{name} '}{each[name]}" for name in varying if each[name] is not None
        )
        for each in settings
    ]
    labels = [label or f"fit {number}" for number, label in enumerate(labels, 1)]
    return labels if len(set(labels)) == len(labels) else [f"{k}: {label}" for k, label in enumerate(labels, 1)]


def _require_comparable(first: Design, other: Design, number: int) -> None:
    families = [design.spec.distribution.family for design in (first, other)]
    if families[0].discrete != families[1].discrete:
        raise DataError(
            f"A count model cannot be compared with a continuous one ({families[0].name} and {families[1].name}): "
            "one likelihood is a probability and the other a density."
        )
    assert first.y is not None
    positives = first.y[first.y > 0]
    if (is_different := families[0].is_atom(positives) != families[1].is_atom(positives)).any():
        raise DataError(
            f"The families {families[0].name} and {families[1].name} cannot be compared on these data: at a "
            f"response of {positives[is_different][0]:g}, one likelihood is a probability and the other a density."
        )
    if not _have_same_rows(first, other):
        raise DataError(
            f"Fits 1 and {number} were made on different rows or responses ({first.nobs:,} and {other.nobs:,} rows): "
            "drop the rows that are missing in any model, and fit each to that one table."
        )
    if not _have_same_sampling(first, other):
        raise DataError(
            f"Fits 1 and {number} differ in their clusters, strata or sampling weights, so their likelihoods are not "
            "comparable: give them the same robust and survey options, and with weights the same grouping factors."
        )


def _have_same_sampling(first: Design, other: Design) -> bool:
    def describe_options(design: Design) -> tuple[Any, ...]:
        options = design.spec.options
        return options.uses_sandwich, options.cluster, options.strata, design.pseudo_weights is None

    if describe_options(first) != describe_options(other):
        return False
    if first.pseudo_weights is None or other.pseudo_weights is None:
        return True
    return np.allclose(np.sort(first.pseudo_weights.rows), np.sort(other.pseudo_weights.rows), rtol=1e-9, atol=0)


def _have_same_order(first: Design, other: Design) -> bool:
    return all(
        np.array_equal(a, b) for a, b in zip(_get_weighted_response(first), _get_weighted_response(other), strict=True)
    )


def _get_weighted_response(design: Design) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(design.y, float), np.ones(design.rows.row_count) if design.weights is None else design.weights


def _have_same_rows(first: Design, other: Design) -> bool:
    if first.index.equals(other.index) and _have_same_order(first, other):
        return np.array_equal(first.row_indices, other.row_indices)
    # Two tables: the same rows may come in another order, or collapsed with weights.
    common_names = [name for name in first.spec.predictors if name in other.spec.predictors]
    common_names += sorted(
        {name for f in first.spec.factors.values() for name in f.variables if name in other.frame} - set(common_names)
    )

    def hash_rows(design: Design) -> int:
        y, weights = _get_weighted_response(design)
        columns = (
            design.frame[common_names].reset_index(drop=True).set_axis(range(len(common_names)), axis=1).assign(y=y)
        )
        columns = columns.astype(dict.fromkeys(columns.select_dtypes("number"), float))
        return int(pd.util.hash_pandas_object(columns, index=False).to_numpy() @ weights.astype(np.uint64))

    return first.nobs == other.nobs and hash_rows(first) == hash_rows(other)
