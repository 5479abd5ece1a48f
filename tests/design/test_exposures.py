import json

import numpy as np
import pytest

from hurdlemix.design import (
    encode_table,
    find_exposure_extrapolation,
    spec_from_json,
    spec_to_json,
)


@pytest.mark.parametrize("occurrence", [None, "~ a + log(z)"])
def test_exposure_outside_fitted_range_is_reported(build, data, occurrence):
    design = build("y ~ x + offset(log(z))", data, occurrence=occurrence)
    spec = spec_from_json(json.loads(json.dumps(spec_to_json(design.spec))))
    assert spec.exposure_ranges == {"log(z)": pytest.approx(np.log([data.z.min(), data.z.max()]))}
    assert find_exposure_extrapolation(spec, encode_table(spec, data.assign(z=data.z.mask(data.k == 1), x=99))) == []
    (message,) = find_exposure_extrapolation(spec, encode_table(spec, data.assign(z=6)))
    assert "'log(z)'" in message


@pytest.mark.parametrize("options", [{"occurrence": "~ x + offset(log(z))"}, {"zeros": "plain"}])
def test_exposure_without_occurrence_coefficient_has_no_range(build, data, options):
    assert build("y ~ x + offset(log(z))", data, **options).spec.exposure_ranges == {}
