"""Parameterisations of one grouping factor's random-effects distribution.

The effects are `L @ u`. For normal effects `u` is standard normal and the loadings `L` are unconstrained, so a singular
covariance is an interior point, and each coupling is a sparsity pattern of `L`. For latent classes `u` is an indicator
vector. The linear parameters are the nonzero elements of `inverse(whitening) @ L`, then any log masses.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, compress

import numpy as np

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.types import FactorSpec
from hurdlemix.errors import FormulaError
from hurdlemix.likelihood.values import EffectDistribution

_RANK_TOLERANCE = 1e-13  # a pivot relative to its variance
_CORRELATION_RIDGE = 1e-12
_MAX_POLAR_STEP = 1.5  # relative to the length of a row of loadings


@dataclass(frozen=True)
class CovarianceParameterization:
    """Normal effects whose parameters are the elements of `L` in `pattern`."""

    slice: slice
    pattern: Flags  # (effect_count, latent_count)
    whitening: Floats  # (effect_count, effect_count): effects = whitening @ whitened effects
    is_shared: bool

    @property
    def is_linear(self) -> bool:
        return True

    @cached_property
    def correlation_mask(self) -> Flags:
        """The mask of the covariances that may be nonzero, shape (effect_count, effect_count)."""
        loading_mask = (self.whitening != 0) @ self.pattern
        return loading_mask @ loading_mask.T

    def compute_linear_parameters(self, theta: Floats) -> Floats:
        """Return the linear parameters. `theta` may be complex, and may have leading axes."""
        return theta

    def decode_distribution(self, theta: Floats) -> EffectDistribution:
        return EffectDistribution(self.build_loadings(self.compute_linear_parameters(theta)))

    def build_loadings(self, linear_parameters: Floats) -> Floats:
        whitened = np.zeros(self.pattern.shape)
        whitened[self.pattern] = linear_parameters[: np.count_nonzero(self.pattern)]
        return self.whitening @ whitened

    def encode_parameters(self, effects: EffectDistribution) -> Floats:
        """Return the `theta` that gives `effects`, dropping any covariance that the pattern excludes."""
        whitened = EffectDistribution(np.linalg.solve(self.whitening, effects.loadings)).covariance
        # A latent's pivot is the first effect that loads on no later latent.
        last_latents = [max(compress(range(len(mask)), mask), default=-1) for mask in self.pattern.tolist()]
        pivots = [last_latents.index(latent) for latent in range(self.pattern.shape[1])]
        return compute_pivoted_cholesky(whitened * self.correlation_mask, np.array(pivots))[self.pattern]


@dataclass(frozen=True)
class SharedSlopes(CovarianceParameterization):
    """Correlated terms shared by both parts: one Cholesky factor, and an angle for each term.

    The count loadings are `cos(angle)` times the factor and the occurrence loadings `sin(angle)` times it, so that
    either part's variance can be zero.
    """

    cholesky_pattern: Flags  # (term_count, term_count), of the Cholesky factor

    @property
    def is_linear(self) -> bool:
        return False

    def compute_linear_parameters(self, theta: Floats) -> Floats:
        term_count = len(self.cholesky_pattern)
        cholesky_factor = np.zeros((*theta.shape[:-1], term_count, term_count), dtype=theta.dtype)
        cholesky_factor[..., self.cholesky_pattern] = theta[..., :-term_count]
        cholesky_factor = self.whitening[:term_count, :term_count] @ cholesky_factor
        angle = theta[..., -term_count:, np.newaxis]
        loadings = np.concatenate([np.cos(angle) * cholesky_factor, np.sin(angle) * cholesky_factor], axis=-2)
        return (np.linalg.inv(self.whitening) @ loadings)[..., self.pattern]

    def encode_parameters(self, effects: EffectDistribution) -> Floats:
        term_count = len(self.cholesky_pattern)
        count, occurrence = effects.loadings[:term_count], effects.loadings[term_count:]
        sign = np.where((count * occurrence).sum(axis=1) < 0, -1, 1)
        angle = np.arctan2(sign * np.linalg.norm(occurrence, axis=1), np.linalg.norm(count, axis=1))
        cholesky_factor = np.cos(angle)[:, np.newaxis] * count + np.sin(angle)[:, np.newaxis] * occurrence
        cholesky_factor = np.linalg.solve(self.whitening[:term_count, :term_count], cholesky_factor)
        return np.append(
            compute_pivoted_cholesky(cholesky_factor @ cholesky_factor.T, np.arange(term_count))[self.cholesky_pattern],
            angle,
        )


@dataclass(frozen=True)
class LatentClasses(CovarianceParameterization):
    """Support points and log masses, each as a difference from the first class's; the points are then centred."""

    @property
    def is_linear(self) -> bool:
        return False

    def compute_linear_parameters(self, theta: Floats) -> Floats:
        effect_count, class_count = self.pattern.shape
        table = np.zeros((*theta.shape[:-1], effect_count + 1, class_count), dtype=theta.dtype)
        table[..., 1:] = theta.reshape(*theta.shape[:-1], effect_count + 1, class_count - 1)
        table[..., -1, :] -= np.log(np.exp(table[..., -1, :]).sum(axis=-1, keepdims=True))
        table[..., :-1, :] -= (table[..., :-1, :] * np.exp(table[..., -1:, :])).sum(axis=-1, keepdims=True)
        return table.reshape(*theta.shape[:-1], -1)

    def decode_distribution(self, theta: Floats) -> EffectDistribution:
        linear_parameters = self.compute_linear_parameters(theta)
        return EffectDistribution(
            self.build_loadings(linear_parameters), np.exp(linear_parameters[self.pattern.size :])
        )

    def encode_parameters(self, effects: EffectDistribution) -> Floats:
        assert effects.masses is not None
        table = np.vstack([np.linalg.solve(self.whitening, effects.loadings), np.log(effects.masses + 1e-300)])
        return (table[:, 1:] - table[:, :1]).ravel()


