"""The report's figures, with their captions, as embedded SVG."""

import base64
import io
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hurdlemix.design.part_labels import get_part_label
from hurdlemix.diagnostics import Checks
from hurdlemix.diagnostics.checks.advice import find_smooth
from hurdlemix.diagnostics.responses import allows_zeros
from hurdlemix.errors import DataError
from hurdlemix.inference import Fitted
from hurdlemix.presentation.plots import PLOTS
from hurdlemix.presentation.plots.canvas import Canvas
from hurdlemix.presentation.plots.effects import DEFAULT_VARIABLE_COUNT, MAX_AVERAGED_ROW_COUNT, count_averaged_rows
from hurdlemix.presentation.plots.estimates import find_effect_pairs
from hurdlemix.presentation.plots.goodness_of_fit import DEFAULT_TREND_COUNT
from hurdlemix.presentation.plots.maps import MAX_PANEL_COUNT, list_fields
from hurdlemix.presentation.redaction import Redactor

_MAX_FACTOR_COUNT = 3
_MAX_SMOOTH_COUNT = 8


@dataclass(frozen=True)
class EmbeddedFigure:
    """A figure as a data URI, with its width in CSS pixels."""

    source: str
    width: int
    name: str
    caption: str


@dataclass(frozen=True)
class FigureRenderer:
    """Renders the figures of each section of the report.

    Attributes:
        predictors: The predictors whose values may be shown.
    """

    fit: Fitted
    predictors: list[str]
    redactor: Redactor

    def render_coefficients(self) -> list[EmbeddedFigure]:
        if not any(term.factors for part in self.fit.spec.parts.values() for term in part.terms):
            return []
        caption = "Each coefficient with its 95% interval. The parts are on different scales. Intercepts are omitted."
        return [self._render_plot("coefficients", "Coefficients", caption)]

    def render_effects(self) -> list[EmbeddedFigure]:
        spec = self.fit.spec
        smoothed = [name for name in self.predictors if any(find_smooth(spec, part, name) for part in spec.parts)]
        names = list(dict.fromkeys([*self.predictors[:DEFAULT_VARIABLE_COUNT], *smoothed[:_MAX_SMOOTH_COUNT]]))
        caption = f"Averages over {self._describe_rows()} with one predictor set to each value, and 95% intervals."
        if len(names) < len(self.predictors):
            caption += (
                f" These are {'' if smoothed else 'the first '}{len(names)} of {len(self.predictors)} predictors."
            )
        with suppress(DataError):  # a term such as log(a - b) can be undefined when one predictor is set alone
            return [self._render_plot("effects", "Effect curves", caption, variable=names)] if names else []
        return []

    def render_interaction(self, variable: str, moderator: str) -> list[EmbeddedFigure]:
        caption = (
            f"Averages over {self._describe_rows()} with both predictors set, and 95% intervals. Crosses are observed "
            "means, which are not adjusted for other predictors or for missing responses."
        )
        with suppress(DataError):
            options = {"variable": moderator, "by": variable, "observed": True}
            return [self._render_plot("effects", f"Means by {variable} and {moderator}", caption, **options)]
        return []

    def render_random_effects(self) -> list[EmbeddedFigure]:
        figures, label = [], get_part_label(self.fit.spec, "count")
        for name, factor in list(self.fit.spec.factors.items())[:_MAX_FACTOR_COUNT]:
            caption = f"The posterior mean (BLUP) of each level of {name}. Levels with few rows are shrunk towards 0."
            figures.append(self._render_plot("random_effects", f"Random effects of {name}", caption, group=name))
            if find_effect_pairs(factor):
                caption = (
                    f"A positive slope means that levels of {name} with fewer zeros also have larger positives. "
                    f"A level with only zeros says little about its {label} effect."
                )
                title = f"The two parts' effects of {name}"
                figures.append(self._render_plot("random_pairs", title, caption, group=name))
        return figures

    def render_maps(self, labels: bool, seed: int) -> list[EmbeddedFigure]:
        """Draw each field on a regular grid. A map of residuals shows the rows' locations, so it needs `labels`."""
        figures, fields = [], list_fields(self.fit.spec)[:_MAX_FACTOR_COUNT]
        for field in fields:
            for part in field.parts:
                label = get_part_label(self.fit.spec, part)
                caption = f"The posterior mean of {field.name} in the {label} part. It tends to 0 away from the data."
                if field.levels is not None and len(field.levels) > MAX_PANEL_COUNT:
                    caption += f" These are the first {MAX_PANEL_COUNT} of {len(field.levels):,} fields."
                options: dict[str, Any] = {"kind": "field", "term": field.name, "part": part}
                figures.append(self._render_plot("map", f"Map of the {label} field", caption, **options))
        locations = fields[0].encoder.term.locations if labels and fields else ()
        if len(names := [name for each in locations for name in each.variables]) == 2:
            caption = "Quantile residuals at the rows' locations. They should show no spatial pattern."
            options = {"kind": "residual", "coordinates": names, "seed": seed}
            figures.append(self._render_plot("map", "Map of residuals", caption, **options))
        return figures

    def render_goodness_of_fit(self, checks: Checks, seed: int) -> list[EmbeddedFigure]:
        scopes = ["group", "population"] if self.fit.spec.factors or self.fit.spec.structured else ["group"]
        captions = {
            "group": "Each bar is an observed frequency, hung from the expected one. A bar that ends below the grey "
            "band marks a value that is more frequent than the model expects; above it, one that is less frequent.",
            "population": "The same against new groups from the fitted population. The band is wider, since it "
            "includes the sampling of groups.",
        }
        figures = [self._render_plot("rootogram", "Rootogram", captions[s], scope=s, seed=seed) for s in scopes]
        if allows_zeros(self.fit.spec.distribution):
            captions = {
                "group": "Rows are binned by their fitted P(Y > 0). The points should lie near the diagonal.",
                "population": "The same with P(Y > 0) from the predictors alone, as for a row of a new group.",
            }
            figures += [
                self._render_plot("calibration", "Calibration", captions[s], scope=s, seed=seed) for s in scopes
            ]
        caption = "Randomised quantile residuals. Under the model they follow the line, and a few leave the band."
        figures.append(self._render_plot("qq", "Residual quantiles", caption, seed=seed))
        trends = checks.table[checks.table["check"] == "trend"].sort_values("p_value")
        ranked = [name for name in dict.fromkeys([*trends["variable"], *self.predictors]) if name in self.predictors]
        if names := [name for name in self.predictors if name in ranked[:DEFAULT_TREND_COUNT]]:
            caption = "Mean residuals in bins of each predictor. They should scatter about 0 with no pattern."
            if len(names) < len(ranked):
                caption += f" These are the {len(names)} of {len(ranked)} predictors with the most significant trends."
            figures.append(self._render_plot("trend", "Residual trends", caption, variable=names, seed=seed))
        return figures

    def _describe_rows(self) -> str:
        is_sampled = count_averaged_rows(self.fit.require_design("report")) > MAX_AVERAGED_ROW_COUNT
        return f"a random {MAX_AVERAGED_ROW_COUNT:,} of the rows" if is_sampled else "the rows"

    def _render_plot(self, kind: str, name: str, caption: str, /, **options: Any) -> EmbeddedFigure:
        from matplotlib import style
        from matplotlib.figure import Figure

        buffer = io.BytesIO()
        # Text is not converted to paths, so the browser supplies any glyphs that Matplotlib's font lacks.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "hurdlemix"}
        with style.context(["default", settings]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
            figure = PLOTS[kind](self.fit, Canvas(Figure, redactor=self.redactor), **options).figure
            figure.get_layout_engine().execute(figure)
            figure.set_layout_engine(None)  # otherwise `savefig` draws the figure twice
            figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
        source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
        return EmbeddedFigure(source, round(figure.get_figwidth() * 90), name, caption)
