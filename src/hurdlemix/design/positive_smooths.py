"""The knots of cubic regression splines in the parts that only positive responses inform.

As in mgcv fitted to the positive rows, they are quantiles of those rows' covariate. The unpenalised columns and the
number of penalised ones do not depend on the response, so coefficients keep their meaning in refits.
"""

from collections.abc import Mapping
from dataclasses import replace

from hurdlemix.design.encoding import make_smooth_columns
from hurdlemix.design.evaluation import Evaluator
from hurdlemix.design.expressions import Expression
from hurdlemix.design.smooths import SmoothSpec
from hurdlemix.design.types import Design, Spec


def list_positive_expressions(spec: Spec) -> dict[str, Expression]:
    """Return the expression of each entry of `spec.smooths` whose knots depend on the response."""
    return {
        name: item.encoder.expression
        for name, item in spec.smooths.items()
        if spec.distribution.zeros == "hurdle"
        and item.part != "occurrence"
        and item.encoder.expression.settings["bs"] == "cr"
    }


def set_positive_smooths(spec: Spec, smooths: Mapping[str, SmoothSpec]) -> Spec:
    """Return `spec` with `smooths`, by expression text. An absent one has the knots of all rows."""
    changed = {
        name: replace(item, encoder=replace(item.encoder, positive_smooth=smooths.get(expression.text)))
        for name, expression in list_positive_expressions(spec).items()
        for item in [spec.smooths[name]]
    }
    return replace(spec, smooths={**spec.smooths, **changed})


def fit_positive_smooths(design: Design) -> Design:
    """Return `design` with those knots at the rows where `design.y` is positive."""
    expressions = list_positive_expressions(design.spec)
    if design.y is None or not expressions:
        return design
    encoder_state = design.spec.parts["count"].encoder.encoder_state
    evaluator = Evaluator(design.columns, design.locator, encoder_state)
    smooths = {}
    for expression in dict.fromkeys(expressions.values()):
        covariates = evaluator.evaluate_smooth_inputs(expression)[0]
        smooths[expression.text] = encoder_state.smooths[expression.text].move_knots(
            covariates, design.y > 0, design.weights
        )
    spec = set_positive_smooths(design.spec, smooths)
    columns = {name: make_smooth_columns(spec.smooths[name], evaluator) for name in expressions}
    return replace(design, spec=spec, rows=replace(design.rows, smooths={**design.rows.smooths, **columns}))
