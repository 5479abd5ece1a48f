"""Encodes the coordinates, levels and covariate of structured terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats, Ints
from hurdlemix.design.columns import Labels, match_levels, to_labels
from hurdlemix.design.evaluation import Evaluator
from hurdlemix.design.groups import GroupLevels, find_groups
from hurdlemix.design.labelled_matrix import LabelledMatrix
from hurdlemix.design.parsed_model import CoupledTerm
from hurdlemix.design.structured_terms import MATRIX_KINDS, StructuredTerm
from hurdlemix.design.times import find_series_origins, find_time_step, read_times, require_whole_numbers
from hurdlemix.design.types import ModelMatrices, Spec, StructuredRows, StructuredSpec
from hurdlemix.errors import DataError, Problem, format_names, suggest_name

_MAX_RELATIVE_DISTANCE = 1.0  # from the fitted bounding box, in lengths of its diagonal


@dataclass(frozen=True, eq=False)
class StructuredEncoder:
    """The state that the training rows give a structured term."""

    term: StructuredTerm
    groups: GroupLevels | None
    time_unit: str = "number"  # see `times.read_times`
    time_step: float = 1.0
    time_origins: Floats | None = None  # (level_count,), the first time of each series, if time is discrete

    @property
    def level_count(self) -> int:
        if self.groups is None:
            return 1
        return len(self.groups.by_column[0] if self.groups.combinations is None else self.groups.combinations[0])


def fit_structured_term(
    coupled: CoupledTerm, evaluator: Evaluator, matrices: Mapping[str, LabelledMatrix]
) -> tuple[StructuredSpec, StructuredRows]:
    """Return a term's spec, and its inputs on the training rows."""
    term = coupled.term
    labels = [to_labels(evaluator.columns[name]) for name in term.group]
    groups = None
    codes: Ints = np.zeros(len(evaluator.locator), dtype=np.intp)
    if term.kind in MATRIX_KINDS:
        groups = GroupLevels((matrices[term.group[0]].labels,), None)
        codes = _match_matrix_levels(term, labels[0], groups.by_column[0])
    elif labels:
        groups, codes = find_groups(labels)
    encoder = StructuredEncoder(term, groups)
    if term.time is not None:
        encoder = _fit_time_axis(encoder, evaluator, codes)
    rows = encode_structured_rows(encoder, evaluator, codes)
    return make_structured_spec(coupled, encoder, find_distinct_nodes(rows), matrices), rows


def make_structured_spec(
    coupled: CoupledTerm, encoder: StructuredEncoder, nodes: StructuredRows, matrices: Mapping[str, LabelledMatrix]
) -> StructuredSpec:
    term, matrix = coupled.term, None
    if term.kind in MATRIX_KINDS:
        matrix = matrices[term.group[0]].covariance if term.kind == "known" else matrices[term.group[0]].adjacency
    return StructuredSpec(
        name=term.name,
        kind=term.kind,
        parts=coupled.parts,
        coupling=coupled.coupling,
        nodes=nodes,
        nu=term.nu,
        resolution=term.resolution,
        matrix=matrix,
        levels=None if encoder.groups is None else encoder.groups.format_labels().rename(":".join(term.group)),
        effect="Intercept" if term.by is None else term.by.name,
        variables=tuple(dict.fromkeys([*term.coordinate_columns, *term.group])),
        encoder=encoder,
    )


def encode_structured_rows(encoder: StructuredEncoder, evaluator: Evaluator, codes: Ints) -> StructuredRows:
    """Evaluate a term's coordinates and covariate on complete rows whose level codes are `codes`."""
    term = encoder.term
    coordinates = np.empty((len(codes), len(term.coordinates)), order="F")
    for index, expression in enumerate(term.locations):
        coordinates[:, index] = evaluator.compute_basis(expression)[0]
    if term.time is not None and len(codes):
        coordinates[:, -1] = _encode_times(encoder, evaluator, codes)
    return StructuredRows(coordinates, codes, _evaluate_covariate(term, evaluator))


def make_unlocated_rows(spec: StructuredSpec, evaluator: Evaluator) -> StructuredRows:
    """Return inputs that need no coordinate or level column: each row is an unseen level at the first node."""
    row_count = len(evaluator.locator)
    coordinates = np.asfortranarray(spec.nodes.coordinates[:1].repeat(row_count, axis=0))
    codes = spec.encoder.level_count + np.arange(row_count)
    return StructuredRows(coordinates, codes, _evaluate_covariate(spec.encoder.term, evaluator))


def match_structured_levels(encoder: StructuredEncoder, columns: Mapping[str, Labels], row_count: int) -> Ints:
    """Return the codes of new rows. Each unseen level, and each row with a missing label, gets a new code."""
    if encoder.groups is None:
        return np.zeros(row_count, dtype=np.intp)
    labels = list(columns.values())
    if encoder.term.kind in MATRIX_KINDS:
        codes = _match_matrix_levels(encoder.term, labels[0], encoder.groups.by_column[0])
    else:
        codes = encoder.groups.match_rows(columns)
    if len(unseen := np.flatnonzero(codes < 0)):
        label_codes = np.array([item.codes[unseen] for item in labels], dtype=np.intp)
        missing_keys = np.where((label_codes < 0).any(axis=0), unseen, -1)
        keys = np.vstack([label_codes, missing_keys])
        codes[unseen] = encoder.level_count + np.unique(keys, axis=1, return_inverse=True)[1].ravel()
    return codes


