"""The saved form of matrices, structured terms and smooths, which docs/saved-format.md describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hurdlemix.arrays import encode_array
from hurdlemix.design import limits
from hurdlemix.design.columns import make_level_index
from hurdlemix.design.expressions import Expression
from hurdlemix.design.groups import GroupLevels
from hurdlemix.design.labelled_matrix import LabelledMatrix
from hurdlemix.design.parsed_model import CoupledTerm
from hurdlemix.design.saved_values import (
    decode_group_levels,
    decode_levels,
    encode_group_levels,
    encode_levels,
    get_field,
    read_array,
    require_valid,
)
from hurdlemix.design.smooths import SmoothSpec
from hurdlemix.design.smooths.cubic import CubicBasis
from hurdlemix.design.smooths.thin_plate import SurfaceBasis
from hurdlemix.design.structured import StructuredEncoder, find_distinct_nodes, make_structured_spec
from hurdlemix.design.structured_terms import MATRIX_KINDS
from hurdlemix.design.types import StructuredRows, StructuredSpec


def encode_matrix(matrix: LabelledMatrix) -> dict[str, Any]:
    """Store the lower triangle by rows, or only its nonzero elements if that is smaller."""
    triangle = matrix.values[np.tri(len(matrix.labels), dtype=bool)]
    indices = np.flatnonzero(triangle) if 2 * np.count_nonzero(triangle) < len(triangle) else None
    return {
        "labels": encode_levels(matrix.labels.tolist()),
        "indices": None if indices is None else encode_array(indices),
        "values": encode_array(triangle if indices is None else triangle[indices]),
    }


def decode_matrix(name: str, saved: Any) -> LabelledMatrix:
    labels = make_level_index(decode_levels(get_field(saved, "labels", list)))
    require_valid(len(labels) <= limits.MAX_MATRIX_SIZE, "labels")
    element_count = len(labels) * (len(labels) + 1) // 2
    if saved.get("indices") is None:
        triangle = read_array(saved, "values", (element_count,))
    else:
        indices, triangle = read_array(saved, "indices", (None,), "int64"), np.zeros(element_count)
        require_valid(((indices >= 0) & (indices < element_count)).all(), "indices")
        triangle[indices] = read_array(saved, "values", indices.shape)
    values, lower_mask = np.empty((len(labels), len(labels))), np.tri(len(labels), dtype=bool)
    values[lower_mask] = values.T[lower_mask] = triangle
    return LabelledMatrix(name, labels, values)


def encode_structured_term(spec: StructuredSpec) -> dict[str, Any]:
    encoder: StructuredEncoder = spec.encoder
    return {
        "group_levels": encode_group_levels(encoder.groups) if encoder.groups and spec.matrix is None else None,
        "time_unit": encoder.time_unit,
        "time_step": encoder.time_step,
        "time_origins": None if encoder.time_origins is None else encode_array(encoder.time_origins),
        "node_levels": encode_array(spec.nodes.codes),
        "node_coordinates": encode_array(spec.nodes.coordinates),
    }


def decode_structured_term(coupled: CoupledTerm, saved: Any, matrices: Mapping[str, LabelledMatrix]) -> StructuredSpec:
    term, groups = coupled.term, None
    if term.kind in MATRIX_KINDS:
        groups = GroupLevels((matrices[term.group[0]].labels,), None)
    elif term.group:
        groups = decode_group_levels(get_field(saved, "group_levels", dict), len(term.group))
    encoder = StructuredEncoder(term, groups, get_field(saved, "time_unit", str), get_field(saved, "time_step", float))
    require_valid(1 <= encoder.time_step < np.inf, "time_step")
    if term.has_discrete_time:
        encoder = replace(encoder, time_origins=read_array(saved, "time_origins", (encoder.level_count,)))
    codes = read_array(saved, "node_levels", (None,), "int64")
    require_valid(len(codes) and codes.min() >= 0 and codes.max() < encoder.level_count, "node_levels")
    coordinates = read_array(saved, "node_coordinates", (len(codes), len(term.coordinates)))
    return make_structured_spec(coupled, encoder, find_distinct_nodes(StructuredRows(coordinates, codes)), matrices)


def encode_smooth(smooth: SmoothSpec) -> dict[str, Any]:
    basis = smooth.basis
    return {
        "center": encode_array(smooth.center),
        "knots": encode_array(basis.knots),
        "basis": encode_array(basis.second_derivatives if isinstance(basis, CubicBasis) else basis.coefficients),
        "transform": encode_array(smooth.transform),
        "penalty_scale": smooth.penalty_scale,
        "is_by_ordered": smooth.is_by_ordered,
    }


def decode_smooth(expression: Expression, saved: Any, levels: Mapping[str, tuple[Any, ...]]) -> SmoothSpec:
    """Decode the smooth `expression`; `levels` holds the fitted levels of the categorical expressions."""
    is_curve = len(expression.covariates) == 1
    knots = read_array(saved, "knots", (None,) if is_curve else (None, 2))
    require_valid(len(knots) > 1 and (not is_curve or (np.diff(knots) > 0).all()), "knots")
    values = read_array(saved, "basis", (len(knots), None))
    basis = CubicBasis(knots, values, expression.settings["bs"] == "cc") if is_curve else SurfaceBasis(knots, values)
    transform = read_array(saved, "transform", (basis.null_count + values.shape[1], None))
    require_valid(len(transform) - transform.shape[1] in (0, 1), "transform")
    return SmoothSpec(
        basis=basis,
        center=read_array(saved, "center", (len(expression.covariates),)),
        transform=transform,
        unpenalized_count=transform.shape[1] - values.shape[1],
        penalty_scale=get_field(saved, "penalty_scale", float),
        by_levels=None if expression.by is None else levels.get(expression.by.text),
        is_by_ordered=get_field(saved, "is_by_ordered", bool),
    )
