"""A `Spec` as plain JSON values, and back.

Only the options and the encoder state are stored. Reading parses the formulas again, so a file can hold
nothing that a typed formula could not.
"""

import sys
from collections.abc import Container
from dataclasses import asdict, replace
from typing import Any

from hurdlemix.design.evaluation import EncoderState
from hurdlemix.design.latent_storage import (
    decode_matrix,
    decode_smooth,
    decode_structured_term,
    encode_matrix,
    encode_smooth,
    encode_structured_term,
)
from hurdlemix.design.model_parser import parse_model
from hurdlemix.design.options import normalize_options
from hurdlemix.design.parsed_model import ParsedModel
from hurdlemix.design.positive_smooths import list_positive_expressions, set_positive_smooths
from hurdlemix.design.saved_values import (
    decode_group_levels,
    decode_levels,
    encode_group_levels,
    encode_levels,
    get_field,
    require_valid,
)
from hurdlemix.design.spec import make_spec
from hurdlemix.design.tokens import FORMULA_VERSION
from hurdlemix.design.transforms import TRANSFORMS
from hurdlemix.design.types import Options, Spec


def describe_options(options: Options) -> dict[str, Any]:
    """Return the options as JSON values, with each matrix replaced by its SHA-256 hash."""
    digests = {name: matrix.digest for name, matrix in (options.matrices or {}).items()}
    return asdict(options) | {"matrices": digests or None}


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """The spec as dicts, lists, strings and finite numbers. Levels of other types, such as dates, become text."""
    encoder_state = spec.parts["count"].encoder.encoder_state
    groups = {name: factor.encoder.groups for name, factor in spec.factors.items()}
    return {
        "options": {name: value for name, value in asdict(spec.options).items() if name != "matrices"},
        "formula_version": spec.formula_version,
        "response": spec.response,
        "transform_states": {text: list(state) for text, state in encoder_state.states.items()},
        "factor_levels": {text: encode_levels(levels) for text, levels in encoder_state.levels.items()},
        "boolean_factors": sorted(encoder_state.booleans),
        "exposure_ranges": {name: list(bounds) for name, bounds in spec.exposure_ranges.items()},
        "binary_values": {name: list(pair) for name, pair in spec.binary_values.items()},
        "predictor_levels": {name: levels and encode_levels(levels) for name, levels in spec.predictors.items()},
        "group_levels": {name: encode_group_levels(levels) for name, levels in groups.items()},
        "matrices": {name: encode_matrix(matrix) for name, matrix in (spec.options.matrices or {}).items()},
        "structured_terms": {name: encode_structured_term(term) for name, term in spec.structured.items()},
        "smooths": {text: encode_smooth(smooth) for text, smooth in encoder_state.smooths.items()},
        "positive_smooths": {
            item.encoder.expression.text: encode_smooth(item.encoder.positive_smooth)
            for item in spec.smooths.values()
            if item.encoder.positive_smooth
        },
        "column_names": _list_column_names(spec),
    }


