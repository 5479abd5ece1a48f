import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hurdlemix.design import spec_from_json, spec_to_json


def test_predictor_levels_start_with_reference(build, data):
    spec = build("y ~ C(a, contr.treatment('mid')) + b + factor(k) + flag + log(z) + (1 + x | g)", data).spec
    assert spec.predictors == {
        "a": ("mid", "hi", "lo"),
        "b": ("no", "yes"),
        "k": (1, 2, 3, 4),
        "flag": (False, True),
        "z": None,
        "x": None,
    }


def list_blocks(factor):
    labels_by_block = {}
    for effect in factor.effects:
        labels_by_block.setdefault(effect.block, []).append(effect.label)
    return list(labels_by_block.values())


def test_effects_are_ordered_by_part_with_one_block_per_bar(build, data):
    design = build("y ~ x + (x + b | g)", data, occurrence="~ (1 | g)")
    assert list_blocks(design.spec.factors["g"]) == [
        ["count:Intercept", "count:x", "count:b[T.yes]"],
        ["occurrence:Intercept"],
    ]
    assert_array_equal(design.rows.random["g"].T, [np.ones(120), data.x, data.b == "yes", np.ones(120)])
    assert_array_equal(design.spec.factors["g"].levels[design.rows.codes["g"]], data.g)


@pytest.mark.parametrize("terms", ["(1 + x || g)", "(1 | g) + (0 + x | g)", "(1 | g) + (x - 1 | g) + (1 | g)"])
def test_double_and_separate_bars_give_separate_blocks(build, data, terms):
    factor = build(f"y ~ {terms}", data, occurrence="~ 1").spec.factors["g"]
    assert list_blocks(factor) == [["count:Intercept"], ["count:x"]]


def test_shared_effects_are_aligned_across_parts(build, data):
    design = build("y ~ (x + z | g)", data, occurrence="~ (z + x | g)", coupling="shared")
    assert [effect.term for effect in design.spec.factors["g"].effects] == ["Intercept", "x", "z"] * 2
    assert_array_equal(design.rows.random["g"][:, :3], design.rows.random["g"][:, 3:])


def test_binary_numeric_predictors_are_recorded_and_saved(build, data):
    table = data.assign(dose=2.5 + 5 * data.flag, late=np.repeat([0, 1, 2], 40), constant=1)
    spec = build("y ~ log(dose) + late + constant + x + flag + b", table).spec
    assert spec.binary_values == spec_from_json(spec_to_json(spec)).binary_values == {"dose": (2.5, 7.5)}
