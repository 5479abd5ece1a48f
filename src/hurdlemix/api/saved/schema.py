"""The schema of a saved fit, which docs/saved-format.md describes key by key.

Each type has an `_encode_*` function and a `_decode_*` function, side by side. The keys are the file format and never
follow a rename in the code. To add a field, add it to that pair, to the document page, and to `format_1.py`, which
supplies its value for earlier files.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from hurdlemix.api.saved import inference_schema, latent_schema
from hurdlemix.api.saved.values import Json, encode_float, map_optional, map_values
from hurdlemix.arrays import decode_array, encode_array
from hurdlemix.design import Spec, spec_from_json, spec_to_json
from hurdlemix.errors import Problem
from hurdlemix.estimation.result import Estimate, Integration
from hurdlemix.inference.correction import Correction
from hurdlemix.inference.separation import Profile
from hurdlemix.latent.process import Resolution
from hurdlemix.likelihood.covariance import CovarianceParameterization, LatentClasses, SharedSlopes
from hurdlemix.likelihood.integrators import QuadratureOrder
from hurdlemix.likelihood.layout import Layout, PartBasis
from hurdlemix.linalg.block_diagonal import BlockDiagonalLayout
from hurdlemix.posterior.grids import PosteriorGrid
from hurdlemix.posterior.moments import Dependence, Posterior, Regression


@dataclass(frozen=True)
class SavedFit:
    """Everything that a fit needs without its data."""

    spec: Spec
    nobs: int
    n_zeros: int
    estimate: Estimate
    posterior: Posterior
    posterior_grids: tuple[PosteriorGrid, ...]
    correction: Correction
    profiles: Mapping[tuple[str, int], Profile]
    likelihood_ratios: Mapping[tuple[str, str], tuple[float, int]]
    fingerprint: Json


def encode_fit(fit: SavedFit) -> Json:
    """Return the `fit` object of the file."""
    return {
        "model": spec_to_json(fit.spec),
        "data": {"observation_count": int(fit.nobs), "zero_count": int(fit.n_zeros), "fingerprint": fit.fingerprint},
        "estimate": _encode_estimate(fit.estimate),
        "posterior": _encode_posterior(fit.posterior),
        "posterior_grids": list(map(_encode_posterior_grid, fit.posterior_grids)),
        "small_sample_correction": inference_schema.encode_correction(fit.correction),
        "profiles": inference_schema.encode_profiles(fit.profiles),
        "likelihood_ratios": inference_schema.encode_likelihood_ratios(fit.likelihood_ratios),
    }


def decode_fit(node: Json) -> SavedFit:
    """Invert `encode_fit`. A malformed `node` raises whichever built-in error it causes."""
    spec, estimate = spec_from_json(node["model"]), _decode_estimate(node["estimate"])
    return SavedFit(
        spec=spec,
        nobs=int(node["data"]["observation_count"]),
        n_zeros=int(node["data"]["zero_count"]),
        estimate=estimate,
        posterior=_decode_posterior(node["posterior"]),
        posterior_grids=tuple(map(_decode_posterior_grid, node["posterior_grids"])),
        correction=inference_schema.decode_correction(node["small_sample_correction"], spec, estimate),
        profiles=inference_schema.decode_profiles(node["profiles"]),
        likelihood_ratios=inference_schema.decode_likelihood_ratios(node["likelihood_ratios"]),
        fingerprint=dict(node["data"]["fingerprint"]),
    )


def _encode_estimate(estimate: Estimate) -> Json:
    return {
        "parts": map_values(_encode_part, estimate.layout.parts),
        "grouping_factors": map_values(_encode_grouping_factor, estimate.layout.factors),
        "structured_terms": map_values(latent_schema.encode_process_layout, estimate.layout.structured),
        "parameters": encode_array(estimate.theta),
        "parameter_covariance": encode_array(estimate.theta_covariance),
        "model_covariance": map_optional(encode_array, estimate.model_covariance),
        "information_null_space": encode_array(estimate.null_space),
        "active_constraint_normals": encode_array(estimate.active_normals),
        "displacement_from_start": encode_array(estimate.displacement),
        "log_likelihood": encode_float(estimate.loglik),
        "converged": bool(estimate.converged),
        "integration": _encode_integration(estimate.integration),
        "problems": [{"kind": problem.kind, "message": problem.message} for problem in estimate.problems],
    }


def _decode_estimate(node: Json) -> Estimate:
    return Estimate(
        layout=Layout(
            parts=map_values(_decode_part, node["parts"]),
            factors=map_values(_decode_grouping_factor, node["grouping_factors"]),
            structured=map_values(latent_schema.decode_process_layout, node["structured_terms"]),
        ),
        theta=decode_array(node["parameters"]),
        theta_covariance=decode_array(node["parameter_covariance"]),
        model_covariance=map_optional(decode_array, node["model_covariance"]),
        null_space=decode_array(node["information_null_space"]),
        active_normals=decode_array(node["active_constraint_normals"]),
        displacement=decode_array(node["displacement_from_start"]),
        loglik=float(node["log_likelihood"]),
        converged=bool(node["converged"]),
        integration=_decode_integration(node["integration"]),
        problems=tuple(Problem(kind=item["kind"], message=item["message"]) for item in node["problems"]),
    )


def _encode_part(part: PartBasis) -> Json:
    return {
        "parameter_range": [int(part.slice.start), int(part.slice.stop)],
        "coefficient_basis": encode_array(part.basis),
        "aliased_columns": encode_array(part.aliased),
        "collinear_directions": encode_array(part.collinear_directions),
        "nonestimable_directions": encode_array(part.nonestimable_directions),
        "recession_directions": encode_array(part.recession_directions),
        "column_scales": encode_array(part.scale),
    }


def _decode_part(node: Json) -> PartBasis:
    return PartBasis(
        slice=slice(*node["parameter_range"]),
        basis=decode_array(node["coefficient_basis"]),
        aliased=decode_array(node["aliased_columns"]),
        collinear_directions=decode_array(node["collinear_directions"]),
        nonestimable_directions=decode_array(node["nonestimable_directions"]),
        recession_directions=decode_array(node["recession_directions"]),
        scale=decode_array(node["column_scales"]),
    )


_PARAMETERIZATIONS: dict[str, type[CovarianceParameterization]] = {
    "normal": CovarianceParameterization,
    "shared_correlated_terms": SharedSlopes,
    "latent_classes": LatentClasses,
}


def _encode_grouping_factor(factor: CovarianceParameterization) -> Json:
    node = {
        "parameterization": next(name for name, kind in _PARAMETERIZATIONS.items() if type(factor) is kind),
        "parameter_range": [int(factor.slice.start), int(factor.slice.stop)],
        "loading_pattern": encode_array(factor.pattern),
        "whitening_matrix": encode_array(factor.whitening),
        "is_shared": bool(factor.is_shared),
    }
    if isinstance(factor, SharedSlopes):
        node["cholesky_pattern"] = encode_array(factor.cholesky_pattern)
    return node


def _decode_grouping_factor(node: Json) -> CovarianceParameterization:
    kind = _PARAMETERIZATIONS[node["parameterization"]]
    return kind(
        slice(*node["parameter_range"]),
        decode_array(node["loading_pattern"]),
        decode_array(node["whitening_matrix"]),
        bool(node["is_shared"]),
        *([decode_array(node["cholesky_pattern"])] if kind is SharedSlopes else []),
    )


def _encode_integration(integration: Integration) -> Json:
    return {
        "methods": dict(integration.methods),
        "log_likelihood_error": map_optional(encode_float, integration.error),
        "node_counts": [[list(map(int, counts)) for counts in order.node_counts] for order in integration.orders],
        "resolutions": {
            name: [{"spacing": spacing, "has_noise": has_noise} for spacing, has_noise in fields]
            for name, fields in integration.resolutions.items()
        },
        "resolution_error": map_optional(encode_float, integration.resolution_error),
    }


def _decode_integration(node: Json) -> Integration:
    return Integration(
        methods=dict(node["methods"]),
        error=map_optional(float, node["log_likelihood_error"]),
        orders=tuple(QuadratureOrder(tuple(map(tuple, submodel))) for submodel in node["node_counts"]),
        resolutions={
            name: tuple(Resolution(float(each["spacing"]), bool(each["has_noise"])) for each in fields)
            for name, fields in node["resolutions"].items()
        },
        resolution_error=map_optional(float, node["resolution_error"]),
    )


def _encode_posterior(posterior: Posterior) -> Json:
    return {
        "means": map_values(encode_array, posterior.mean),
        "modes": map_values(encode_array, posterior.mode),
        "covariances": map_values(encode_array, posterior.covariance),
        "mean_jacobians": map_values(encode_array, posterior.sensitivity),
        "joint_covariances": list(map(_encode_joint_covariance, posterior.dependences)),
        "class_probabilities": map_optional(encode_array, posterior.class_probabilities),
        "class_probability_jacobian": map_optional(encode_array, posterior.class_sensitivity),
        "latent_state": map_optional(latent_schema.encode_latent_state, posterior.latent),
    }


def _decode_posterior(node: Json) -> Posterior:
    return Posterior(
        mean=map_values(decode_array, node["means"]),
        mode=map_values(decode_array, node["modes"]),
        covariance=map_values(decode_array, node["covariances"]),
        sensitivity=map_values(decode_array, node["mean_jacobians"]),
        dependences=tuple(map(_decode_joint_covariance, node["joint_covariances"])),
        class_probabilities=map_optional(decode_array, node["class_probabilities"]),
        class_sensitivity=map_optional(decode_array, node["class_probability_jacobian"]),
        latent=map_optional(latent_schema.decode_latent_state, node["latent_state"]),
    )


def _encode_posterior_grid(grid: PosteriorGrid) -> Json:
    return {
        "grouping_factor": grid.factor,
        "loadings": encode_array(grid.loadings),
        "weights": encode_array(grid.weights),
    }


def _decode_posterior_grid(node: Json) -> PosteriorGrid:
    weights = decode_array(node["weights"]).astype("float32")
    return PosteriorGrid(str(node["grouping_factor"]), decode_array(node["loadings"]), weights)


def _encode_joint_covariance(dependence: Dependence) -> Json:
    return {
        "block_indices": encode_array(dependence.layout.block_indices),
        "row_offsets": encode_array(dependence.layout.row_offsets),
        "column_offsets": encode_array(dependence.layout.column_offsets),
        "block_members": list(map(encode_array, dependence.layout.block_members)),
        "block_values": encode_array(dependence.covariance),
        "regressions": map_values(_encode_regression, dependence.regressions),
    }


def _decode_joint_covariance(node: Json) -> Dependence:
    return Dependence(
        layout=BlockDiagonalLayout(
            block_indices=decode_array(node["block_indices"]),
            row_offsets=decode_array(node["row_offsets"]),
            column_offsets=decode_array(node["column_offsets"]),
            block_members=tuple(map(decode_array, node["block_members"])),
        ),
        covariance=decode_array(node["block_values"]),
        regressions=map_values(_decode_regression, node["regressions"]),
    )


def _encode_regression(regression: Regression) -> Json:
    return {
        "level_offsets": encode_array(regression.level_offsets),
        "latent_indices": encode_array(regression.latent_indices),
        "coefficients": encode_array(regression.coefficients),
    }


def _decode_regression(node: Json) -> Regression:
    return Regression(
        level_offsets=decode_array(node["level_offsets"]),
        latent_indices=decode_array(node["latent_indices"]),
        coefficients=decode_array(node["coefficients"]),
    )
