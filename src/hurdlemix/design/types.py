"""The frozen description of a model, and its arrays for one table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hurdlemix.arrays import Flags, Floats, Ints
from hurdlemix.design.columns import RowLocator, Values, make_frame
from hurdlemix.design.labelled_matrix import LabelledMatrix
from hurdlemix.distributions import Distribution
from hurdlemix.errors import Problem


@dataclass(frozen=True)
class Options:
    """The formula and options as the user gave them."""

    formula: str
    occurrence: str | None = None
    family: str = "nb2"
    link: str = "logit"
    dispersion: str = "~ 1"
    zeros: str = "hurdle"
    coupling: str | Mapping[str, str] = "correlated"
    classes: int | None = None
    integration: str | int = "auto"
    weights: str | None = None
    trials: str | None = None
    reml: bool = False
    shape: str = "~ 1"
    robust: bool = False
    cluster: str | None = None
    sampling_weights: str | None = None
    strata: str | None = None
    group_weights: Mapping[str, str] | None = None
    matrices: Mapping[str, LabelledMatrix] | None = None

    @property
    def sampling_weight_columns(self) -> list[str]:
        """The columns of `sampling_weights` and `group_weights`."""
        return [name for name in (self.sampling_weights, *(self.group_weights or {}).values()) if name is not None]

    @property
    def is_survey(self) -> bool:
        return bool(self.sampling_weight_columns) or self.strata is not None

    @property
    def has_sampling_design(self) -> bool:
        """Whether the rows were sampled in a way that the model does not describe: with clusters, strata or weights."""
        return self.is_survey or self.cluster is not None

    @property
    def uses_sandwich(self) -> bool:
        return self.robust or self.has_sampling_design


@dataclass(frozen=True)
class Term:
    """One fixed term, such as `spp:mined`, and the design columns that it spans."""

    name: str
    columns: tuple[int, ...]
    factors: frozenset[str]  # the expressions multiplied together; empty for the intercept
    variables: frozenset[str]  # the table columns that they read


@dataclass(frozen=True)
class PartSpec:
    """The fixed effects of one part of the model."""

    formula: str  # the whole right side as fitted, without the `~`, for display
    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    encoder: Any  # rebuilds the columns and the offset on new rows


@dataclass(frozen=True)
class Effect:
    """One random effect of a grouping factor."""

    part: str
    term: str
    block: int  # effects from one bar share a block; `||` gives each term its own

    @property
    def label(self) -> str:
        return f"{self.part}:{self.term}"


@dataclass(frozen=True)
class FactorSpec:
    """A grouping factor, with its count effects first."""

    name: str
    variables: tuple[str, ...]
    levels: pd.Index
    effects: tuple[Effect, ...]
    coupling: str
    encoder: Any  # rebuilds the level codes and the effects' columns on new rows


@dataclass(frozen=True, eq=False)
class StructuredRows:
    """The inputs of one structured term for some rows.

    Attributes:
        coordinates: Shape (row_count, dimension). For `ar1`, whole steps since the series began; for `ou`, the
            time; for `matern`, east and north in the user's units, then whole steps if it has `| ar1(time)`.
            `known` and `car` have dimension 0.
        codes: The index of the series, replicate or matrix level, or 0 if the term has none. In new data, each
            distinct unseen level has a code of at least the level count.
        by: The covariate that the process multiplies, of shape (row_count,).
    """

    coordinates: Floats
    codes: Ints
    by: Floats | None = None


@dataclass(frozen=True, eq=False)
class StructuredSpec:
    """A Gaussian process over time, space, a relatedness matrix or a neighbour graph."""

    name: str  # the term as written
    kind: str  # "ar1", "ou", "matern", "known" or "car"
    parts: tuple[str, ...]  # count first
    coupling: str
    nodes: StructuredRows  # the distinct training rows, sorted by code and then by coordinates
    nu: float = 1.0
    resolution: float | None = None
    matrix: Any = None  # (level_count, level_count): a dense covariance for "known", a CSR adjacency for "car"
    levels: pd.Index | None = None  # the labels of the codes
    effect: str = "Intercept"  # or the name of `by`
    variables: tuple[str, ...] = ()  # the table columns of its coordinates and levels, without those of `by`
    encoder: Any = None  # rebuilds `StructuredRows` on new rows

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The parameters of one of its unit-variance processes."""
        if self.kind == "matern":
            return ("range", "rho")[: self.nodes.coordinates.shape[1] - 1]
        return {"ar1": ("rho",), "ou": ("range",), "known": (), "car": ("rho",)}[self.kind]


@dataclass(frozen=True, eq=False)
class SmoothTermSpec:
    """The penalised columns of one smooth in one part, or of one level of its `by` factor."""

    name: str  # such as "count:s(x)"
    part: str
    penalized_count: int
    term: str = ""  # the name of the `Term` of `part` that holds its unpenalised columns
    columns: tuple[int, ...] = ()  # the indices of those columns
    level: Any = None  # of a `by` factor
    encoder: Any = None  # rebuilds the columns on new rows


