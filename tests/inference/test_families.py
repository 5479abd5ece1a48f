"""Every family and kind of zeros: the integrals, the distribution and the sampler must agree."""

import numpy as np
import pytest

from hurdlemix.distributions import FAMILIES
from hurdlemix.inference import marginal_effects, pmf, predict, simulate

MODELS = [(name, "hurdle") for name in FAMILIES] + [
    ("nb1", "inflated"),
    ("betabinomial", "inflated"),
    ("binomial", "plain"),
    ("gamma", "plain"),
    ("genpois", "truncated"),
    ("tweedie", "plain"),
]


@pytest.mark.parametrize(("family", "zeros"), MODELS)
def test_predictions_agree_with_draws(kit, data, family, zeros):
    kind, table, options = FAMILIES[family], data.iloc[::2], {}
    if kind.needs_trials or family == "compois":  # neither allows a tail as heavy as these data have
        table = table.assign(n=10 + table["item"], y=table.y.clip(upper=10))
    if kind.needs_trials:
        options["trials"] = "n"
    if not kind.discrete:
        amount = table.y * np.exp(0.3 * np.sin(table.index))
        table = table.assign(y=amount / (amount + 5) if kind.max_value == 1 else amount)
    if kind.has_atom_at_maximum():
        table = table.assign(y=table.y.mask(table.y > 0.6, 1))
    if zeros == "truncated" or (zeros == "plain" and not kind.has_zero_mass):
        table = table[table.y > 0]
    if kind.has_dispersion:
        options["dispersion"] = "~ x"
    fit = kit.quiet_fit("y ~ x + (1 | g)", table, family=family, zeros=zeros, integration=5, **options)
    row = table.iloc[[3]]
    draws = simulate(fit, 30_000, data=row, seed=5)[0]

    def is_close(actual, values):
        return abs(actual - values.mean()) <= 4.5 * values.std() / len(values) ** 0.5

    actual = predict(fit, row, scope="population", level=0.9, interval="prediction", corrected=False).iloc[0]
    assert is_close(actual.estimate, draws)
    assert is_close(predict(fit, row, "positive_mean", "population").estimate.item(), draws[draws > 0])
    assert np.mean(draws < actual.pred_high) - 0.005 < 0.95 < np.mean(draws <= actual.pred_high) + 0.005
    zero, two, half = pmf(fit, [0, 2, 0.5], row, "population")[0]
    assert is_close(zero, draws == 0)
    assert is_close(two, draws == 2) if kind.discrete else is_close(half, (abs(draws - 0.5) < 0.02) / 0.04)

    def effect(fit):
        return marginal_effects(fit, "x", data=row)

    expected = kit.compute_delta_error(fit, lambda fit: effect(fit).estimate)
    np.testing.assert_allclose(effect(fit).std_error, expected, rtol=2e-3)
