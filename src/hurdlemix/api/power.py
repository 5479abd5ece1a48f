"""The power of a planned study, by simulation."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.api.fit import Fit
from hurdlemix.api.model import Model
from hurdlemix.arrays import Flags, Floats
from hurdlemix.design import expand_weights
from hurdlemix.design.planning import read_pilot
from hurdlemix.design.types import Design
from hurdlemix.errors import validate_alpha
from hurdlemix.inference import test_terms
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.parameters import Parameters, to_values
from hurdlemix.resampling.refits import Seed, drop_source_table, refit_response, run_simulations

TestFunction = Callable[[Fit], pd.DataFrame]


def power(
    model: Model | Fit,
    values: Parameters | None = None,
    n: int = 1000,
    *,
    groups: int | Iterable[int] | None = None,
    dropout: float = 0.0,
    group: str | None = None,
    time: str | None = None,
    alpha: float = 0.05,
    test: TestFunction | None = None,
    seed: Seed = None,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Estimate how often a study would reject each null hypothesis, by simulating it and fitting every simulation.

    A simulation that cannot be fitted, or gives no p-value, counts as not rejecting.

    Args:
        model: A pilot fit, or a `Model` of the planned rows, which needs no response column.
        values: The parameters assumed to be true; by default the pilot's estimates.
        n: How many studies to simulate at each size. The Monte Carlo error is at most `0.5 / sqrt(n)`.
        groups: The numbers of groups to enrol, over all arms. Each is a copy of one of the pilot's groups, with new
            random effects and without the pilot's dropout. By default, as many as the pilot has.
        dropout: The fraction of groups that leave early, completely at random. Each is last observed at any of its
            times but the final one, with equal probability. A group with one time is not observed.
        group: The grouping factor, or other column, that `groups` counts. By default the model's only factor; if it
            has none, each row is a group.
        time: The column that orders a group's rows for `dropout`. By default the numeric predictor that has the same
            schedule in every group, or else the order of the table.
        alpha: The significance level.
        test: A function from a fit to a table with a `p_value` column, after columns that name its rows, such as
            `lambda fit: fit.marginal_effects("arm")`. By default `test_terms`.
        seed: Gives the same result on any number of workers.
        executor: Where to run the fits; by default on every core.

    Returns:
        One row a test: `groups` if that was given, its labels, `power`, the Monte Carlo `std_error`, a 95% Wilson
        interval (`conf_low`, `conf_high`), the number of `simulations`, and how many `failed` to give a p-value.
    """
    if isinstance(model, Fit) and values is None:
        if not model.converged:
            raise ValueError("The pilot fit did not converge, so its estimates cannot be simulated from: give values=.")
        values = model.parameters
    if not isinstance(model, Model | Fit) or not isinstance(values, Parameters):
        raise ValueError("power takes a pilot fit, or a model and its parameters: hm.power(model, fit.parameters).")
    validate_alpha(alpha)
    if not (isinstance(dropout, Real) and 0 <= dropout < 1):
        raise ValueError(f"dropout must be a fraction of at least 0 and below 1, such as 0.2, not {dropout!r}.")
    is_resized = groups is not None or dropout > 0
    if not is_resized and (time is not None or group is not None):
        raise ValueError("group= and time= apply only with dropout= or groups=: leave them out.")
    design = model.require_design("power") if isinstance(model, Fit) else model.design
    if design.spec.options.has_sampling_design:
        raise ValueError(
            "power simulates the model, and not a design's clusters, strata or weights: describe the clusters by a "
            "random effect, with robust=True for a sandwich."
        )
    if design.spec.has_latent_terms and is_resized:
        raise ValueError(
            "groups= and dropout= are not supported with structured terms or smooths: give an hm.Model of the planned "
            "rows, and its parameters."
        )
    if design.spec.smooths:
        raise ValueError("power does not support s(), whose parameters do not fix its curve: use ns(x, df) instead.")
    true_values, rng = to_values(design.spec, values), np.random.default_rng(seed)
    studies: dict[int, tuple[Design, Flags | bool]] = {0: (design, False)}
    if is_resized:
        pilot = read_pilot(design, group, time)
        group_counts = [pilot.group_count] if groups is None else _parse_group_counts(groups)
        studies = {count: pilot.plan_study(count, dropout) for count in group_counts}
    tables = {}
    for group_count, (study, dropout_mask) in studies.items():
        study = drop_source_table(expand_weights(study))
        run_test = partial(_run_test, study, dropout_mask, true_values, test or test_terms)
        refits = run_simulations(run_test, study, true_values, n, rng, executor, "Power")
        refits.warn_of_failures(0.01, "and count as not rejecting")
        tables[group_count] = _tabulate_rejections(pd.concat(refits.results, ignore_index=True), n, alpha)
    return pd.concat(tables, names=["groups"]).reset_index("groups", drop=groups is None).reset_index(drop=True)


def _parse_group_counts(groups: Any) -> list[int]:
    counts = list(groups) if isinstance(groups, Iterable) else [groups]
    if not counts or not all(isinstance(count, Integral) and int(count) >= 2 for count in counts):
        raise ValueError(f"groups must be whole numbers of at least 2, such as [100, 200], not {groups!r}.")
    return list(map(int, counts))


def _tabulate_rejections(tables: pd.DataFrame, n: int, alpha: float) -> pd.DataFrame:
    """Return each test's rejection rate in `n` simulations, given their labelled p-values."""
    outcomes = pd.DataFrame({"rejected": tables["p_value"] < alpha, "tested": tables["p_value"].notna()})
    labels = [tables[name] for name in tables if name != "p_value"]
    counts = outcomes.groupby(labels, sort=False, dropna=False, observed=True).sum()
    rejection_rate, z = counts["rejected"] / n, special.ndtri(0.975)
    std_error = np.sqrt(rejection_rate * (1 - rejection_rate) / n)
    center, half_width = rejection_rate + z**2 / (2 * n), z * np.hypot(std_error, z / (2 * n))
    low, high = (((center + side * half_width) / (1 + z**2 / n)).clip(0, 1) for side in (-1, 1))
    columns = {"power": rejection_rate, "std_error": std_error, "conf_low": low, "conf_high": high}
    return pd.DataFrame(columns | {"simulations": n, "failed": n - counts["tested"]}).reset_index()


def _run_test(
    design: Design, dropout_mask: Flags | bool, true_values: ParameterValues, test: TestFunction, y: Floats
) -> pd.DataFrame:
    """Return one simulated study's p-values, with the columns that identify each test."""
    simulated, estimate = refit_response(design, np.where(dropout_mask, np.nan, y), true_values)
    table = test(Fit(spec=simulated.spec, estimate=estimate, design=simulated, nobs=simulated.nobs))
    if not isinstance(table, pd.DataFrame) or "p_value" not in table:
        raise ValueError("test must return a table with a p_value column, as fit.coefficients() does.")
    # Columns after the p-value, such as a note, vary between simulations, so they are not labels.
    dtypes = table.loc[:, :"p_value"].dtypes
    labels = [name for name, dtype in dtypes.items() if dtype.kind not in "iuf"]
    if labels and labels[-1] in ("contrast", "kind"):  # the numbers before these are the values of at= and by=
        labels = list(dtypes.loc[: labels[-1]].index)
    if not labels or table.duplicated(labels).any():
        return table[[*labels, "p_value"]].assign(row=range(len(table)))
    return table[[*labels, "p_value"]]
