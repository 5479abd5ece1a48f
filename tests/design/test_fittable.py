import pytest

from hurdlemix.design import (
    require_fittable,
)
from hurdlemix.errors import DataError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(y=t.y + 1), 'no zeros.*zeros="truncated"'),
        (lambda t: t.assign(y=0), "only zeros"),
        (lambda t: t.assign(g=1), "'g' has only one level"),
        (lambda t: t.assign(a="lo"), "'a' has only one level"),
        (lambda t: t.assign(a=[f"id{i}" for i in range(120)]), "ID column"),
        (lambda t: t.rename(columns={"y": "Y"}), "no column 'y'. Did you mean 'Y'"),
    ],
)
def test_inestimable_data_is_refused_only_when_fitting(build, data, change, message):
    require_fittable(build("y ~ a + (1 | g)", data))
    design = build("y ~ a + (1 | g)", change(data))
    with pytest.raises(DataError, match=message):
        require_fittable(design)
