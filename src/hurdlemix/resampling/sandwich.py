"""Gives an existing fit the covariance that `robust=True` or `cluster=` would have given it."""

from dataclasses import replace

import pandas as pd

from hurdlemix.design import get_source_column
from hurdlemix.design.model_parser import parse_model
from hurdlemix.design.sampling import add_sampling_design
from hurdlemix.inference import Fitted


def make_robust_fit(fit: Fitted, cluster: str | None) -> Fitted:
    """Return `fit` with a sandwich covariance; `cluster` names a column or a grouping factor."""
    options = fit.spec.options
    if options.uses_sandwich and cluster in (None, options.cluster):
        return fit
    if options.is_survey:
        raise ValueError(f"A survey fit's clusters are part of its design: use fit.update(cluster={cluster!r}).")
    design, options = fit.require_design("The sandwich"), replace(options, robust=True, cluster=cluster)
    parse_model(options, fit.spec.formula_version)  # refuses the terms that leave no independent clusters
    names = (
        [name for factor in fit.spec.factors.values() for name in factor.variables] if cluster is None else [cluster]
    )
    table = {}
    for name in names:
        is_interaction = name in fit.spec.factors and name not in design.columns
        column = pd.Series(design.rows.codes[name]) if is_interaction else get_source_column(design, name)
        table[name] = column.astype("category").set_axis(design.row_indices).reindex(range(len(design.index)))
    return fit.apply_sandwich(add_sampling_design(replace(design, spec=replace(fit.spec, options=options)), table))
