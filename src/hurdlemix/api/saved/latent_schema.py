"""The saved form of the parameter layout and the posterior of structured terms and smooths."""

from scipy import sparse

from hurdlemix.api.saved.values import Json
from hurdlemix.arrays import decode_array, encode_array
from hurdlemix.likelihood.gaussian.state import LatentState
from hurdlemix.likelihood.process_layout import ProcessLayout


def encode_process_layout(layout: ProcessLayout) -> Json:
    return {
        "parameter_range": [int(layout.slice.start), int(layout.slice.stop)],
        "loading_pattern": encode_array(layout.pattern),
        "loading_scale": float(layout.scale),
        "parameter_names": list(layout.parameter_names),
    }


def decode_process_layout(node: Json) -> ProcessLayout:
    return ProcessLayout(
        slice=slice(*node["parameter_range"]),
        pattern=decode_array(node["loading_pattern"]),
        scale=float(node["loading_scale"]),
        parameter_names=tuple(node["parameter_names"]),
    )


def encode_latent_state(state: LatentState) -> Json:
    return {
        "components": [[name, int(index), int(size)] for name, index, size in state.components],
        "mean": encode_array(state.mean),
        "mean_jacobian": encode_array(state.sensitivity),
        "precision_rows": encode_array(state.data_precision.row),
        "precision_columns": encode_array(state.data_precision.col),
        "precision_values": encode_array(state.data_precision.data),
        "smooth_covariance": encode_array(state.smooth_covariance),
    }


def decode_latent_state(node: Json) -> LatentState:
    components = tuple((str(name), int(index), int(size)) for name, index, size in node["components"])
    size = sum(component[2] for component in components)
    rows, columns, values = (decode_array(node[f"precision_{key}"]) for key in ("rows", "columns", "values"))
    mean = decode_array(node["mean"]).reshape(size)
    return LatentState(
        components=components,
        mean=mean,
        sensitivity=decode_array(node["mean_jacobian"]),
        data_precision=sparse.coo_array((values, (rows, columns)), shape=(size, size)),
        smooth_covariance=decode_array(node["smooth_covariance"]),
    )
