"""The part of the saved-fit schema that gives intervals and tests without the data."""

from collections.abc import Mapping

from hurdlemix.api.saved.between_within import convert_strata
from hurdlemix.api.saved.values import Json, encode_float, map_optional, map_values
from hurdlemix.arrays import decode_array, encode_array
from hurdlemix.design import Spec
from hurdlemix.estimation import Estimate
from hurdlemix.inference.correction import BoundaryExcess, Correction, EffectVariance
from hurdlemix.inference.separation import Profile


def encode_correction(correction: Correction) -> Json:
    boundary = correction.boundary
    return {
        "method": "satterthwaite",
        "description": correction.description,
        "corrected_covariance": encode_array(correction.covariance),
        "covariance_over_df": encode_array(correction.df_matrix),
        "covariance_derivatives": encode_array(correction.derivatives),
        "working_covariance": map_optional(encode_array, correction.working_covariance),
        "boundary_excess": None if boundary is None else encode_array(boundary.covariance),
        "min_df": encode_float(correction.min_df),
        "dispersion_scale": encode_float(correction.dispersion_scale),
        "residual_df": encode_float(correction.residual_df),
        "effect_variances": _encode_effect_variances(correction.effects),
        "whitened_effect_variances": _encode_effect_variances(correction.whitened_effects),
    }


def decode_correction(node: Json, spec: Spec, estimate: Estimate) -> Correction:
    if node["method"] == "between_within":
        return convert_strata(node["strata"], spec, estimate)
    excess = node["boundary_excess"]
    return Correction(
        covariance=decode_array(node["corrected_covariance"]),
        df_matrix=decode_array(node["covariance_over_df"]),
        derivatives=decode_array(node["covariance_derivatives"]),
        working_covariance=map_optional(decode_array, node["working_covariance"]),
        min_df=float(node["min_df"]),
        effects=_decode_effect_variances(node["effect_variances"]),
        whitened_effects=_decode_effect_variances(node["whitened_effect_variances"]),
        dispersion_scale=float(node["dispersion_scale"]),
        residual_df=float(node["residual_df"]),
        description=str(node["description"]),
        boundary=None if excess is None else BoundaryExcess(decode_array(excess), estimate.theta_covariance),
    )


def _encode_effect_variances(effects: Mapping[tuple[str, int], EffectVariance]) -> list[Json]:
    return [
        {
            "grouping_factor": factor,
            "effect_index": int(index),
            "fitted_total": encode_float(effect.fitted_total),
            "restricted_total": encode_float(effect.restricted_total),
            "degrees_of_freedom": encode_float(effect.df),
            "sampling_variance": encode_float(effect.sampling_variance),
        }
        for (factor, index), effect in effects.items()
    ]


def _decode_effect_variances(items: list[Json]) -> dict[tuple[str, int], EffectVariance]:
    return {
        (item["grouping_factor"], item["effect_index"]): EffectVariance(
            fitted_total=float(item["fitted_total"]),
            restricted_total=float(item["restricted_total"]),
            df=float(item["degrees_of_freedom"]),
            sampling_variance=float(item["sampling_variance"]),
        )
        for item in items
    }


def encode_profiles(profiles: Mapping[tuple[str, int], Profile]) -> list[Json]:
    return [
        {
            "part": profile.part,
            "column_index": int(profile.column_index),
            "sign": encode_float(profile.sign),
            "null_statistic": encode_float(profile.null_statistic),
            "statistic_roots": encode_array(profile.roots),
            "coefficients": map_values(encode_array, profile.coefficients),
        }
        for profile in profiles.values()
    ]


def decode_profiles(items: list[Json]) -> dict[tuple[str, int], Profile]:
    return {
        (item["part"], item["column_index"]): Profile(
            part=item["part"],
            column_index=item["column_index"],
            sign=float(item["sign"]),
            null_statistic=float(item["null_statistic"]),
            roots=decode_array(item["statistic_roots"]),
            coefficients=map_values(decode_array, item["coefficients"]),
        )
        for item in items
    }


def encode_likelihood_ratios(ratios: Mapping[tuple[str, str], tuple[float, int]]) -> list[Json]:
    return [
        {"term": term, "part": part, "statistic": encode_float(statistic), "degrees_of_freedom": int(df)}
        for (term, part), (statistic, df) in ratios.items()
    ]


def decode_likelihood_ratios(items: list[Json]) -> dict[tuple[str, str], tuple[float, int]]:
    return {(item["term"], item["part"]): (float(item["statistic"]), int(item["degrees_of_freedom"])) for item in items}