@dataclass(frozen=True)
class Spec:
    """Everything needed to encode a table; it holds no rows."""

    options: Options
    distribution: Distribution
    response: str | None
    parts: Mapping[str, PartSpec]  # keys are `distribution.parts`
    factors: Mapping[str, FactorSpec]
    predictors: Mapping[str, tuple[Any, ...] | None]  # column -> its levels (reference first), or None if numeric
    formula_version: int  # the version of the formula language; see `tokens.FORMULA_VERSION`
    exposure_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # see `exposures`
    binary_values: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of two-valued numeric predictors
    structured: Mapping[str, StructuredSpec] = field(default_factory=dict)
    smooths: Mapping[str, SmoothTermSpec] = field(default_factory=dict)

    @property
    def has_latent_terms(self) -> bool:
        """Whether the model has a structured term or a penalised smooth."""
        return bool(self.structured or self.smooths)

    @property
    def sampling_weight_column(self) -> str | None:
        """The column of each row's sampling weight: `sampling_weights`, or else the innermost `group_weights`."""
        by_factor = self.options.group_weights
        if self.options.sampling_weights is not None or not by_factor:
            return self.options.sampling_weights
        return by_factor[max(by_factor, key=lambda name: len(self.factors[name].levels))]

    @property
    def weight_column(self) -> str | None:
        """The column that weights every average over rows: frequency weights or sampling weights."""
        return self.sampling_weight_column if self.options.weights is None else self.options.weights


@dataclass(frozen=True)
class ModelMatrices:
    """The predictors of some rows as arrays. Parts with the same columns share one matrix."""

    row_count: int
    fixed: Mapping[str, Floats]  # part -> (row_count, column_count), in Fortran order unless broadcast
    offset: Mapping[str, Floats]  # only the parts that have one
    codes: Mapping[str, Ints]  # factor -> index into its levels; -1 for an unseen or absent level
    random: Mapping[str, Floats]  # factor -> (row_count, effect_count), likewise
    trials: Floats | None
    complete_mask: Flags  # False where new data lacks a predictor; such a row's numbers are zeros
    structured: Mapping[str, StructuredRows] = field(default_factory=dict)
    smooths: Mapping[str, Floats] = field(default_factory=dict)  # (row_count, penalized_count), in Fortran order


@dataclass(frozen=True)
class MissingResponseRows:
    """The rows that were not fitted only because their response is missing."""

    row_indices: Ints  # in the caller's table
    frame: pd.DataFrame  # the model's other columns; a level that occurs only here is not in the spec
    weights: Floats | None


@dataclass(frozen=True)
class PseudoWeights:
    """The sampling weights of a pseudo-likelihood.

    A scaled weight is the product of a unit's weight within its parent level and that level's scaled weight.

    Attributes:
        population: (row_count,) each row's sampling weight as given.
        rows: (row_count,) the scaled weights, with mean 1.
        levels: By grouping factor, the scaled weight of each level's log integral, (level_count,).
    """

    population: Floats
    rows: Floats
    levels: Mapping[str, Floats]


@dataclass(frozen=True)
class SamplingDesign:
    """The independent clusters behind a sandwich covariance.

    Attributes:
        cluster_codes: (row_count,) each row's cluster. With `None`, a row of frequency weight w is w clusters.
        stratum_codes: (cluster_count,) each cluster's stratum, or each row's without `cluster_codes`.
        empty_counts: (stratum_count,) the sampled clusters that have no fitted row.
    """

    cluster_codes: Ints | None
    stratum_codes: Ints
    empty_counts: Ints
    weights: PseudoWeights | None = None


@dataclass(frozen=True)
class Design:
    """A model's arrays for the table that it was given."""

    spec: Spec
    rows: ModelMatrices
    y: Floats | None  # None when the table has no response column
    weights: Floats | None  # whole numbers, at least 1
    columns: Mapping[str, Values]  # the kept rows of those that the model uses
    kept_indices: Ints | None  # `row_indices`, or None if every row is kept
    index: pd.Index  # of the caller's whole table
    source: Any  # the caller's table, for columns that the model does not use
    problems: tuple[Problem, ...]
    missing_response: MissingResponseRows | None = None
    sampling: SamplingDesign | None = None  # of a fit with a sandwich covariance

    @cached_property
    def row_indices(self) -> Ints:
        """Each kept row's index in the caller's table."""
        return np.arange(self.rows.row_count) if self.kept_indices is None else self.kept_indices

    @property
    def locator(self) -> RowLocator:
        return RowLocator(self.index, self.kept_indices)

    @property
    def pseudo_weights(self) -> PseudoWeights | None:
        return None if self.sampling is None else self.sampling.weights

    @property
    def average_weights(self) -> Floats | None:
        """The values of `spec.weight_column`, which weight every average over rows."""
        return self.weights if self.pseudo_weights is None else self.pseudo_weights.population

    def compute_row_weights(self, factor_name: str | None = None) -> Floats | None:
        """Return the multiplier of each row's log-likelihood within the integral over a factor, or outside all."""
        if (weights := self.pseudo_weights) is None:
            return self.weights
        if factor_name is None:
            return weights.rows
        return weights.rows / weights.levels[factor_name][self.rows.codes[factor_name]]

    @cached_property
    def frame(self) -> pd.DataFrame:
        """`columns` as a table."""
        return make_frame(self.columns, self.rows.row_count)

    @property
    def positive_count(self) -> int:
        """The weighted count of positive responses."""
        assert self.y is not None
        return int(np.count_nonzero(self.y) if self.weights is None else self.weights @ (self.y > 0))

    @property
    def nobs(self) -> int:
        return self.rows.row_count if self.weights is None else int(self.weights.sum())

    def __getstate__(self) -> dict[str, Any]:
        """Omit `source`, so that pickles hold only the model's columns."""
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"source": None}
