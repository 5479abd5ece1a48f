"""Tests of whole terms, in each part and in both at once."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec, Term
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.joint_tests import JointTest
from hurdlemix.inference.latent.smooth_tests import compute_smooth_test, list_term_smooths
from hurdlemix.inference.rows import convert_records_to_columns
from hurdlemix.inference.separation import (
    RefitError,
    compute_conservative_null,
    compute_maximum_loglik,
    fit_null_model,
)
from hurdlemix.inference.subspaces import compute_orthogonal_complement, compute_orthonormal_basis
from hurdlemix.inference.two_part_tests import combine_independent_tests

TERM_TEST_COLUMNS = {
    "term": str,
    "part": str,
    "df": int,
    "den_df": float,
    "statistic": float,
    "p_value": float,
    "note": str,
}


@dataclass(frozen=True)
class TermHypothesis:
    """That a term's coefficients are 0. The mappings give column indices by part."""

    term: str
    part: str
    interaction_columns: Mapping[str, list[int]]  # of the interactions that contain the term
    all_columns: Mapping[str, list[int]]  # those and the term's
    nominal_df: int


@dataclass(frozen=True)
class _TermResult:
    test: JointTest
    contrasts: Floats  # the finite, estimable ones, shape (df, parameter_count)
    is_likelihood_ratio: bool


def test_terms(fit: Fitted, *, corrected: bool = True) -> pd.DataFrame:
    """Test each fixed term in each part, and in the count and occurrence parts at once.

    A term is tested after all others except the interactions that contain it (type II), so the result does not
    depend on the reference level or on where an interacting predictor is centred. `x` and `I(x ** 2)` are separate
    terms, each tested after the other: write `poly(x, 2)` to test the whole curve.

    Args:
        fit: The fit.
        corrected: Whether to apply the small-sample correction. `False` gives chi-squared tests.

    Returns:
        `term`, `part` (`"both"` for the joint test), `df`, `den_df`, `statistic` (an F), `p_value`, and a `note`
        when the test is by likelihood ratio because a contrast diverges, or omits non-estimable contrasts.
        A model with smooths also has `edf`, their effective degrees of freedom. A smooth is tested against zero, and
        its `df` counts its unpenalised coefficients and its smoothing parameters.
    """
    return pd.DataFrame(compute_term_test_columns(fit, corrected))


def compute_term_test_columns(fit: Fitted, corrected: bool = True) -> dict[str, np.ndarray]:
    """Return the columns of `test_terms`, for callers that join many fits."""
    records, edfs = [], []
    results_by_part: dict[str, _TermResult] = {}  # a term's parts precede its joint test
    for hypothesis in list_hypotheses(fit.spec):
        key, nominal_df = (hypothesis.term, hypothesis.part), hypothesis.nominal_df
        smooths, edf, notes = list_term_smooths(fit.spec, hypothesis.term, hypothesis.all_columns), np.nan, []
        if smooths:
            test, edf = compute_smooth_test(fit, smooths, _build_contrasts(fit, hypothesis), corrected)
            nominal_df += len(smooths)
        else:
            result = results_by_part[hypothesis.part] = _test_hypothesis(fit, hypothesis, results_by_part, corrected)
            test, notes = result.test, ["likelihood-ratio test"] * result.is_likelihood_ratio
        if test.df < nominal_df:
            notes.append(f"{nominal_df - test.df} of {nominal_df} contrasts left out: see the fit's problems")
        records.append((*key, *test, "; ".join(notes)))
        edfs.append(edf)
    columns = convert_records_to_columns(records, TERM_TEST_COLUMNS)
    if fit.spec.smooths:
        columns = {"term": columns["term"], "part": columns["part"], "edf": np.array(edfs)} | columns
    return columns


def _test_hypothesis(
    fit: Fitted, hypothesis: TermHypothesis, results_by_part: Mapping[str, _TermResult], corrected: bool
) -> _TermResult:
    key, is_joint = (hypothesis.term, hypothesis.part), hypothesis.part == "both"
    part_results = [results_by_part[part] for part in hypothesis.all_columns if is_joint and fit.has_separate_parts]
    has_ratio = any(result.is_likelihood_ratio for result in part_results)
    if is_joint and (fit.uses_two_part_test(corrected) or (has_ratio and fit.has_independent_parts)):
        contrasts = np.vstack([result.contrasts for result in part_results])
        if fit.has_independent_parts:
            return _TermResult(combine_independent_tests([each.test for each in part_results]), contrasts, has_ratio)
    else:
        contrasts = _build_contrasts(fit, hypothesis)
    if len(contrasts) < hypothesis.nominal_df and key in fit.likelihood_ratios:
        null = compute_conservative_null(fit, list(hypothesis.all_columns), corrected)
        return _TermResult(null.test_likelihood_ratio(*fit.likelihood_ratios[key]), contrasts, True)
    return _TermResult(fit.test_jointly(contrasts @ fit.estimate.theta, contrasts, corrected), contrasts, False)