def find_distinct_nodes(rows: StructuredRows) -> StructuredRows:
    """Return the distinct pairs of code and coordinates, sorted by code and then by each coordinate."""
    order = np.lexsort([*rows.coordinates.T[::-1], rows.codes])
    codes, coordinates = rows.codes[order], rows.coordinates[order]
    first_mask = np.ones(len(order), dtype=bool)
    first_mask[1:] = (codes[1:] != codes[:-1]) | (coordinates[1:] != coordinates[:-1]).any(axis=1)
    return StructuredRows(coordinates[first_mask], codes[first_mask])


def report_time_steps(spec: Spec) -> Iterator[Problem]:
    """Report each AR(1) whose step is not 1."""
    for name, item in spec.structured.items():
        if (step := item.encoder.time_step) != 1:
            step_text = f"{step:.0f}" + " days" * (item.encoder.time_unit in ("date", "duration"))
            yield Problem(
                "time_step",
                f"The times of {name!r} are all a multiple of {step_text} apart, so its step is {step_text}: rho is "
                "the correlation across one step.",
            )


def find_coordinate_extrapolation(spec: Spec, rows: ModelMatrices) -> Iterator[str]:
    """Yield a message for each field for which every row is far outside the fitted locations."""
    for name, item in spec.structured.items():
        if item.kind != "matern" or not rows.complete_mask.any():
            continue
        fitted, new = item.nodes.coordinates[:, :2], rows.structured[name].coordinates[rows.complete_mask, :2]
        lower, upper = fitted.min(axis=0), fitted.max(axis=0)
        distance = np.hypot(*(new - np.clip(new, lower, upper)).T).min()
        if distance > _MAX_RELATIVE_DISTANCE * np.hypot(*(upper - lower)):
            ranges = " and ".join(
                f"{expression.name!r} is {new[:, i].min():.6g} to {new[:, i].max():.6g} (fitted: {lower[i]:.6g} to "
                f"{upper[i]:.6g})"
                for i, expression in enumerate(item.encoder.term.locations)
            )
            yield (
                f"Every new location is far outside the area that {name!r} was fitted to: {ranges}. Check the units "
                "and the order of these columns."
            )


def _evaluate_covariate(term: StructuredTerm, evaluator: Evaluator) -> Floats | None:
    return None if term.by is None else evaluator.compute_basis(term.by)[0].copy()


def _match_matrix_levels(term: StructuredTerm, labels: Labels, levels: pd.Index) -> Ints:
    """Return each row's index into `levels`, or -1 where its label is missing."""
    codes = np.append(match_levels(labels.categories, levels), -1)[labels.codes]
    absent = labels.categories[np.unique(labels.codes[(codes < 0) & (labels.codes >= 0)])]
    if len(absent):
        raise DataError(
            f"The matrix for {term.group[0]!r} lacks {format_names(absent)}, which that column has: add a row "
            f"and a column for every level, or leave those rows out.{suggest_name(absent[0], levels)}"
        )
    return codes


def _fit_time_axis(encoder: StructuredEncoder, evaluator: Evaluator, codes: Ints) -> StructuredEncoder:
    term = encoder.term
    assert term.time is not None
    name = term.time.name
    times, unit = read_times(term.time, evaluator, term.has_discrete_time)
    if not term.has_discrete_time:
        return replace(encoder, time_unit=unit)

    def describe_error(row: int) -> str:
        value = f"{times[row]:.15g}" if unit == "number" else str(evaluator.columns[name][row])
        expected = "whole numbers" if unit == "number" else "a whole number of days apart"
        advice = "use ou() for continuous time" if term.kind == "ar1" else "number the time steps"
        return (
            f"The times of {term.name!r} must be {expected}, but {name!r} is {value} in "
            f"{evaluator.locator.format_row(row)}: {advice}."
        )

    if unit == "number":
        require_whole_numbers(times, describe_error)
    origins = find_series_origins(times, codes, encoder.level_count)
    step = find_time_step(require_whole_numbers(times - origins[codes], describe_error))
    return replace(encoder, time_unit=unit, time_step=step, time_origins=origins)


def _encode_times(encoder: StructuredEncoder, evaluator: Evaluator, codes: Ints) -> Floats:
    term = encoder.term
    assert term.time is not None
    name = term.time.name
    times, unit = read_times(term.time, evaluator, term.has_discrete_time)
    if unit != encoder.time_unit:
        raise DataError(
            f"The time {name!r} of {term.name!r} was fitted as a {encoder.time_unit}, but is now a {unit}: give it "
            "the same type."
        )
    if encoder.time_origins is None:
        return times
    origins = find_series_origins(times, codes, max(codes.max() + 1, encoder.level_count))
    origins[: encoder.level_count] = encoder.time_origins
    return require_whole_numbers(
        (times - origins[codes]) / encoder.time_step,
        lambda row: (
            f"{term.name!r} was fitted with a step of {encoder.time_step:.0f}, but {name!r} in "
            f"{evaluator.locator.format_row(row)} is between two steps of its series: use a whole number of steps, "
            "or fit ou() for continuous time."
        ),
    )
