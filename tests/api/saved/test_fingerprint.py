import numpy as np
import pandas as pd
import pytest

import hurdlemix as hm

FORMULA = "y ~ scale(x) + arm + I(w > 1) + (1 | person)"


@pytest.fixture(scope="module")
def table(people):
    return people.assign(y=people["y"].where(people.index != 7))


@pytest.fixture(scope="module")
def path(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("fingerprint") / "fit.json"
    hm.fit(FORMULA, table, family="poisson", occurrence="~ 1").save(path)
    return path


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.assign(x=table["x"] * 1.8 + 32), "column 'x'"),
        (lambda table: table.assign(x=table["x"] + 1e-9 * (table.index == 100)), "column 'x'"),
        (lambda table: table.assign(x=table["x"] + (table.index == 7)), "column 'x'"),
        (lambda table: table.assign(w=table["w"].replace(3, 2)), "column 'w'"),
        (lambda table: table.assign(arm=pd.Categorical(table["arm"], ["treated", "control"])), "order"),
        (lambda table: table.assign(person=pd.Categorical(table["person"], range(59, -1, -1))), "order"),
        (lambda table: table.assign(person=table["person"] + 1), "levels"),
        (lambda table: table.iloc[np.r_[1, 0, 2:480]], "column"),
        (lambda table: table.dropna(), "479 rows, not 480"),
        (lambda table: table.fillna(0), "missing values"),
        (lambda table: table.drop(columns="y"), "missing values"),
    ],
)
def test_load_refuses_changed_raw_columns(table, path, change, cause):
    with pytest.raises(hm.DataError, match=f"not the table.*{cause}"):
        hm.load(path, change(table))


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.astype({"arm": "category", "person": "category", "w": float, "y": "Int64"}),
        lambda table: table.assign(x=[float(f"{value:.15g}") for value in table["x"]]),
        lambda table: table.drop(columns="item").assign(unused=1).set_axis(table.index[::-1]),
    ],
)
def test_load_accepts_other_representation(table, path, change):
    np.testing.assert_allclose(hm.load(path, change(table)).predict(), hm.load(path, table).predict())
