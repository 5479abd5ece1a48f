"""The predicted random effects of each level (BLUPs)."""

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.errors import validate_choice
from hurdlemix.inference.correction import require_level
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.latent.term_effects import tabulate_term_effects

_COLUMNS = ["group", "level", "part", "term", "estimate", "std_error", "conf_low", "conf_high"]


def random_effects(fit: Fitted, group: str | None = None, *, level: float = 0.95) -> pd.DataFrame:
    """Each level's random effects, given the data and the estimated parameters.

    Args:
        fit: The fit.
        group: One grouping factor, or a structured term as written; by default all of them.
        level: The probability that each interval holds.

    Returns:
        `group`, `level`, `part`, `term`, `estimate` (the posterior mean), `std_error` (the posterior SD),
        `conf_low` and `conf_high`. A fit with classes adds the level's likeliest `class`, and `probability_1`,
        `probability_2` and so on. A structured term has a row for each fitted time or location, and a column for
        each of its coordinates.
    """
    available = [*fit.spec.factors, *fit.spec.structured]
    names = available if group is None else [validate_choice("group", group, available)]
    tail = (1 - require_level(level)) / 2
    if not names:
        return pd.DataFrame(columns=_COLUMNS)
    tables = [
        (_tabulate_factor if name in fit.spec.factors else tabulate_term_effects)(fit, name, tail) for name in names
    ]
    return pd.concat(tables, ignore_index=True)


def _tabulate_factor(fit: Fitted, name: str, tail: float) -> pd.DataFrame:
    factor, posterior = fit.spec.factors[name], fit.posterior
    levels, effects = np.indices(posterior.mean[name].shape).reshape(2, -1)
    mean = posterior.mean[name].ravel()
    sd = np.sqrt(np.maximum(posterior.covariance[name][levels, effects, effects], 0))
    parts, terms = np.array([(effect.part, effect.term) for effect in factor.effects])[effects].T
    margin = -special.ndtri(tail) * sd
    columns = [name, factor.levels.to_flat_index()[levels], parts, terms, mean, sd, mean - margin, mean + margin]
    table = pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))
    if posterior.class_probabilities is None:
        return table

    probabilities, points = posterior.class_probabilities[levels], fit.estimate.values.effects[name].loadings[effects]
    order = np.argsort(points, axis=1)
    cumulative = np.take_along_axis(probabilities, order, axis=1).cumsum(axis=1)[:, :-1]
    for column, probability, extend in (("conf_low", tail, np.minimum), ("conf_high", 1 - tail, np.maximum)):
        table[column] = extend(
            np.sort(points, axis=1)[np.arange(len(mean)), (cumulative < probability).sum(axis=1)], mean
        )
    table["class"] = probabilities.argmax(axis=1) + 1
    return table.assign(**{f"probability_{k + 1}": column for k, column in enumerate(probabilities.T)})
