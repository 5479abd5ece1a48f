"""The kinds of plot, by name."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from hurdlemix.errors import validate_choice
from hurdlemix.inference import Fitted
from hurdlemix.inference.averages import normalize_names
from hurdlemix.presentation.plots import effects, estimates, goodness_of_fit, maps
from hurdlemix.presentation.plots.canvas import Canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Each draws on a canvas and returns one of its axes.
PLOTS: dict[str, Callable[..., Any]] = {
    "rootogram": goodness_of_fit.plot_rootogram,
    "calibration": goodness_of_fit.plot_calibration,
    "qq": goodness_of_fit.plot_qq,
    "trend": goodness_of_fit.plot_trends,
    "coefficients": estimates.plot_coefficients,
    "random_effects": estimates.plot_random_effects,
    "random_pairs": estimates.plot_effect_pairs,
    "effects": effects.plot_effects,
    "map": maps.plot_map,
}


def plot(
    fit: Fitted,
    name: str | None = None,
    variable: str | Iterable[str] | None = None,
    *,
    kind: str | None = None,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Figure":
    """Draw the fit, or how well it describes the data.

    | name | shows | options |
    |---|---|---|
    | `"rootogram"` | observed frequencies hung from the expected | `scope`, `by`, `largest`, `seed` |
    | `"calibration"` | the proportion of positives against the fitted P(Y > 0) | `scope`, `seed` |
    | `"qq"` | quantile residuals against the normal | `residual`, `seed` |
    | `"trend"` | mean residuals of each part against any columns | `variable`, `seed` |
    | `"coefficients"` | the fixed effects of each part | `part`, `level` |
    | `"random_effects"` | each level's effects, sorted | `group`, `effect`, `level` |
    | `"random_pairs"` | count effects against occurrence effects | `group`, `term` |
    | `"effects"` | occurrence, positive mean and mean | `variable`, `by`, `quantity`, `level`, `observed` |
    | `"map"` | predictions, a field or residuals | `data`, `by`, `kind`, `part`, `term`, `coordinates`, `seed` |

    Args:
        fit: The fit.
        name: One of the plots above; by default `"rootogram"`.
        variable: The columns for `"trend"` or `"effects"`; by default the first few predictors.
        kind: What a map shows: a kind of `predict`, `"field"` or `"residual"`. Without `name`, it names the plot.
        ax: Axes to draw on, for a plot of one panel.
        **options: Those of the plot.

    Returns:
        The Matplotlib figure.
    """
    from matplotlib import pyplot

    if name is None:
        name = "rootogram" if kind is None else kind
    elif kind is not None:
        options["kind"] = kind
    plot_function = PLOTS[validate_choice("kind of plot", name, PLOTS)]
    if variable is not None:
        options["variable"] = normalize_names(variable)
        if not options["variable"]:
            raise ValueError("variable is empty: name at least one column, or leave it out.")
    for option in options:
        validate_choice(f"option of a {name} plot", option, list(inspect.signature(plot_function).parameters)[2:])
    return plot_function(fit, Canvas(pyplot.figure, ax), **options).get_figure(root=True)
