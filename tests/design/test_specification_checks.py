import numpy as np
import pandas as pd
import pytest

from hurdlemix.design import (
    replace_response,
    require_fittable,
)
from hurdlemix.errors import DataError


def simulate_exposure_table(exposure):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"y": rng.poisson(3 * exposure / exposure.mean()), "t": exposure, "log_t": np.log(exposure)})


@pytest.mark.parametrize("options", [{}, {"occurrence": "~ offset(t)"}])
def test_offset_too_large_for_logarithm_is_refused(build, options):
    design = build(
        "y ~ 1" if options else "y ~ offset(t)", simulate_exposure_table(np.linspace(30, 365, 50)), **options
    )
    with pytest.raises(DataError, match=r"reaches 365.*offset\(log\(t\)\)"):
        require_fittable(design)


@pytest.mark.parametrize(
    ("offset", "exposure"),
    [("t", np.tile([1, 2, 3], 50)), ("t", np.linspace(0.5, 12.3, 150)), ("log10(t)", np.linspace(1, 9, 150))],
)
def test_offset_on_wrong_scale_is_reported(build, offset, exposure):
    table = simulate_exposure_table(exposure)
    for design in build(f"y ~ offset({offset})", table), replace_response(build(f"~ offset({offset})", table), table.y):
        (problem,) = design.problems
        assert problem.kind == "offset_scale"
        assert "offset(log(t))" in problem.message


@pytest.mark.parametrize("offset", ["log_t", "log(t)", "log(t) - 3"])
@pytest.mark.parametrize("exposure", [np.tile([2, 8], 75), np.geomspace(1, 1e8, 150), np.linspace(0.01, 1, 150)])
def test_logged_offset_is_accepted(build, offset, exposure):
    design = build(f"y ~ offset({offset})", simulate_exposure_table(exposure))
    require_fittable(design)
    assert design.problems == ()


@pytest.mark.parametrize(
    ("terms", "occurrence", "expected_labels"),
    [
        ("c + (1 | c)", None, "'count:Intercept', 'occurrence:Intercept'"),
        ("x + (1 | c)", "~ c + (1 | c)", "'occurrence:Intercept'"),
        ("c:b + (1 | c)", "~ 1", "'count:Intercept'"),
        ("C(copy) + (1 | c)", "~ 1", "'count:Intercept'"),
        ("x:c + (x | c)", "~ 1", "'count:x'"),
        ("c + (0 + x | c)", None, None),
        ("copy + x + z + (1 | c)", None, None),
        ("a + b + (1 | a:b)", None, None),
        ("c", "~ x + z + k + (1 | c)", None),
    ],
)
@pytest.mark.parametrize("copies", [1, 40])
def test_effect_both_fixed_and_random_is_reported(build, data, terms, occurrence, expected_labels, copies):
    table = pd.concat([data.assign(copy=pd.factorize(data.c)[0])] * copies)
    problems = build(f"y ~ {terms}", table, occurrence=occurrence).problems
    assert [problem.kind for problem in problems] == ["not_estimable"] * bool(expected_labels)
    assert all(f"'c' a separate {expected_labels}, so" in problem.message for problem in problems)


@pytest.mark.parametrize(
    ("family", "zeros", "min_trials"),
    [
        ("binomial", "plain", 1),
        ("binomial", "inflated", 2),
        ("binomial", "hurdle", 2),
        ("betabinomial", "plain", 2),
        ("betabinomial", "inflated", 3),
        ("betabinomial", "hurdle", 3),
    ],
)
def test_too_few_trials_are_refused(build, family, zeros, min_trials):
    def check_trials(trials):
        require_fittable(build("y ~ 1", {"y": [0, 1, 1], "n": [trials] * 3}, family=family, zeros=zeros, trials="n"))

    check_trials(min_trials)
    for trials in range(1, min_trials):
        with pytest.raises(DataError, match=f"trials in column 'n' is {trials}"):
            check_trials(trials)
