"""Drawing responses from a fit, or from assumed values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design import take_rows
from hurdlemix.design.encoding import count_design_columns
from hurdlemix.design.limits import check_cells
from hurdlemix.design.types import Design, ModelMatrices, Spec
from hurdlemix.distributions import PREDICTOR_KEYS
from hurdlemix.errors import DataError
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.rows import encode_rows, list_group_columns, number_new_levels
from hurdlemix.inference.sampling import EffectSampler, sample_classes
from hurdlemix.inference.scope import Scope, compute_fixed_predictor
from hurdlemix.likelihood.values import ParameterValues
from hurdlemix.tables import get_column_names, to_frame

if TYPE_CHECKING:
    from hurdlemix.inference.latent.components import LatentComponent
    from hurdlemix.inference.latent.nodes import RowSampler
    from hurdlemix.latent.process import Resolution

# Given a number of draws, each factor's effects as draws x levels x effects.
EffectDraws = Callable[[np.random.Generator, int], Mapping[str, Floats]]
# Given a number of draws, the predictors by key, in batches of shape (draw_count, row_count).
PredictorSampler = Callable[[np.random.Generator, int], Iterator[dict[str, Floats]]]

_BATCH_ELEMENT_COUNT = 1 << 17
# A posterior's distribution functions are tabulated once for all draws of a batch of effects.
_MIN_EFFECT_DRAW_COUNT, _MAX_EFFECT_ELEMENT_COUNT = 32, 1 << 21


def simulate(
    fit: Fitted,
    n: int = 1,
    scope: str = "population",
    *,
    data: Any = None,
    seed: int | np.random.Generator | None = None,
) -> np.ndarray:
    """Draw new responses from the fitted model.

    Args:
        fit: The fit.
        n: How many responses to draw for each row.
        scope: `"population"` draws new effects for every group, `"group"` draws them from each group's posterior,
            `"mode"` holds them at their modes, and `"typical"` at zero. Rows of one group share its effects.
            Structured terms are treated alike. Smooths stay at their estimates.
        data: New rows; by default the table that was fitted, with a row of weight w appearing w times. In the
            population scope they need no group column, and each row is then a group of its own.
        seed: Makes the draws repeatable.

    Returns:
        An array of rows by `n`: of integers for counts, unless a missing predictor makes a row NaN.
    """
    has_effects = Scope(fit, scope).has_effects
    if data is not None and scope == "population":
        data = _add_group_columns(fit.spec, data)
    rows, _ = encode_rows(fit, data, "simulate", groups=has_effects)
    if data is None and fit.spec.options.weights is not None:
        rows = _repeat_by_weight(fit.require_design("simulate"), rows)
    numbered_rows = number_new_levels(fit.spec, rows, data if has_effects else None)
    rng = np.random.default_rng(seed)
    return _sample_responses(fit.spec, numbered_rows, make_predictor_sampler(fit, numbered_rows, scope)(rng, n), rng, n)


def make_predictor_sampler(fit: Fitted, rows: ModelMatrices, scope: str) -> PredictorSampler:
    """Return a sampler of the predictors of `rows`, whose levels must all be numbered. Threads may share it."""
    spec, row_scope = fit.spec, Scope(fit, scope)
    factors, uses_groups = row_scope.factors, row_scope.uses_groups
    eta = {PREDICTOR_KEYS[part]: compute_fixed_predictor(fit.estimate, rows, part).value for part in spec.parts}
    process_sampler = None
    if spec.has_latent_terms:
        latent = fit.latent_posterior
        for part in spec.parts:
            eta[PREDICTOR_KEYS[part]] += latent.compute_smooth_values(rows, part)
        if uses_groups:  # the latent posterior includes the bars
            if scope == "mode":
                modes = row_scope(rows).components[0]
                eta |= {"c": modes.c.value, "o": modes.o.value}
            else:
                process_sampler = latent.project_rows(rows).make_sampler(rows)
            return partial(_iterate_batches, spec, rows, eta, lambda *_: {}, process_sampler=process_sampler)
        if scope == "population":
            process_sampler = _make_prior_sampler(latent.components, rows)
    sampler = EffectSampler(fit) if uses_groups and scope == "group" else None

    def sample_effects(rng: np.random.Generator, draw_count: int) -> dict[str, Floats]:
        effect_draws = {
            name: _sample_prior_effects(fit.estimate.values, spec, rows, name, rng, draw_count) for name in factors
        }
        if uses_groups and scope == "mode":
            for name, values in effect_draws.items():
                values[:] = 0
                values[:, : len(spec.factors[name].levels)] = fit.posterior.mode[name]
        elif sampler is not None:
            for name, fitted_effects in sampler.sample(rng, draw_count).items():
                effect_draws[name][:, : fitted_effects.shape[1]] = fitted_effects
        return effect_draws

    return partial(_iterate_batches, spec, rows, eta, sample_effects, process_sampler=process_sampler)


def simulate_responses(
    spec: Spec,
    rows: ModelMatrices,
    values: ParameterValues,
    rng: np.random.Generator,
    n: int,
    resolutions: Mapping[str, tuple["Resolution", ...]] | None = None,
) -> np.ndarray:
    """Return (row_count, n) responses at `values`, with new random effects in each draw.

    Each smooth that `rows` has gets new penalised coefficients too. `resolutions` are the knots that a fit selected
    for its `matern` terms; without them, a term with no `resolution=` has a knot at every location.
    """
    rows = number_new_levels(spec, rows, None)
    eta = {
        PREDICTOR_KEYS[part]: np.where(
            rows.complete_mask, matrix @ values.coefficients[part] + rows.offset.get(part, 0.0), np.nan
        )
        for part, matrix in rows.fixed.items()
    }

    def sample_effects(rng: np.random.Generator, draw_count: int) -> dict[str, Floats]:
        return {name: _sample_prior_effects(values, spec, rows, name, rng, draw_count) for name in spec.factors}

    process_sampler = None
    if spec.structured:
        from hurdlemix.inference.latent.components import list_structured_components

        process_sampler = _make_prior_sampler(list_structured_components(spec, values, resolutions or {}), rows)
    smooth_sds = {name: values.structured[name].loadings.item() for name in rows.smooths}
    batches = _iterate_batches(spec, rows, eta, sample_effects, rng, n, process_sampler, smooth_sds)
    return _sample_responses(spec, rows, batches, rng, n)


def _make_prior_sampler(components: Iterable["LatentComponent"], rows: ModelMatrices) -> "RowSampler | None":
    """Return a sampler of those `components` that belong to structured terms."""
    from hurdlemix.inference.latent.nodes import RowSampler

    selected = [component for component in components if component.term.name in rows.structured]
    return RowSampler.from_prior(selected, rows) if selected else None


def _iterate_batches(
    spec: Spec,
    rows: ModelMatrices,
    fixed: dict[str, Floats],
    sample_effects: EffectDraws,
    rng: np.random.Generator,
    n: int,
    process_sampler: "RowSampler | None" = None,
    smooth_sds: Mapping[str, float] | None = None,
) -> Iterator[dict[str, Floats]]:
    level_count = max((len(factor.levels) for factor in spec.factors.values()), default=1)
    batch_size = max(_BATCH_ELEMENT_COUNT // max(rows.row_count, level_count), 1)
    effect_draw_count = min(_MIN_EFFECT_DRAW_COUNT, _MAX_EFFECT_ELEMENT_COUNT // level_count)
    effect_batch_size = batch_size * max(effect_draw_count // batch_size, 1)
    for start in range(0, n, batch_size):
        draw_count, offset = min(batch_size, n - start), start % effect_batch_size
        if offset == 0:
            effects = sample_effects(rng, min(effect_batch_size, n - start))
        eta = {key: np.broadcast_to(value, (draw_count, rows.row_count)) for key, value in fixed.items()}
        for name, effect_draws in effects.items():
            for index, effect in enumerate(spec.factors[name].effects):
                key, level_effects = PREDICTOR_KEYS[effect.part], effect_draws[offset : offset + draw_count, :, index]
                eta[key] = eta[key] + level_effects.take(rows.codes[name], axis=1) * rows.random[name][:, index]
        for part, draws in process_sampler.sample(rng, draw_count).items() if process_sampler else ():
            eta[PREDICTOR_KEYS[part]] = eta[PREDICTOR_KEYS[part]] + draws
        for name, sd in (smooth_sds or {}).items():
            key, columns = PREDICTOR_KEYS[spec.smooths[name].part], rows.smooths[name].T
            eta[key] = eta[key] + sd * rng.standard_normal((draw_count, len(columns))) @ columns
        yield eta


def _sample_responses(
    spec: Spec, rows: ModelMatrices, batches: Iterable[dict[str, Floats]], rng: np.random.Generator, n: int
) -> np.ndarray:
    if not isinstance(n, Integral) or n < 1:
        raise ValueError(f"n must be a whole number of draws, at least 1, not {n!r}.")
    responses, stop = np.empty((n, rows.row_count)), 0
    for eta in batches:
        start, stop = stop, stop + len(eta["c"])
        responses[start:stop] = spec.distribution.sample(rng, eta, rows.trials)
    is_integer = spec.distribution.family.discrete and np.all(responses < 2.0**62)
    return responses.T.astype(np.int64) if is_integer else responses.T


def _add_group_columns(spec: Spec, data: Any) -> Any:
    """Return the table, with a column of missing labels for each grouping column that it lacks."""
    grouping = set(list_group_columns(spec))
    needed, present = {*grouping, *spec.predictors, spec.options.trials}, get_column_names(data)
    absent = grouping.difference(present, spec.predictors)
    for name, term in spec.structured.items():
        if missing := sorted(absent.intersection(term.encoder.term.coordinate_columns)):
            raise DataError(f"Simulating {name!r} needs the column {missing[0]!r}: add it to `data`.")
    if not absent:
        return data
    return to_frame(data, [name for name in present if name in needed]).assign(**dict.fromkeys(absent, np.nan))


def _repeat_by_weight(design: Design, rows: ModelMatrices) -> ModelMatrices:
    """Return each of the caller's rows as often as its weight, including those dropped for a missing value."""
    assert design.weights is not None
    weights, name = np.zeros(rows.row_count), str(design.spec.options.weights)
    if design.source is not None and design.rows.row_count < rows.row_count:
        given = pd.to_numeric(to_frame(design.source, [name])[name], errors="coerce").to_numpy(float, na_value=0.0)
        weights = np.where(np.isfinite(given), np.maximum(given, 0), 0)
    weights[design.row_indices] = design.weights
    check_cells(
        int(weights.sum()), count_design_columns(design.spec), "this method writes out each row as often as its weight"
    )
    return take_rows(rows, np.repeat(np.arange(rows.row_count), weights.astype(np.intp)))


def _sample_prior_effects(
    values: ParameterValues, spec: Spec, rows: ModelMatrices, name: str, rng: np.random.Generator, draw_count: int
) -> Floats:
    effects = values.effects[name]
    level_count = max(len(spec.factors[name].levels), rows.codes[name].max(initial=0) + 1)
    if effects.masses is None:
        return rng.standard_normal((draw_count, level_count, effects.loadings.shape[1])) @ effects.loadings.T
    return sample_classes(effects.loadings, np.tile(effects.masses, (level_count, 1)), rng, draw_count)
