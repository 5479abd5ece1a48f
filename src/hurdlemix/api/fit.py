"""The public `Fit` class, a facade over the inference, diagnostics and presentation packages, and `load`."""

import inspect
import os
import warnings
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import pandas as pd

from hurdlemix import diagnostics, inference, resampling
from hurdlemix.api.saved.file import read_fit, translate_decoding_errors, write_fit
from hurdlemix.api.saved.fingerprint import compute_fingerprint, find_table_difference, has_same_levels
from hurdlemix.api.saved.schema import SavedFit
from hurdlemix.api.saved.values import Json
from hurdlemix.design import Design, build_design, derive_options, encode_table
from hurdlemix.errors import DataError, FitWarning, Problem, validate_alpha
from hurdlemix.estimation import Estimate
from hurdlemix.estimation.problems.variances import find_variance_boundaries
from hurdlemix.estimation.structured.problems import find_singular_terms
from hurdlemix.inference.reml import estimate_parameters
from hurdlemix.inference.small_sample import expects_working_model
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.parameters import Parameters, to_parameters
from hurdlemix.presentation.plots import plot
from hurdlemix.presentation.report import report
from hurdlemix.presentation.summary import format_model_title, summary
from hurdlemix.runtime.progress import show_spinner

# Problems of these kinds describe the data and raise no warning.
NOTE_KINDS = {"dropped_rows", "similar_levels", "time_step"}


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Fit(inference.Fitted):
    """A fitted model, from `hurdlemix.fit` or `hurdlemix.load`. It is immutable: `update` returns a new one."""

    summary = summary

    coefficients = inference.coefficients
    covariance = inference.covariance
    variance_components = inference.variance_components
    random_effects = inference.random_effects
    test_terms = inference.test_terms
    wald_test = inference.wald_test
    confint = resampling.confint

    predict = inference.predict
    pmf = inference.pmf
    marginal_effects = inference.marginal_effects
    marginal_means = inference.marginal_means
    total = inference.total
    r2 = inference.r2
    simulate = inference.simulate

    frequencies = diagnostics.frequencies
    residuals = diagnostics.residuals
    check = diagnostics.check
    plot = plot
    report = report

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood, constants included."""
        return float(self.estimate.loglik)

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return self.estimate.n_params

    @property
    def converged(self) -> bool:
        """Whether the optimiser reached a maximum."""
        return bool(self.estimate.converged)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Conditions that affect interpretation, such as separation. Each has a `kind` and a `message`."""
        return self.estimate.problems

    @property
    def parameters(self) -> Parameters:
        """The estimates, in the form that `Model.loglik`, `Model.simulate` and `power` take."""
        return to_parameters(self.spec, self.estimate.finite_values)

    def update(self, formula: str | None = None, data: Any = None, **options: Any) -> "Fit":
        """Refit with the same formula, data and options except for those given.

        An inherited option that does not apply to the new model is dropped.

        Args:
            formula: A complete formula; R's `. ~ . + x` is not supported.
            data: Another table.
            **options: Those of [`fit`][hurdlemix.fit].
        """
        if data is None:
            design = self.require_design("update")
            data = design.frame if design.source is None else design.source  # pickling keeps only the model's columns
            if design.source is None and design.sampling is not None and design.sampling.empty_counts.any():
                raise DataError(
                    "This copy of the fit holds only the fitted rows, but its survey design also counts the clusters "
                    "of the others: pass data=."
                )
        changes = options if formula is None else {"formula": formula, **options}
        return make_fit(build_design(derive_options(asdict(self.spec.options), **changes), data))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as JSON for [`load`][hurdlemix.load], atomically. Only another saved fit is overwritten.

        The file holds no rows of the data. It does hold the names of levels and groups, each group's effects,
        the locations and times of structured terms, and covariate values of smooths.
        """
        write_fit(path, _make_saved_fit(self))

    # The names that statsmodels uses.

    @property
    def params(self) -> pd.Series:
        """The coefficients, labelled as `count:Intercept`."""
        return self._get_coefficient_series("estimate")

    @property
    def bse(self) -> pd.Series:
        """The coefficients' standard errors."""
        return self._get_coefficient_series("std_error")

    @property
    def tvalues(self) -> pd.Series:
        """Each coefficient divided by its standard error."""
        return self._get_coefficient_series("statistic")

    @property
    def pvalues(self) -> pd.Series:
        """The coefficients' p-values."""
        return self._get_coefficient_series("p_value")

    llf = loglik
    cov_params = inference.coefficient_covariance

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficients' intervals at level 1 - `alpha`, in columns 0 and 1 as in statsmodels."""
        validate_alpha(alpha)
        limits = [self._get_coefficient_series(name, 1 - alpha) for name in ("conf_low", "conf_high")]
        return pd.concat(limits, axis=1, ignore_index=True)

    def __repr__(self) -> str:
        kinds = ", ".join(dict.fromkeys(problem.kind for problem in self.problems))
        description = f"{self.nobs:,} rows, log-likelihood {self.loglik:.2f}" + f", problems: {kinds}" * bool(kinds)
        return f"<{format_model_title(self.spec)} {self.spec.options.formula!r}: {description}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()

    def _get_coefficient_series(self, column: str, level: float = 0.95) -> pd.Series:
        table = self.coefficients(level)
        return table[column].set_axis(table["part"] + ":" + table["term"])

    @cached_property
    def _fingerprint(self) -> Json:
        return compute_fingerprint(self.require_design("save"))


