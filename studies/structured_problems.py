"""Random problems with structured terms and smooths, for `stress.py --structured`."""

import numpy as np
import pandas as pd

import hurdlemix as hm

STRUCTURED_TERMS = [
    *("ar1(time | g)", "ar1(time | g)", "ar1(time)", "ou(when | g)", "ar1(time | g, by=t)", "known(g)", "car(g)"),
    *("matern(east, north)", "matern(east, north, nu=1.5, resolution=20)", "matern(east, north | top)"),
    *("matern(east, north | ar1(time), resolution=30)", "s(t)", "s(t, bs='cr', k=6)", "s(t) + ar1(time | g)"),
]
DISPERSION_RANGES = {"genpois": (0, 1.5), "lognormal": (-2, 0.5), "beta": (1, 4), "compois": (-1, 1)}
DISPERSION_RANGES |= {"gengamma": (-1.5, 0), "tweedie": (-1, 1), "zoib": (1, 4)}
SHAPES = {"tweedie": {"power": 1.5}, "gengamma": {"Q": 0.4}, "zoib": {"Intercept": -1.5}}


def simulate_response(rng, data, options):
    """Draw responses at the predictors in the columns c and o."""
    model = {key: options[key] for key in ("family", "zeros", "trials") if key in options}
    model |= {"occurrence": "~ 1 + offset(o)"} if "occurrence" in options else {}
    generator = hm.Model("~ 1 + offset(c)", data, **model)
    values = {part: {"Intercept": 0.0} for part in generator.design.spec.parts}
    if "dispersion" in values:
        low, high = DISPERSION_RANGES.get(options["family"], (-0.5, 2.5))
        values["dispersion"] = {"Intercept": rng.uniform(low, high)}
    if "shape" in values:
        values["shape"] = SHAPES[options["family"]]
    return generator.simulate(hm.Parameters(**values), seed=rng)[:, 0]


def draw_process(rng, data, term, matrices):
    """Return a unit-variance effect at each row, from a covariance matrix over all rows."""
    g, time, points = data["g"].to_numpy(), data["time"].to_numpy(), data[["east", "north"]].to_numpy()
    same_series, lags, rho = g[:, None] == g, np.abs(time[:, None] - time), rng.choice([-0.4, 0.3, 0.7, 0.95])
    scaled = np.linalg.norm(points[:, None] - points, axis=2) / rng.choice([2, 10, 40])
    if "s(" in term:
        return np.sqrt(2) * np.sin(rng.choice([1, 3, 6]) * data["t"].to_numpy() + rng.uniform(0, 6))
    if "matern" in term:
        covariance = (1 + scaled) * np.exp(-scaled) * (abs(rho) ** lags if "|" in term else 1)
    elif "known" in term or "car" in term:
        matrix = matrices["g"].to_numpy()
        covariance = (matrix if "known" in term else np.linalg.inv(np.diag(matrix.sum(0) + 0.5) - matrix))[g][:, g]
    else:
        covariance = (rho if "ar1" in term else abs(rho)) ** lags * (same_series if "|" in term else 1)
    effect = np.linalg.cholesky(covariance + 1e-8 * np.eye(len(g))) @ rng.normal(size=len(g))
    return effect * (data["t"].to_numpy() if "by=t" in term else 1)


def add_structured_term(seed, data, options, structure):
    """Return a problem of the stress study with a structured term or smooth, in place of its bars or beside them."""
    rng, data = np.random.default_rng([seed, 2]), data[:600].copy()
    term, level_count = str(rng.choice(STRUCTURED_TERMS)), data["g"].max() + 1
    data["time"] = data.groupby("g").cumcount() % 12
    data["when"] = data["time"] + rng.uniform(0, 0.9, len(data)) * ("|" in term)
    data[["east", "north"]] = rng.uniform(0, 100, (80, 2))[rng.integers(80, size=len(data))]
    options = {key: value for key, value in options.items() if key not in ("classes", "coupling")}
    if "(g)" in term:
        loadings = rng.normal(size=(level_count, rng.choice([4, 300])))
        distances = np.linalg.norm(loadings[:, None, :2] - loadings[:, :2], axis=2)
        adjacency = 1.0 * ((distances > 0) & (distances < 5 / level_count**0.5))
        options["matrices"] = {"g": pd.DataFrame(np.corrcoef(loadings) if "known" in term else adjacency)}
    first, second = (draw_process(rng, data, term, options.get("matrices")) for _ in range(2))
    correlation = rng.choice([0, 0.5, -0.5, 1])
    data["c"] += rng.choice([0, 0.3, 0.7, 1.2]) * first
    data["o"] += rng.choice([0, 0.5, 1, 2]) * (correlation * first + (1 - correlation**2) ** 0.5 * second)
    data["y"] = simulate_response(rng, data, options)
    bars = "(1 | g)" if structure != "none" and rng.uniform() < 0.4 else ""
    right_side = " + ".join(filter(None, [str(rng.choice(["x", "x + f"])), term, bars]))
    options["formula"], options["reml"] = f"y ~ {right_side}", bool(rng.uniform() < (0.7 if "s(" in term else 0.1))
    if "occurrence" in options:
        options["occurrence"] = f"~ {right_side}"
        options["coupling"] = str(rng.choice(["correlated", "independent"] + ["shared"] * ("s(" not in term)))
    return data, options, term
