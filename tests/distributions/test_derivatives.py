"""Every term's derivatives against finite differences, and its value against the pmf."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hurdlemix.distributions import FAMILIES, LINKS, ZEROS, Distribution

MODELS = [
    Distribution(name, link, zeros)
    for name, family in FAMILIES.items()
    for zeros in ZEROS
    for link in (
        [link for link in LINKS if link != "poisson"]
        if name == "nb2" and zeros in ("hurdle", "inflated")
        else ["logit"]
    )
    if family.has_zero_mass or zeros != "inflated"
] + [Distribution(name, "poisson") for name in ("gamma", "lognormal", "gengamma")]
SHAPE_RANGES = {"tweedie": (1.2, 1.8), "gengamma": (-0.15, 0.6), "zoib": (-2.0, 0.5)}
every_model = pytest.mark.parametrize("model", MODELS, ids=lambda m: f"{m.family.name}-{m.zeros}-{m.link.name}")


def list_all_keys(letters):
    keys = ("".join(key) for rank in range(4) for key in combinations_with_replacement(letters, rank))
    return tuple(key for key in keys if len(key) < 3 or key.count("d") + key.count("s") < 2)


def simulate_rows(model, d_by_row, n=60):
    rng = np.random.default_rng(1)
    eta = {"c": rng.normal(0.5, 1.2, (2, n)), "o": rng.normal(0, 1.2, (2, n))}
    eta["d"] = rng.uniform(0.05 if model.family.dispersion_floor == 0 else -1, 1.5, n) if d_by_row else 0.6
    low, high = SHAPE_RANGES.get(model.family.name, (0, 0))
    eta["s"] = rng.uniform(low, high, n) if d_by_row else (low + high) / 2
    trials = rng.integers(1, 40, n).astype(float) if model.family.needs_trials else None
    return model.sample(rng, eta, trials)[0], eta, trials


def select_term_rows(term, y, eta, trials):
    rows = {"all": y >= 0, "positive": y > 0, "zero": y == 0}[term.row_subset]
    kept = {letter: value[..., rows] if np.ndim(value) else value for letter, value in eta.items()}
    return rows, y[rows], kept, None if trials is None else trials[rows]


def compute_total_jet(term, y, eta, keys, trials):
    with np.errstate(all="ignore"):
        jet = term.compute_jet(y, eta, keys, trials)
        constant = term.compute_constant(y, eta, tuple(key for key in keys if set(key) <= set("ds")), trials) or {}
    return {key: jet[key] + constant.get(key, 0) for key in keys}


@every_model
@pytest.mark.parametrize("d_by_row", [False, True])
def test_derivatives_match_finite_differences(model, d_by_row):
    for term in model.terms:
        _, y, eta, trials = select_term_rows(term, *simulate_rows(model, d_by_row))
        keys = list_all_keys(term.predictor_keys)
        jet = compute_total_jet(term, y, eta, keys, trials)
        for letter in term.predictor_keys:
            step = 1e-4 if letter == "s" else 1e-3
            at = {
                k: compute_total_jet(term, y, eta | {letter: eta[letter] + k * step}, keys, trials)
                for k in (-2, -1, 1, 2)
            }
            for key in keys:
                if (higher := "".join(sorted(key + letter))) in keys:
                    slope = (8 * (at[1][key] - at[-1][key]) - at[2][key] + at[-2][key]) / (12 * step)
                    assert_allclose(jet[higher], slope, rtol=1e-6, atol=1e-6, err_msg=f"{higher} from {key!r}")


@every_model
def test_terms_sum_to_log_pmf(model):
    y, eta, trials = simulate_rows(model, d_by_row=False)
    total = np.zeros(eta["c"].shape)
    for term in model.terms:
        rows, *kept, kept_trials = select_term_rows(term, y, eta, trials)
        total[:, rows] += compute_total_jet(term, *kept, ("",), kept_trials)[""]
    assert_allclose(total, model.logpmf(y, eta, trials), rtol=1e-11, atol=1e-11)


@every_model
def test_fewer_keys_give_the_same_numbers_and_inputs_are_left_alone(model):
    for term in model.terms:
        _, y, eta, trials = select_term_rows(term, *simulate_rows(model, d_by_row=False))
        y.flags.writeable = eta["c"].flags.writeable = eta["o"].flags.writeable = False
        keys = list_all_keys(term.predictor_keys)
        full = compute_total_jet(term, y, eta, keys, trials)
        for maximum in keys:
            subset = tuple(key for key in keys if all(key.count(letter) <= maximum.count(letter) for letter in key))
            for key, values in compute_total_jet(term, y, eta, subset, trials).items():
                assert values.shape == eta["c"].shape
                assert_allclose(values, full[key], rtol=1e-10, atol=1e-11)


@every_model
@pytest.mark.parametrize("d", [-40.0, -3.0, 0.0, 3.0, 40.0])
def test_jets_are_finite_however_far_the_predictors_go(model, d):
    extreme_values = np.array([-1e6, -800, -99, -35, 0, 35, 99, 800, 1e6])
    eta = {
        "c": np.repeat(extreme_values, len(extreme_values))[:, None],
        "o": np.tile(extreme_values, len(extreme_values))[:, None],
    }
    for term in model.terms:
        _, y, example, trials = select_term_rows(term, *simulate_rows(model, d_by_row=False, n=30))
        grid = {letter: value + 0 * y for letter, value in eta.items()} | {"d": d, "s": example["s"]}
        for key, values in compute_total_jet(term, y, grid, list_all_keys(term.predictor_keys), trials).items():
            assert np.isfinite(values).all(), key


@pytest.mark.parametrize("zeros", ["plain", "truncated"])
@pytest.mark.parametrize("d", [-20.0, -1.0, 2.5, 7.0, 35.0])
@pytest.mark.parametrize("sizes", [(30, 30), (1, 9), (200, 200)])
def test_tabulated_jets_match_the_formulas(zeros, d, sizes):
    rng = np.random.default_rng(5)
    (term,) = Distribution("betabinomial", zeros=zeros).terms
    trials = rng.integers(*sizes, 2000, endpoint=True)
    y, trials = rng.integers(1, trials, endpoint=True).astype(float), trials.astype(float)
    eta, keys = {"c": rng.normal(0, 5, (12, 2000)), "d": d}, list_all_keys("cd")
    with np.errstate(all="ignore"):
        table, direct = term.compute_jet(y, eta, keys, trials), term.compute_direct_jet(y, eta, keys, trials)
    assert not np.array_equal(table[""], direct[""])
    for key in keys:
        # Towards the binomial limit the slopes in d vanish, and must keep their digits as they do.
        # Elsewhere the formulas themselves are good to 1e-11, and to 1e-8 in the third derivatives.
        rounding = 0 if d > 0 and "c" not in key else 1e-8 if len(key) == 3 else 1e-11
        assert_allclose(table[key], direct[key], rtol=0, atol=1e-9 * np.abs(direct[key]).max() + rounding, err_msg=key)