def compute_pivoted_cholesky(covariance: Floats, pivots: Ints) -> Floats:
    """Return the pivoted Cholesky factor (size, len(pivots)) of a positive semidefinite `covariance`."""
    remainder = covariance.copy()
    cholesky_factor = np.zeros((len(covariance), len(pivots)))
    for latent, effect in enumerate(pivots):
        if remainder[effect, effect] > _RANK_TOLERANCE * covariance[effect, effect]:
            cholesky_factor[:, latent] = remainder[:, effect] / np.sqrt(remainder[effect, effect])
            cholesky_factor[pivots[:latent], latent] = 0
            remainder -= cholesky_factor[:, latent, np.newaxis] * cholesky_factor[:, latent]
    return cholesky_factor


def rotate_loadings(theta: Floats, step: Floats, loading_rows: list[Ints]) -> Floats:
    """Return `step` (n,) from `theta` as a move in the polar coordinates of each row of loadings.

    A row's length is an SD, and its direction holds correlations. If those are weakly determined, the likelihood has a
    ridge along a sphere, which straight steps soon leave. `loading_rows` gives each row's indices in `theta`.
    """
    move = step.copy() if loading_rows else step
    for indices in loading_rows:
        row, row_step = theta[indices], step[indices]
        if not 0 < row_step @ row_step < (squared_length := row @ row) * _MAX_POLAR_STEP**2:
            continue
        growth = row @ row_step / squared_length
        tangent = row_step - growth * row
        angle = np.sqrt(tangent @ tangent / squared_length)
        if growth > -0.5:  # polar coordinates are singular at a length of 0
            move[indices] = (1 + growth) * (np.cos(angle) * row + np.sinc(angle / np.pi) * tangent) - row
    return move


