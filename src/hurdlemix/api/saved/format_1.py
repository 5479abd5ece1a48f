"""Migration of a format 1 document to format 2, from JSON to JSON.

Format 1 wrapped each value in an object with one key, its type. The class and field names quoted here are those in
the files, so they never follow a rename in the code.
"""

from typing import Any

from hurdlemix.api.saved.values import Json, map_values

_DTYPE_NAMES = {"<f8": "float64", "<i8": "int64", "|b1": "bool"}
_PARAMETERIZATIONS = {"Structure": "normal", "SharedSlopes": "shared_correlated_terms", "Classes": "latent_classes"}

# For each format 1 class, the format 2 key of each field.
_KEYS = {
    "Estimate": {
        "layout": "layout",
        "theta": "parameters",
        "theta_covariance": "parameter_covariance",
        "flat": "information_null_space",
        "bound": "active_constraint_normals",
        "drift": "displacement_from_start",
        "loglik": "log_likelihood",
        "converged": "converged",
        "integration": "integration",
        "problems": "problems",
    },
    "Layout": {"parts": "parts", "factors": "grouping_factors"},
    "PartBasis": {
        "slice": "parameter_range",
        "basis": "coefficient_basis",
        "aliased": "aliased_columns",
        "collinear": "collinear_directions",
        "unseen": "nonestimable_directions",
        "diverging": "recession_directions",
        "scale": "column_scales",
    },
    **{
        name: {
            "slice": "parameter_range",
            "pattern": "loading_pattern",
            "whitening": "whitening_matrix",
            "shared": "is_shared",
            "root_pattern": "cholesky_pattern",
        }
        for name in _PARAMETERIZATIONS
    },
    "Integration": {"methods": "methods", "error": "log_likelihood_error", "rules": "node_counts"},
    "Problem": {"kind": "kind", "message": "message"},
    "Posterior": {
        "mean": "means",
        "mode": "modes",
        "covariance": "covariances",
        "sensitivity": "mean_jacobians",
        "dependences": "joint_covariances",
        "class_probabilities": "class_probabilities",
        "class_sensitivity": "class_probability_jacobian",
    },
    "Dependence": {"components": "components", "covariance": "block_values", "regressions": "regressions"},
    "Components": {
        "label": "block_indices",
        "row_start": "row_offsets",
        "column": "column_offsets",
        "members": "block_members",
    },
    "Regression": {"starts": "level_offsets", "positions": "latent_indices", "coefficients": "coefficients"},
    "Correction": {"strata": "strata"},
    "Stratum": {
        "factor": "grouping_factor",
        "effect": "effect_index",
        "levels": "level_count",
        "df": "degrees_of_freedom",
        "noise": "sampling_variance",
        "root": "covariance_factor",
    },
}
# Format 2 holds the contents of these fields directly in their parent object.
_INLINED_KEYS = ("layout", "components")


def migrate_fit(node: Json) -> Json:
    """Return the format 2 `fit` object with the meaning and the numbers of the format 1 `node`."""
    state = map_values(_migrate_value, node["state"])
    integration = state["estimate"]["integration"] | {"resolutions": {}, "resolution_error": None}
    return {
        "model": _migrate_model(node["spec"]),
        "data": {
            "observation_count": state["nobs"],
            "zero_count": state["n_zeros"],
            "fingerprint": {"design_sums": state["fingerprint"]},
        },
        "estimate": state["estimate"] | {"structured_terms": {}, "model_covariance": None, "integration": integration},
        "posterior": state["posterior"] | {"latent_state": None},
        "small_sample_correction": {"method": "between_within", **state["correction"]},
        "posterior_grids": [],
        "profiles": [],
        "likelihood_ratios": [],
    }


def _migrate_model(node: Json) -> Json:
    return {
        "options": node["options"],
        "formula_version": 1,
        "response": node["response"],
        "boolean_factors": [],
        "exposure_ranges": {},
        "binary_values": {},
        "matrices": {},
        "structured_terms": {},
        "smooths": {},
        "positive_smooths": {},
        "transform_states": node["states"],
        "factor_levels": node["levels"],
        "predictor_levels": node["predictors"],
        "group_levels": node["groups"],
        "column_names": node["columns"],
    }


def _migrate_value(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_migrate_value, node))
    if not isinstance(node, dict):
        return node
    [(type_name, content)] = node.items()
    match type_name:
        case "float":
            return content
        case "array":
            return {"dtype": _DTYPE_NAMES[content["type"]], "shape": content["shape"], "base64": content["base64"]}
        case "slice":
            return content[:2]
        case "mapping":
            return map_values(_migrate_value, dict(content))
        case "Rule":
            return content["nodes"]
    migrated = {_KEYS[type_name][field]: _migrate_value(value) for field, value in content.items()}
    for key in _INLINED_KEYS:
        migrated |= migrated.pop(key, {})
    if type_name in _PARAMETERIZATIONS:
        migrated["parameterization"] = _PARAMETERIZATIONS[type_name]
    return migrated
