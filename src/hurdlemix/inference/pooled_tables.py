"""The coefficients and the tests of terms of a pool."""

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.errors import Problem, format_names
from hurdlemix.inference.correction import require_level
from hurdlemix.inference.estimand import Estimand, make_unbounded_estimand
from hurdlemix.inference.fixed_effects import linearize_coefficients, restrict_to_shape_bounds, tabulate_coefficients
from hurdlemix.inference.joint_tests import UNTESTABLE
from hurdlemix.inference.pooling import Pooled, pool_estimands
from hurdlemix.inference.problem_warnings import warn_of_problems
from hurdlemix.inference.rows import convert_records_to_columns
from hurdlemix.inference.term_tests import TERM_TEST_COLUMNS, list_hypotheses


def pool_coefficients(pool: Pooled, level: float = 0.95, *, corrected: bool = True) -> pd.DataFrame:
    """The pooled fixed effects of every part.

    Args:
        pool: The pooled fits.
        level: The confidence level.
        corrected: `False` takes the complete data's degrees of freedom as infinite, which gives Rubin's (1987).

    Returns:
        The columns of a fit's `coefficients`, then the `df` of the t test and `fmi`, the fraction of missing
        information. A coefficient that diverges or cannot be estimated in any fit has no standard error.
    """
    require_level(level)
    labels, estimand = _pool_all_coefficients(pool)
    variance = pool.compute_sampling_variance(estimand.jacobian, corrected)
    between = variance.variance - pool.compute_within_covariance(estimand.jacobian).diagonal()
    with np.errstate(all="ignore"):
        missing_fraction, inverse_df = np.maximum(between, 0) / variance.corrected_variance, variance.inverse_df
        fmi = missing_fraction + (1 - missing_fraction) * 2 * inverse_df / (1 + 3 * inverse_df)
        extra_columns = {"df": 1 / inverse_df, "fmi": fmi}
    columns = tabulate_coefficients(labels, estimand.values, variance, level) | extra_columns
    return pd.DataFrame(restrict_to_shape_bounds(pool.spec.distribution.family, columns))


def pool_term_tests(pool: Pooled, *, corrected: bool = True) -> pd.DataFrame:
    """Test each fixed term as a fit's `test_terms` does, by the pooled Wald statistic D1.

    Args:
        pool: The pooled fits.
        corrected: `False` takes the complete data's degrees of freedom as infinite.

    Returns:
        The columns of a fit's `test_terms`. The `note` says if coefficients without a standard error are left out.
    """
    labels, estimand = _pool_all_coefficients(pool)
    is_finite = np.isfinite(estimand.values) & np.isfinite(estimand.jacobian).all(axis=1)
    parts, smooth_terms = pool.spec.parts, {smooth.term for smooth in pool.spec.smooths.values()}
    index_by_label, records = {label: index for index, label in enumerate(labels) if is_finite[index]}, []
    for hypothesis in list_hypotheses(pool.spec):
        interactions, columns = (
            [
                index_by_label[label]
                for part, indices in indices_by_part.items()
                for label in ((part, parts[part].columns[index]) for index in indices)
                if label in index_by_label
            ]
            for indices_by_part in (hypothesis.interaction_columns, hypothesis.all_columns)
        )
        if hypothesis.term in smooth_terms:
            test, note = UNTESTABLE, "a smooth has no pooled test: use marginal_effects"
        else:
            tested = [index for index in columns if index not in interactions]
            test = pool.test_jointly(*_project_out(pool, estimand, tested, interactions), corrected)
            omitted_count = hypothesis.nominal_df - test.df
            note = f"{omitted_count} of {hypothesis.nominal_df} contrasts left out: see the fits' problems"
            note *= omitted_count > 0
        records.append((hypothesis.term, hypothesis.part, *test, note))
    return pd.DataFrame(convert_records_to_columns(records, TERM_TEST_COLUMNS))


def _project_out(pool: Pooled, estimand: Estimand, tested: list[int], nuisance: list[int]) -> tuple[Floats, Floats]:
    """Return the values and the Jacobian of the `tested` coefficients less their regression on the `nuisance` ones."""
    indices, count = [*tested, *nuisance], len(tested)
    covariance = pool.compute_within_covariance(estimand.jacobian[indices])
    slopes = np.linalg.solve(covariance[count:, count:], covariance[count:, :count]).T
    matrix = np.hstack([np.eye(count), -slopes])
    return matrix @ estimand.values[indices], matrix @ estimand.jacobian[indices]


def _pool_all_coefficients(pool: Pooled) -> tuple[list[tuple[str, str]], Estimand]:
    warn_of_problems(_list_basis_problems(pool))
    items = [linearize_coefficients(fit) for fit in pool.fits]
    return items[0][0], pool_estimands([make_unbounded_estimand(values, jacobian) for _, values, jacobian in items])


def _list_basis_problems(pool: Pooled) -> list[Problem]:
    """A transform such as scale(x) is fitted to each table, so imputing x changes what its coefficients mean."""
    first, *others = (fit.spec.parts["count"].encoder.encoder_state.states for fit in pool.fits)
    names = [
        name
        for name, state in first.items()
        if any(len(other[name]) != len(state) or not np.allclose(other[name], state, atol=0) for other in others)
    ]
    message = (
        f"The centre, scale or knots of {format_names(names)} differ between the imputations, so the pooled "
        "coefficients are approximate: transform the column by fixed constants, or use marginal_effects."
    )
    return [Problem("pooled_basis", message)] * bool(names)
