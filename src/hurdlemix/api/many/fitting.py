"""Runs one fit for each outcome, resuming from a checkpoint."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from hurdlemix import __version__
from hurdlemix.api.fit import make_fit, select_warning_problems
from hurdlemix.api.many.checkpoint import open_checkpoint
from hurdlemix.api.many.contrasts import mask_redefined_terms
from hurdlemix.api.many.model import CommonModel
from hurdlemix.api.many.outcomes import is_anndata, read_outcomes
from hurdlemix.api.many.records import Record, TableSchema, compute_digest, pack_table
from hurdlemix.api.many.results import ManyFits
from hurdlemix.design import build_design, make_options
from hurdlemix.errors import DataError, FitWarning, FormulaError, validate_choice
from hurdlemix.inference.effects import compute_mean_ratios
from hurdlemix.inference.fixed_effects import compute_coefficient_columns
from hurdlemix.inference.mean_check import check_population_mean
from hurdlemix.inference.term_tests import compute_term_test_columns
from hurdlemix.inference.variances import compute_variance_columns
from hurdlemix.resampling.refits import count_design_elements, drop_source_table
from hurdlemix.runtime.workers import run_each
from hurdlemix.tables import to_frame


def fit_many(
    outcomes: Any,
    formula: str,
    data: Any = None,
    *,
    names: Iterable[Any] | None = None,
    effects: str | Iterable[str] | None = None,
    folder: str | Path | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> ManyFits:
    """Fit one model to each of many outcomes. An outcome that cannot be fitted does not stop the others.

    Args:
        outcomes: Names of columns of `data`; or a table, a NumPy array, a SciPy sparse matrix or an AnnData with one
            column for each outcome and one row for each row of `data`. A missing value drops that row for that
            outcome alone.
        formula: The right side of the model, as `"~ x + (1 | g)"`.
        data: A pandas, Polars or Arrow table, or a dict of columns. For an AnnData, the default is its `obs`.
        names: Names for the outcomes. A matrix's columns are otherwise numbered from 0.
        effects: Predictors whose ratios of population means to compute, for `marginal_effects()` of the result.
        folder: A directory in which each result is stored as it arrives. A later call with the same directory fits
            only the outcomes that are missing, failed, or whose values have changed.
        executor: A `concurrent.futures.Executor` or a Dask client; by default the fits use every core.
        **options: Those of [`fit`][hurdlemix.fit].

    Returns:
        Long tables of the results, and a status for each outcome.

    Raises:
        FormulaError: The formula or an option cannot be used.
        DataError: The predictors cannot be used, or `folder` holds another model's results.
    """
    if not isinstance(formula, str) or not formula.lstrip().startswith("~"):
        raise FormulaError("fit_many takes the outcomes, then a formula with no response, such as '~ x + (1 | g)'.")
    if data is None and is_anndata(outcomes):
        data = outcomes.obs
    design = build_design(make_options(formula, **options), data, response=False)
    model = CommonModel(design, to_frame(data, design.columns))
    outcome_table = read_outcomes(outcomes, data, design, names)
    variables = tuple(dict.fromkeys([effects] if isinstance(effects, str) else () if effects is None else effects))
    for variable in variables:
        validate_choice("predictor in effects", variable, design.spec.predictors)
    indices_by_name = {str(name): index for index, name in enumerate(outcome_table.names)}
    schemas: dict[TableSchema, TableSchema] = {}

    with open_checkpoint(folder, design) as (stored_records, append_record):
        records = {
            name: record
            for name, index in indices_by_name.items()
            if (record := stored_records.get(name))
            and record.status != "failed"
            and (not variables or record.effects == variables)
            and record.digest == compute_digest(outcome_table.get_column(index)[design.row_indices])
        }
        pending_names = [name for name in indices_by_name if name not in records]

        def store_record(index: int, record: Record) -> None:
            append_record(pending_names[index], record)
            records[pending_names[index]] = record.intern_schemas(schemas)

        run_each(
            partial(_fit_outcome, replace(model, design=drop_source_table(design)), variables),
            ((name, outcome_table.get_column(indices_by_name[name])) for name in pending_names),
            len(pending_names),
            store_record,
            title="Fitting outcomes",
            element_count=count_design_elements(design),
            executor=executor,
        )
    fits = ManyFits(model, outcome_table, [records[name] for name in indices_by_name], variables)
    _warn_of_other_versions(records.values())
    _warn_of_problems(records.values())
    return fits


def _fit_outcome(model: CommonModel, variables: tuple[str, ...], outcome: tuple[str, np.ndarray]) -> Record:
    name, values = outcome
    make_record = partial(Record, digest=compute_digest(values[model.design.row_indices]), effects=variables)
    try:
        design = model.make_design(name, values)
        fit = make_fit(design, warn=False)
        tables: dict[str, Any] = {
            "coefficients": compute_coefficient_columns(fit),
            "test_terms": compute_term_test_columns(fit),
            "variance_components": compute_variance_columns(fit),
        }
        added_problems = [mask_redefined_terms(model.design, fit, tables)]
        if variables:
            ratios, ratio_problems = compute_mean_ratios(fit, variables)  # includes the check of the mean
            tables["marginal_effects"] = ratios.drop(columns="kind")
            added_problems += ratio_problems
        else:
            added_problems.append(check_population_mean(fit))
    except (DataError, FormulaError) as error:
        return make_record(status="refused", message=str(error))
    except Exception as error:  # an error in one outcome must not abort the others
        return make_record(status="failed", message=f"{type(error).__name__}: {error}")
    problems = [*fit.problems, *filter(None, added_problems)]
    warning_problems = [*select_warning_problems(design, fit.estimate), *filter(None, added_problems)]
    return make_record(
        status="ok" if fit.converged else "not_converged",
        message=" ".join(problem.message for problem in problems),
        problems=", ".join(dict.fromkeys(problem.kind for problem in problems)),
        warning_kinds=tuple(dict.fromkeys(problem.kind for problem in warning_problems)),
        loglik=fit.loglik,
        aic=fit.aic,
        n_params=int(fit.n_params),
        nobs=int(fit.nobs),
        tables={table_name: pack_table(table) for table_name, table in tables.items()},
    )


def _warn_of_other_versions(records: Iterable[Record]) -> None:
    versions = [record.version for record in records if record.version != __version__]
    if versions:
        warnings.warn(
            f"{len(versions):,} resumed results were computed by hurdlemix {', '.join(sorted(set(versions)))}, whose "
            "intervals, p-values and checks can differ from this version's: choose a new folder to refit them.",
            FitWarning,
            stacklevel=3,
        )


def _warn_of_problems(records: Collection[Record]) -> None:
    kinds_by_outcome = [record.warning_kinds if record.status == "ok" else (record.status,) for record in records]
    if outcome_count := sum(map(bool, kinds_by_outcome)):
        counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(chain(*kinds_by_outcome)).most_common())
        message = f"{outcome_count:,} of {len(records):,} outcomes have problems ({counts}): see the result's status."
        warnings.warn(message, FitWarning, stacklevel=3)
