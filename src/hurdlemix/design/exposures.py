"""The fitted range of an exposure that is an offset of the count part and a predictor of the occurrence part."""

from hurdlemix.design.types import ModelMatrices, Spec

_RELATIVE_TOLERANCE = 1e-9


def compute_exposure_ranges(spec: Spec, rows: ModelMatrices) -> dict[str, tuple[float, float]]:
    """Return the minimum and maximum of each occurrence column that is a function of the count offsets' variables."""
    variables = {name for offset in spec.parts["count"].encoder.offsets for name in offset.variables}
    if not variables or "occurrence" not in spec.parts:
        return {}
    part, matrix = spec.parts["occurrence"], rows.fixed["occurrence"]
    return {
        part.columns[index]: (float(matrix[:, index].min()), float(matrix[:, index].max()))
        for term in part.terms
        if term.variables and term.variables <= variables
        for index in term.columns
    }


def find_exposure_extrapolation(spec: Spec, rows: ModelMatrices) -> list[str]:
    """Return one message for each exposure column whose values in `rows` leave its fitted range."""
    messages = []
    for name, (lower, upper) in spec.exposure_ranges.items():
        values = rows.fixed["occurrence"][rows.complete_mask, spec.parts["occurrence"].columns.index(name)]
        margin = _RELATIVE_TOLERANCE * max(abs(lower), abs(upper))
        if len(outside := values[(values < lower - margin) | (values > upper + margin)]):
            messages.append(
                f"The occurrence part estimated its coefficient of {name!r} on values from {lower:.4g} to {upper:.4g}, "
                f"so the result at {outside[0]:.4g} is an extrapolation, and is not proportional to the exposure. "
                "Predict within that range and rescale."
            )
    return messages
