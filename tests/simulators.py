"""Seeded data generators that tests of several packages use."""

import numpy as np
import pandas as pd
from scipy import special, stats


def simulate_crossed_people():
    """Sixty people in ten schools, crossed with eight items, simulated without hurdlemix."""
    rng = np.random.default_rng(5)
    person, item = np.divmod(np.arange(480), 8)
    x = rng.normal(size=480)
    person_effects = rng.multivariate_normal([0, 0], [[0.3, 0.2], [0.2, 1.0]], 60)[person]
    common = rng.normal(0, 0.4, 10)[person // 6] + rng.normal(0, 0.3, 8)[item]
    occurs = rng.logistic(size=480) < 0.4 + 0.6 * x + person_effects[:, 1] + common
    size = 1 + rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.3 * x + person_effects[:, 0] + common)))
    columns = {"y": occurs * size, "x": x, "person": person, "school": person // 6, "item": item}
    return pd.DataFrame(columns | {"arm": np.where(person % 2, "treated", "control"), "w": rng.integers(1, 4, 480)})


def simulate_hurdle_counts(
    group_count=30, group_size=6, count_sd=0.6, occurrence_sd=1.2, item_count=7, size=2.0, seed=0
):
    """Return hurdle NB2 counts. Factor `g` is nested in `mid`, which is nested in `top`; `item` is crossed."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(group_count), group_size)
    x, t, item = rng.normal(size=len(g)), rng.uniform(-1, 1, len(g)), rng.integers(item_count, size=len(g))
    z = rng.normal(size=(2, group_count))
    count = 0.8 + 0.3 * x + count_sd * z[0, g]
    occurrence = 0.3 + 0.5 * x + occurrence_sd * (0.6 * z[0, g] + 0.8 * z[1, g])
    for codes in (g // 6, item):
        count += count_sd / 2 * rng.normal(size=codes.max() + 1)[codes]
        occurrence += occurrence_sd / 2 * rng.normal(size=codes.max() + 1)[codes]
    parent = stats.nbinom(size, size / (size + np.exp(count)))
    positive = np.maximum(parent.ppf(rng.uniform(parent.pmf(0), 1)), 1)
    y = np.where(rng.uniform(size=len(g)) < special.expit(occurrence), positive, 0)
    columns = {"y": y, "x": x, "t": t, "g": g, "mid": g // 2, "top": g // 6, "item": item}
    return pd.DataFrame(columns | {"f": rng.choice(list("abc"), len(g)), "w": rng.integers(1, 4, len(g))})


def simulate_survey(seed=0, cluster_counts=(5, 6, 7), row_count=14):
    """Return a stratified cluster sample with informative weights; `psu` restarts in each stratum and `g` does not."""
    rng = np.random.default_rng(seed)
    psus = np.concatenate([np.arange(count) for count in cluster_counts])
    strata = np.repeat(list("abcdefgh"[: len(cluster_counts)]), cluster_counts)
    g = np.repeat(np.arange(len(psus)), rng.integers(row_count // 2, 3 * row_count // 2, len(psus)))
    effects, x = rng.normal(size=(2, len(psus))), rng.normal(size=len(g))
    is_positive = rng.random(len(g)) < 1 / (1 + np.exp(-0.6 - 0.5 * x - 0.8 * effects[0, g]))
    amount = is_positive * np.exp(0.5 + 0.3 * x + 0.4 * (g % 2) + 0.6 * effects[1, g] + 0.5 * rng.normal(size=len(g)))
    group_weights = np.exp(0.4 * effects[1])[g]
    weights = 20 * group_weights * rng.uniform(0.5, 1.5, len(g)) * np.where(is_positive, 1, 1.5)
    columns = {"amount": amount, "y": np.ceil(amount), "x": x, "arm": g % 2, "g": g, "psu": psus[g]}
    return pd.DataFrame(columns | {"stratum": strata[g], "w": weights, "group_w": group_weights})