def compute_likelihood_ratios(fit: Fitted) -> dict[tuple[str, str], tuple[float, int]]:
    """Return the statistic and df of each test that has a diverging contrast, by term and part."""
    ratios, estimate = {}, fit.estimate
    for hypothesis in list_hypotheses(fit.spec) if estimate.converged else ():
        diverges = estimate.limit_directions.size or any(
            estimate.layout.parts[part].recession_directions.size for part in hypothesis.all_columns
        )
        if not diverges or (hypothesis.part == "both" and fit.has_independent_parts):
            continue
        if len(_build_contrasts(fit, hypothesis)) == hypothesis.nominal_df:
            continue
        with suppress(RefitError):  # the table then has Wald's test of the finite contrasts, and a note
            if any(hypothesis.interaction_columns.values()):
                larger = fit_null_model(fit, hypothesis.interaction_columns)
                loglik, parameter_count = larger.loglik, larger.n_params
            else:
                loglik, parameter_count = compute_maximum_loglik(fit), estimate.n_params
            smaller = fit_null_model(fit, hypothesis.all_columns)
            if (df := parameter_count - smaller.n_params) > 0:
                ratios[hypothesis.term, hypothesis.part] = (max(2 * (loglik - smaller.loglik), 0.0), df)
    return ratios


def list_hypotheses(spec: Spec) -> Iterator[TermHypothesis]:
    terms_by_factors: dict[frozenset[str], dict[str, Term]] = {}
    for name, part in spec.parts.items():
        for term in part.terms:
            if term.factors:
                terms_by_factors.setdefault(term.factors, {})[name] = term
    for factors, terms in terms_by_factors.items():
        part_sets = {name: [name] for name in terms}
        if {"count", "occurrence"} <= terms.keys():
            part_sets["both"] = ["count", "occurrence"]
        for label, parts in part_sets.items():
            interactions = {
                part: [index for other in spec.parts[part].terms if other.factors > factors for index in other.columns]
                for part in parts
            }
            all_columns = {part: [*interactions[part], *terms[part].columns] for part in parts}
            nominal_df = sum(len(terms[part].columns) for part in parts)
            yield TermHypothesis(next(iter(terms.values())).name, label, interactions, all_columns, nominal_df)


def _build_contrasts(fit: Fitted, hypothesis: TermHypothesis) -> Floats:
    """Return the estimable contrasts uncorrelated with the term's interactions, shape (df, parameter_count)."""
    inner = _compute_estimable_basis(fit, hypothesis.interaction_columns)
    outer = _compute_estimable_basis(fit, hypothesis.all_columns)
    if not inner.size:
        return outer.T
    return np.linalg.svd(inner.T @ fit.estimate.inverse_information @ outer)[2][inner.shape[1] :] @ outer.T


def _compute_estimable_basis(fit: Fitted, columns: Mapping[str, list[int]]) -> Floats:
    """Return orthonormal gradients, as columns, of the combinations of `columns` that have a standard error."""
    if not any(columns.values()):
        return np.zeros((len(fit.estimate.theta), 0))
    gradients = []
    for name, indices in columns.items():
        part = fit.estimate.layout.parts[name]
        unaliased = [index for index in indices if not part.aliased[index]]
        part_gradient = part.basis[unaliased].T * part.scale[unaliased]
        if part.nonestimable_directions.size or part.recession_directions.size:
            excluded = compute_orthonormal_basis(
                np.hstack([part.nonestimable_directions, part.recession_directions]) * part.scale[:, np.newaxis]
            )
            part_gradient = part_gradient @ compute_orthogonal_complement(excluded[unaliased])
        gradient = np.zeros((len(fit.estimate.theta), part_gradient.shape[1]))
        gradient[part.slice] = part_gradient
        gradients.append(gradient)
    basis = np.concatenate(gradients, axis=1)
    basis = basis / np.sqrt(np.vdot(basis, basis)) if basis.shape[1] == 1 else np.linalg.qr(basis)[0]
    flat = fit.estimate.null_space
    return basis @ compute_orthogonal_complement(basis.T @ flat, tolerance=1e-3) if flat.size else basis
