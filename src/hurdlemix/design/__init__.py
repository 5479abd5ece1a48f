"""Formula parsing and the construction of design matrices."""

from hurdlemix.design.build import build_design
from hurdlemix.design.encoding import encode_table
from hurdlemix.design.exposures import find_exposure_extrapolation
from hurdlemix.design.fittable import require_fittable
from hurdlemix.design.options import derive_options, make_options
from hurdlemix.design.storage import describe_options, spec_from_json, spec_to_json
from hurdlemix.design.structured import find_coordinate_extrapolation
from hurdlemix.design.subsets import expand_weights, get_source_column, replace_response, take_rows
from hurdlemix.design.types import (
    Design,
    Effect,
    FactorSpec,
    MissingResponseRows,
    ModelMatrices,
    Options,
    PartSpec,
    SmoothTermSpec,
    Spec,
    StructuredRows,
    StructuredSpec,
    Term,
)

__all__ = [
    "Design",
    "Effect",
    "FactorSpec",
    "MissingResponseRows",
    "ModelMatrices",
    "Options",
    "PartSpec",
    "SmoothTermSpec",
    "Spec",
    "StructuredRows",
    "StructuredSpec",
    "Term",
    "build_design",
    "derive_options",
    "describe_options",
    "encode_table",
    "expand_weights",
    "find_coordinate_extrapolation",
    "find_exposure_extrapolation",
    "get_source_column",
    "make_options",
    "replace_response",
    "require_fittable",
    "spec_from_json",
    "spec_to_json",
    "take_rows",
]
