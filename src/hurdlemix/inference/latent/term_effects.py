"""The posterior of one structured term, at its fitted nodes or at any times and locations."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.design.types import ModelMatrices, Spec, StructuredRows, StructuredSpec
from hurdlemix.inference.fitted import Fitted
from hurdlemix.inference.rows import map_row_blocks


def compute_term_effects(fit: Fitted, name: str, inputs: StructuredRows) -> Floats:
    """Return the posterior means and SDs given theta, before `by` multiplies them: (2, part_count, row_count)."""
    rows = _make_term_rows(fit.spec, name, inputs)
    projection, theta_size = fit.latent_posterior.project_rows(rows), len(fit.estimate.theta)

    def evaluate_block(block: ModelMatrices) -> Floats:
        projected, moments = projection.locate_rows(block), []
        for part in fit.spec.structured[name].parts:
            mean = projected.compute_mean(block, part, [name])
            variance = projected.compute_covariance(block, part, block, part, [name])
            variance += np.square(mean.compute_jacobian(fit.gradient_size)[:, theta_size:]).sum(axis=1)
            moments.append([mean.value, np.sqrt(np.maximum(variance, 0))])
        return np.array(moments).swapaxes(0, 1)

    return np.concatenate(map_row_blocks(evaluate_block, rows), axis=2)


def tabulate_term_effects(fit: Fitted, name: str, tail: float) -> pd.DataFrame:
    """Return the rows of `random_effects` for each fitted time or location, or for each level of a matrix."""
    term = fit.spec.structured[name]
    inputs = term.nodes
    if term.matrix is not None:
        inputs = StructuredRows(np.zeros((term.matrix.shape[0], 0)), np.arange(term.matrix.shape[0]))
    mean, sd = compute_term_effects(fit, name, inputs).swapaxes(1, 2).reshape(2, -1)
    node_indices, part_indices = np.indices((len(inputs.codes), len(term.parts))).reshape(2, -1)
    margin = -special.ndtri(tail) * sd
    columns = {
        "group": name,
        "level": None if term.levels is None else term.levels.to_flat_index()[inputs.codes[node_indices]],
        "part": np.array(term.parts)[part_indices],
        "term": term.effect,
        "estimate": mean,
        "std_error": sd,
        "conf_low": mean - margin,
        "conf_high": mean + margin,
    }
    for label, values in decode_coordinates(term, inputs).items():
        columns[f"{label}_coordinate" if label in columns else label] = values[node_indices]
    return pd.DataFrame(columns)


def decode_coordinates(term: StructuredSpec, inputs: StructuredRows) -> dict[str, Any]:
    """Return each coordinate of fitted levels as the user gave it, by the name of its expression."""
    encoder = term.encoder
    columns = {each.name: values for each, values in zip(encoder.term.coordinates, inputs.coordinates.T, strict=True)}
    if encoder.term.time is not None:
        times: Any = inputs.coordinates[:, -1]
        if encoder.time_origins is not None:
            times = encoder.time_origins[inputs.codes] + encoder.time_step * times
        if encoder.time_unit.startswith("period"):
            times = pd.PeriodIndex.from_ordinals(times.astype(np.int64), freq=encoder.time_unit.split()[1])
        elif encoder.time_unit != "number":
            times = (pd.to_datetime if encoder.time_unit == "date" else pd.to_timedelta)(times, unit="D").round("ms")
        columns[encoder.term.time.name] = times
    return columns


def _make_term_rows(spec: Spec, name: str, inputs: StructuredRows) -> ModelMatrices:
    """Return rows with `inputs` for one term, and the first node or level for every other."""
    row_count = len(inputs.codes)
    zeros = np.zeros(row_count, dtype=np.intp)
    structured = {
        key: StructuredRows(term.nodes.coordinates[zeros], term.nodes.codes[zeros])
        for key, term in spec.structured.items()
    }
    structured[name] = StructuredRows(inputs.coordinates, inputs.codes)
    random = {key: np.zeros((row_count, len(factor.effects))) for key, factor in spec.factors.items()}
    codes, complete_mask = dict.fromkeys(spec.factors, zeros), np.ones(row_count, dtype=bool)
    return ModelMatrices(row_count, {}, {}, codes, random, None, complete_mask, structured)
