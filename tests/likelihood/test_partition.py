"""Partitioning groups into blocks loses no row, and changes no result."""

import numpy as np
import pytest
from simulators import simulate_hurdle_counts

import hurdlemix as hm
from hurdlemix.estimation.estimability import find_estimable
from hurdlemix.likelihood.integrators import make_uniform_order
from hurdlemix.likelihood.marginal import MarginalLikelihood
from hurdlemix.likelihood.partition import partition_groups, select_low_discrepancy_sample
from hurdlemix.likelihood.submodel import make_submodel_builder
from hurdlemix.runtime.threads import limit_threads


@pytest.mark.parametrize("seed", range(30))
def test_partition_assigns_each_used_row_once_to_its_group(seed):
    rng = np.random.default_rng(seed)
    level_count, row_count = rng.choice([3, 150, 9000]), rng.choice([5000, 40_000, 150_000])
    codes = (level_count * rng.uniform(size=row_count) ** rng.choice([1, 6])).astype(np.intp)
    positive_mask = rng.uniform(size=row_count) < rng.choice([0, 0.05, 0.6])
    row_mask = positive_mask if seed % 2 else None
    blocks = partition_groups(codes, level_count, [[1], [2], [3], [1, 1]][rng.integers(4)], 9, positive_mask, row_mask)
    assert sorted(np.concatenate([block.level_indices for block in blocks])) == list(range(level_count))
    use_counts = np.bincount(np.concatenate([block.row_indices for block in blocks]), minlength=row_count)
    assert (use_counts == 1)[positive_mask].all()
    assert use_counts.max() <= 1
    assert row_mask is not None or use_counts.all()
    for block in blocks:
        assert (codes[block.row_indices] == block.level_indices.repeat(np.diff(block.group_bounds))).all()


@pytest.mark.parametrize("period", [2, 3, 4, 8, 16])
def test_low_discrepancy_sample_is_uniform_modulo_period(period):
    mask = select_low_discrepancy_sample(item_count=4800, fraction=1 / 8)
    assert np.bincount(np.flatnonzero(mask) % period) == pytest.approx(4800 / 8 / period, rel=0.15)


def test_large_fit_is_invariant_to_threads_and_partition():
    data = simulate_hurdle_counts(group_count=16_000, group_size=8).sample(frac=0.9, random_state=0)

    def fit_coefficients(table, thread_count):
        with limit_threads(thread_count):
            return hm.fit("y ~ x + f + (1 | g)", table, coupling="independent").coefficients()

    expected = fit_coefficients(data, 2)
    assert expected.equals(fit_coefficients(data, 1))
    # Relabelling the groups changes the blocks and the subsample.
    actual = fit_coefficients(data.assign(g=np.random.default_rng(0).permutation(16_000)[data["g"]]), 1)
    assert ((actual["estimate"] - expected["estimate"]) / expected["std_error"]).abs().max() < 0.01
    assert actual["std_error"].to_numpy() == pytest.approx(expected["std_error"], rel=0.005)


@pytest.mark.parametrize("dispersion", ["~ 1", "~ x"])
def test_deferred_columns_give_same_evaluation(dispersion):
    design = hm.Model("y ~ x + f + (1 + t | g)", simulate_hurdle_counts(40, 8), dispersion=dispersion).design
    layout = find_estimable(design).layout
    theta, evaluations = np.random.default_rng(0).normal(0, 0.3, layout.size), []
    for max_resident_row_count in 0, design.rows.row_count:
        submodel = make_submodel_builder(design, layout, "cod", {}, max_resident_row_count)()
        assert isinstance(submodel.blocks[0].terms[0].columns, dict) == bool(max_resident_row_count)
        likelihood = MarginalLikelihood(submodel, layout)
        evaluations.append(likelihood.evaluate_loglik(theta, make_uniform_order(submodel, 3), 2))
    actual, expected = evaluations
    assert actual.value == expected.value
    assert np.array_equal(actual.gradient, expected.gradient)
    assert np.array_equal(actual.hessian, expected.hessian)
