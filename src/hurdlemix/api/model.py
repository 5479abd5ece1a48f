"""A model and its table, before fitting."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.api.fit import Fit, make_fit
from hurdlemix.design import build_design, expand_weights, make_options
from hurdlemix.inference import simulate_responses
from hurdlemix.parameters import Parameters, evaluate_loglik, to_values
from hurdlemix.parameters.loglik import validate_auxiliary_values


class Model:
    """An unfitted model: a formula, its options and a table. It evaluates the likelihood and simulates responses.

    A model that is only simulated from needs no response column.

    Args:
        formula: The response and the count part's predictors.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        **options: Those of [`fit`][hurdlemix.fit].
    """

    def __init__(self, formula: str, data: Any, **options: Any) -> None:
        self.design = build_design(make_options(formula, **options), data)

    def __repr__(self) -> str:
        spec = self.design.spec
        options = spec.options
        return f"<hurdlemix.Model {options.formula!r}: {options.family} {options.zeros}, {self.design.nobs:,} rows>"

    def fit(self) -> Fit:
        """Maximise the likelihood."""
        return make_fit(self.design)

    def loglik(
        self, values: Parameters, by_group: bool = False, effects: pd.DataFrame | None = None
    ) -> float | pd.Series:
        """The log-likelihood at given parameters, constants included.

        Args:
            values: The parameters, such as `fit.parameters`.
            by_group: Give each group's log-likelihood, not their sum.
            effects: Random effects to condition on, instead of integrating over them.
        """
        if effects is not None and self.design.spec.has_latent_terms:
            raise ValueError("effects= is not supported with structured terms or smooths: leave it out.")
        if effects is not None and not self.design.spec.factors:
            raise ValueError("effects was given, but the model has no random effects: leave it out.")
        parameter_values = to_values(self.design.spec, values, with_effects=effects is None)
        return evaluate_loglik(self.design, parameter_values, by_group=by_group, effects=effects)

    def simulate(self, values: Parameters, n: int = 1, *, seed: int | np.random.Generator | None = None) -> np.ndarray:
        """Draw responses at given parameters, with new random effects in each draw.

        Args:
            values: The parameters, such as `fit.parameters`.
            n: How many responses to draw for each row.
            seed: Makes the draws repeatable.

        Returns:
            An array of rows by `n`, with NaN in any row that the model drops for a missing value. With weights it
                has the rows of the expanded table: w copies of a complete row of weight w.
        """
        design = expand_weights(self.design)
        rng = np.random.default_rng(seed)
        parameter_values = to_values(design.spec, values)
        validate_auxiliary_values(design, parameter_values)
        draws = simulate_responses(design.spec, design.rows, parameter_values, rng, n)
        if self.design.weights is not None or len(draws) == len(design.index):
            return draws
        aligned = np.full((len(design.index), n), np.nan)
        aligned[design.row_indices] = draws
        return aligned


def fit(
    formula: str,
    data: Any,
    *,
    occurrence: str | None = None,
    family: str = "nb2",
    link: str = "logit",
    dispersion: str = "~ 1",
    shape: str = "~ 1",
    zeros: str | None = None,
    coupling: str | Mapping[str, str] = "correlated",
    classes: int | None = None,
    integration: str | int = "auto",
    weights: str | None = None,
    trials: str | None = None,
    reml: bool = False,
    matrices: Mapping[str, Any] | None = None,
    robust: bool = False,
    cluster: str | None = None,
    sampling_weights: str | None = None,
    strata: str | None = None,
    group_weights: Mapping[str, str] | None = None,
    **unknown: object,
) -> Fit:
    """Fit a hurdle mixed model by maximum likelihood.

    Args:
        formula: The response and the count part's predictors, with random terms as in lme4: `"y ~ x + (1 | g)"`.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        occurrence: The predictors of P(Y > 0), as `"~ ..."`. Left out, they are the right side of `formula`,
            with an offset entering as an ordinary predictor.
        family: The parent distribution of the positive values. For counts `"nb2"`, `"poisson"`, `"nb1"`,
            `"geometric"`, `"genpois"` or `"compois"`; with `trials`, `"binomial"` or `"betabinomial"`; for
            amounts `"gamma"`, `"lognormal"`, `"gengamma"` or `"tweedie"`; for proportions `"beta"`, or `"zoib"` if
            some are 1.
        link: Of the occurrence part: `"logit"`, `"probit"`, `"cloglog"` or `"cauchit"`; or, for amounts,
            `"poisson"`, under which the mean is proportional to an exposure in an offset.
        dispersion: Fixed-effect predictors of the log dispersion.
        shape: Fixed-effect predictors of the log odds that a positive value is 1, for `"zoib"`.
        zeros: `"hurdle"`; `"inflated"`, where the occurrence part models P(not a structural zero); `"plain"`
            for an ordinary GLMM; or `"truncated"` for data with no zeros. The default is `"hurdle"`, or `"plain"`
            for `"tweedie"`.
        coupling: How the two parts' effects on one grouping factor relate: `"correlated"`, `"independent"` or
            `"shared"`; or a dict of these by factor or structured term.
        classes: Use this many latent classes, with estimated masses, in place of normal random effects.
        integration: `"auto"` adds adaptive quadrature nodes until the results converge; or `"laplace"`; or a number
            of nodes for each dimension.
        weights: A column of frequency weights: integers that repeat each row within its group. Not survey weights.
        trials: The column of numbers of trials, for the binomial families.
        reml: Estimate the variances and the dispersion by restricted maximum likelihood, as in glmmTMB.
        matrices: For each column in a `known()` or `car()` term, a square table whose rows and columns are labelled
            with its levels.
        robust: Use a sandwich covariance in every standard error, interval and test. Its clusters are the levels of
            the outermost grouping factor, or the rows.
        cluster: The same, with the clusters in this column; in a survey, the primary sampling units.
        sampling_weights: The column of each row's survey weight, for a pseudo-likelihood with a design-based
            covariance. A weight of 0 marks a row outside the subpopulation.
        strata: The column of a survey's strata.
        group_weights: By grouping factor, the column of each level's survey weight. Left out, it is the mean of the
            level's `sampling_weights`.
        **unknown: Any other keyword raises an error that suggests a valid option.

    Returns:
        The fit. Read `fit.problems`, or the end of `fit.summary()`, before its numbers.

    Raises:
        FormulaError: A formula or an option cannot be used.
        DataError: The data cannot be used.
    """
    return Model(
        formula,
        data,
        occurrence=occurrence,
        family=family,
        link=link,
        dispersion=dispersion,
        shape=shape,
        zeros=zeros,
        coupling=coupling,
        classes=classes,
        integration=integration,
        weights=weights,
        trials=trials,
        reml=reml,
        matrices=matrices,
        robust=robust,
        cluster=cluster,
        sampling_weights=sampling_weights,
        strata=strata,
        group_weights=group_weights,
        **unknown,
    ).fit()