def make_parameterization(
    factor: FactorSpec, second_moments: Floats, class_count: int | None, start: int, first_part: str = "count"
) -> CovarianceParameterization:
    """Return the parameterisation of `factor`, with parameters from index `start`.

    `second_moments` (effect_count, effect_count) are the mean products of its design columns. The effects of
    `first_part` load on the first latents alone, so quadrature evaluates that predictor at fewer nodes.
    """
    size = len(factor.effects)
    blocks: dict[tuple[str, int], list[int]] = {}
    for index, effect in enumerate(factor.effects):
        blocks.setdefault((effect.part, effect.block), []).append(index)
    same_block_mask = [[(a.part, a.block) == (b.part, b.block) for b in factor.effects] for a in factor.effects]
    whitening = _compute_whitening(np.where(same_block_mask, second_moments, 0.0))

    def make_slice(count: int) -> slice:
        return slice(start, start + int(count))

    if class_count:
        return LatentClasses(
            make_slice((size + 1) * (class_count - 1)), np.ones((size, class_count), dtype=bool), whitening, False
        )
    if factor.coupling != "shared" or len({effect.part for effect in factor.effects}) == 1:
        pattern = _build_loading_pattern(factor, blocks, first_part)
        return CovarianceParameterization(make_slice(pattern.sum()), pattern, whitening, False)
    count_effects = [effect for effect in factor.effects if effect.part == "count"]
    block_mask = np.array([[a.block == b.block for b in count_effects] for a in count_effects])
    count_indices = [[effect.term for effect in count_effects].index(effect.term) for effect in factor.effects]
    assert count_indices == 2 * list(range(len(count_effects))), "shared effects list the same terms in the same order"
    whitening[len(count_effects) :, len(count_effects) :] = whitening[: len(count_effects), : len(count_effects)]
    if block_mask.sum() == len(count_effects):
        return CovarianceParameterization(make_slice(size), block_mask[count_indices], whitening, True)
    factor_pattern = np.tril(block_mask)
    return SharedSlopes(
        make_slice(factor_pattern.sum() + len(count_effects)),
        block_mask[count_indices],
        whitening,
        True,
        factor_pattern,
    )


def _compute_whitening(second_moments: Floats) -> Floats:
    """Return upper triangular `W` with `W.T @ second_moments @ W = I`."""
    scale = np.sqrt(second_moments.diagonal())
    scale = np.where(scale > 0, scale, 1.0)
    correlation = second_moments / (scale[:, np.newaxis] * scale)
    correlation.flat[:: len(scale) + 1] = 1 + _CORRELATION_RIDGE
    # An upper triangle needs no pivoting, so its inverse has exact zeros below the diagonal.
    return np.linalg.inv(np.linalg.cholesky(correlation).T) / scale[:, np.newaxis]


def _build_loading_pattern(factor: FactorSpec, blocks: dict[tuple[str, int], list[int]], first_part: str) -> Flags:
    """Return the sparsity pattern of `L` under which exactly the linked blocks are correlated."""
    terms = {key: {factor.effects[index].term for index in block} for key, block in blocks.items()}
    linked = {key: {key} for key in blocks}
    for a, b in combinations(blocks, 2):
        if factor.coupling == "correlated" and a[0] != b[0] and (len(blocks) == 2 or terms[a] & terms[b]):
            linked[a].add(b)
            linked[b].add(a)
    # A block that links two unlinked blocks must come after both, or its latents would correlate them.
    ordered = sorted(blocks, key=lambda key: (len(linked[key]) > 2, key[0] != first_part))
    if any(len(linked[a]) > 2 and len(linked[b]) > 2 for a in blocks for b in linked[a] - {a}):
        raise FormulaError(
            f"The bars on {factor.name!r} overlap between the parts in a chain that no covariance pattern represents: "
            "split the terms between bars in the same way in both parts, or use coupling='independent'."
        )
    ordered_effects = [(index, key) for key in ordered for index in blocks[key]]
    pattern = np.zeros((len(ordered_effects), len(ordered_effects)), dtype=bool)
    for latent, (_, source) in enumerate(ordered_effects):
        for index, key in ordered_effects[latent:]:
            pattern[index, latent] = key in linked[source]
    return pattern
