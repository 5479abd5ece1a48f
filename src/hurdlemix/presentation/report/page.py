"""Assembles the report and writes it."""

import os
import platform
import warnings
from collections.abc import Sequence
from importlib import resources
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

import hurdlemix
from hurdlemix.design.part_labels import get_part_label
from hurdlemix.diagnostics.checklist import run_checks
from hurdlemix.errors import FitWarning
from hurdlemix.inference import Fitted
from hurdlemix.inference.averages import normalize_names
from hurdlemix.inference.mean_check import check_population_mean
from hurdlemix.presentation.options import validate_flag
from hurdlemix.presentation.redaction import Redactor
from hurdlemix.presentation.report import description, tables
from hurdlemix.presentation.report.figures import FigureRenderer
from hurdlemix.presentation.summary import summary
from hurdlemix.runtime.files import REPORT, resolve_output_path, write_output


def report(
    fit: Fitted,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    time: str | None = None,
    cluster: str | Sequence[str] | None = None,
    coordinates: Sequence[str] | None = None,
    labels: bool = False,
    seed: int | np.random.Generator | None = 0,
) -> Path:
    """Write one HTML file with the model, its problems, estimates, effects, checks and plots.

    The file has no script and fetches nothing, so it can be mailed, read offline or printed.

    Args:
        fit: The fit.
        path: The output file. It may replace an earlier report, but no other file.
        title: The heading; by default the kind of model and its response.
        time: As in `check`.
        cluster: As in `check`.
        coordinates: As in `check`.
        labels: Name rows and groups, and map the rows' locations. By default the report does neither.
        seed: Fixes the draws behind the checks and the plots.

    Returns:
        The absolute path.
    """
    from jinja2 import Environment, StrictUndefined

    design, target = fit.require_design("report"), resolve_output_path(path, REPORT)
    validate_flag("labels", labels)
    # The report prints the call that reproduces it, which needs an integer.
    integer_seed = int(seed if isinstance(seed, Integral) else np.random.default_rng(seed).integers(2**32))
    clusters = normalize_names(cluster)
    checks, fit_summary = run_checks(fit, time, clusters, 0.05, integer_seed, labels, coordinates), summary(fit)
    redactor = Redactor() if labels else Redactor.from_design(design, clusters)
    renderer = FigureRenderer(fit, [name for name in fit.spec.predictors if name not in redactor.labels], redactor)
    options: dict[str, Any] = {"title": title, "time": time, "cluster": clusters, "coordinates": coordinates}
    options |= {"labels": bool(labels), "seed": integer_seed}
    arguments = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    content: dict[str, Any] = {
        "title": title or f"{fit_summary.title} of {fit.spec.response}",
        "summary": fit_summary,
        "problems": [*fit_summary.problems, *filter(None, [check_population_mean(fit)])],
        "paragraphs": description.describe_model(fit.spec),
        "equations": description.format_equations(fit.spec),
        "formula_facts": {"Formula", *(part.capitalize() for part in fit.spec.parts)},
        "has_occurrence_part": "occurrence" in fit.spec.parts,
        "count_label": get_part_label(fit.spec, "count"),
        "has_groups": bool(fit.spec.factors or fit.spec.structured),
        "is_redacted": not labels,
        **_build_effects_section(renderer),
        "checks": checks,
        "checks_table": tables.build_checks_table(fit.spec, checks),
        "has_dependence_checks": time is not None or bool(clusters),
        "coefficient_figures": renderer.render_coefficients(),
        "group_figures": renderer.render_random_effects(),
        "map_figures": renderer.render_maps(labels, integer_seed),
        "fit_figures": renderer.render_goodness_of_fit(checks, integer_seed),
        "fit_call": description.format_fit_call(fit.spec),
        "report_call": f"fit.report({target.name!r}{arguments})",
        "table_row_count": len(design.index),
        "columns": list(design.frame.columns),
        "version": hurdlemix.__version__,
        "libraries": {"Python": platform.python_version(), "NumPy": np.__version__}
        | {"SciPy": scipy.__version__, "pandas": pd.__version__},
    }
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Every string that the template prints is redacted, whichever module wrote it.
        finalize=lambda value: redactor.redact_text(value) if type(value) is str else value,
    )
    template = resources.files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    return write_output(target, environment.from_string(template).render(content), REPORT)


def _build_effects_section(renderer: FigureRenderer) -> dict[str, Any]:
    """Return the template's variables for marginal effects and R², with the `FitWarning`s that they raised."""
    fit, predictors = renderer.fit, renderer.predictors
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        effects, omitted = tables.build_effects_table(fit, predictors)
        figures, r2_table = renderer.render_effects(), tables.build_r2_table(fit)
        interactions = [
            (tables.build_interaction_table(fit, *pair), renderer.render_interaction(*pair))
            for pair in tables.find_interactions(fit.require_design("report"), predictors)
        ]
    return {
        "r2_table": r2_table,
        "effects": effects,
        "omitted_predictors": omitted,
        "effect_figures": figures,
        "interactions": interactions,
        "effect_warnings": list(dict.fromkeys(str(each.message) for each in caught if each.category is FitWarning)),
    }