def spec_from_json(saved: Any) -> Spec:
    """The spec that `spec_to_json` described. Anything else raises `DataError` or `FormulaError`."""
    options = get_field(saved, "options", dict)
    require_valid(all(isinstance(name, str) for name in options), "options")
    keyword_options = {name: value for name, value in options.items() if name != "formula"}
    matrices = {name: decode_matrix(name, node) for name, node in get_field(saved, "matrices", dict).items()}
    keyword_options["matrices"] = matrices
    formula_version = get_field(saved, "formula_version", int)
    require_valid(1 <= formula_version <= FORMULA_VERSION, "formula_version")
    model = parse_model(normalize_options(get_field(options, "formula", str), keyword_options), formula_version)
    require_valid(isinstance(saved.get("response"), str | None), "response")
    saved_levels, groups = get_field(saved, "predictor_levels", dict), get_field(saved, "group_levels", dict)
    require_valid(saved_levels.keys() == set(model.predictors), "predictor_levels")
    predictors = {
        name: None if saved_levels[name] is None else decode_levels(saved_levels[name]) for name in model.predictors
    }
    group_levels = {
        name: decode_group_levels(get_field(groups, name, dict), len(item.variables))
        for name, item in model.groupings.items()
    }
    terms = get_field(saved, "structured_terms", dict)
    structured = {
        name: decode_structured_term(item, get_field(terms, name, dict), matrices)
        for name, item in model.structured.items()
    }
    spec = make_spec(model, _decode_encoder_state(model, saved), group_levels, predictors, structured)
    require_valid(_list_column_names(spec) == saved.get("column_names"), "column_names")
    spec = _decode_positive_smooths(spec, get_field(saved, "positive_smooths", dict))
    occurrence_columns = spec.parts["occurrence"].columns if "occurrence" in spec.parts else ()
    return replace(
        spec,
        response=saved.get("response"),
        exposure_ranges=_decode_pairs(saved, "exposure_ranges", occurrence_columns),
        binary_values=_decode_pairs(saved, "binary_values", predictors),
    )


def _list_column_names(spec: Spec) -> dict[str, Any]:
    return {
        "fixed": {name: list(part.columns) for name, part in spec.parts.items()},
        "random": {name: [effect.label for effect in factor.effects] for name, factor in spec.factors.items()},
    }


def _decode_encoder_state(model: ParsedModel, saved: dict[str, Any]) -> EncoderState:
    states, levels = get_field(saved, "transform_states", dict), get_field(saved, "factor_levels", dict)
    encoder_state = EncoderState({}, {})
    for node in (
        node for item in (*model.expressions, *model.multipliers, *model.coordinates) for node in item.iter_nodes()
    ):
        if node.function in TRANSFORMS:
            state = get_field(states, node.text, list)
            is_finite = all(isinstance(number, int | float) and abs(number) <= sys.float_info.max for number in state)
            require_valid(
                is_finite and len(state) == TRANSFORMS[node.function].count_state_values(node.settings), node.text
            )
            encoder_state.states[node.text] = tuple(float(number) for number in state)
    for item in model.expressions:
        if item.function == "C" or (item.function == "column" and item.text in levels):
            encoder_state.levels[item.text] = decode_levels(levels.get(item.text))
    smooths = get_field(saved, "smooths", dict)
    for item in model.expressions:
        if item.function == "s":
            encoder_state.smooths[item.text] = decode_smooth(item, smooths.get(item.text), encoder_state.levels)
    booleans = get_field(saved, "boolean_factors", list)
    scalar_texts = [
        item.text
        for item in model.expressions
        if item.column_suffixes is None and item.text not in encoder_state.levels
    ]
    require_valid(all(text in scalar_texts for text in booleans), "boolean_factors")
    encoder_state.booleans.update(booleans)
    return encoder_state


def _decode_positive_smooths(spec: Spec, saved: dict[str, Any]) -> Spec:
    encoder_state, smooths = spec.parts["count"].encoder.encoder_state, {}
    for item in list_positive_expressions(spec).values():
        if item.text in saved:
            smooths[item.text] = smooth = decode_smooth(item, saved[item.text], encoder_state.levels)
            require_valid(smooth.transform.shape == encoder_state.smooths[item.text].transform.shape, "transform")
    return set_positive_smooths(spec, smooths)


def _decode_pairs(saved: dict[str, Any], key: str, names: Container[str]) -> dict[str, tuple[float, float]]:
    """Decode a mapping from some of `names` to a lower and an upper number."""
    pairs = get_field(saved, key, dict)
    for name, pair in pairs.items():
        require_valid(
            name in names and isinstance(pair, list) and [type(value) for value in pair] == [float, float], key
        )
    return {name: (lower, upper) for name, (lower, upper) in pairs.items()}