def make_fit(design: Design, start: ParameterValues | None = None, warn: bool = True) -> Fit:
    """Estimate a design's parameters, and raise one warning for all problems other than notes and a singular fit."""
    with show_spinner("Fitting") as show_stage:
        estimate = estimate_parameters(design, start, show_stage, finds_modes=expects_working_model(design))
        fit = Fit(design.spec, estimate, design, design.nobs)
        if design.sampling is not None:
            fit = fit.apply_sandwich(design)
    messages = [problem.message for problem in select_warning_problems(design, fit.estimate)] if warn else []
    if messages:
        warnings.warn("\n".join(messages), FitWarning, stacklevel=_find_caller_stacklevel())
    return fit


def select_warning_problems(design: Design, estimate: Estimate) -> list[Problem]:
    """Return the problems other than notes and a singular fit, which leaves every interval and test valid."""
    problems = [problem for problem in estimate.problems if problem.kind not in NOTE_KINDS]
    is_normal = design.spec.options.classes is None
    model_based = replace(estimate, theta_covariance=estimate.inverse_information)
    boundaries = find_variance_boundaries(design, model_based) if problems and is_normal else ()
    singular_fits = [problem for problem in boundaries if problem.kind == "boundary"]
    singular_fits += find_singular_terms(design.spec, estimate)
    return [problem for problem in problems if problem not in singular_fits]


def _find_caller_stacklevel() -> int:
    """The `stacklevel` at which a warning from this function's caller points to the user's code."""
    packages = (frame.f_globals.get("__package__") or "" for frame, _ in walk_stack(inspect.currentframe()))
    return len(list(takewhile(lambda package: package.startswith("hurdlemix.api"), packages)))


def load(path: str | os.PathLike[str], data: Any = None) -> Fit:
    """Read a fit that `Fit.save` wrote. Reading runs no code from the file.

    Args:
        path: The saved fit.
        data: The table that was fitted. Without it the fit summarises, tests and predicts new rows; the methods
            that need the original rows, such as `check`, raise an error.

    Raises:
        DataError: The file is damaged or from a newer version, or `data` is not the table that was fitted.
    """
    saved = read_fit(path)
    with translate_decoding_errors(path):
        fit = _restore_fit(saved, None)
        fit.summary()  # raises if the fields are inconsistent
    if data is None:
        return fit
    design = build_design(saved.spec.options, data, formula_version=saved.spec.formula_version)
    if has_same_levels(design.spec, saved.spec):
        design = replace(design, spec=saved.spec, rows=encode_table(saved.spec, design.frame))
        difference = find_table_difference(design, saved.fingerprint)
    else:
        difference = "its levels or their order differ"
    if difference:
        raise DataError(
            f"This is not the table that '{path}' was fitted to ({difference}): give the same rows in the same order, "
            "or load the fit without data and pass new rows to predict."
        )
    return _restore_fit(saved, design)


def drop_data(fit: Fit) -> Fit:
    """Return `fit` as `load` would give it without data."""
    return _restore_fit(_make_saved_fit(fit), None)


def _make_saved_fit(fit: Fit) -> SavedFit:
    return SavedFit(
        spec=fit.spec,
        nobs=fit.nobs,
        n_zeros=fit.n_zeros,
        estimate=replace(fit.estimate, sites=()),
        posterior=fit.posterior,
        posterior_grids=fit.posterior_grids,
        correction=fit.correction,
        profiles=fit.profiles,
        likelihood_ratios=fit.likelihood_ratios,
        fingerprint=fit._fingerprint,
    )


def _restore_fit(saved: SavedFit, design: Design | None) -> Fit:
    fit = Fit(
        spec=saved.spec,
        estimate=saved.estimate,
        design=design,
        nobs=saved.nobs,
        posterior=saved.posterior,
        posterior_grids=saved.posterior_grids,
        correction=saved.correction,
        profiles=saved.profiles,
        likelihood_ratios=saved.likelihood_ratios,
        n_zeros=saved.n_zeros,
    )
    vars(fit)["_fingerprint"] = saved.fingerprint
    return fit
