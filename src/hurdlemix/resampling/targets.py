"""The quantities that `confint` gives intervals for."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.estimation import Estimate
from hurdlemix.inference import Fitted, coefficients, list_variance_quantities, variance_components
from hurdlemix.inference.correction import compute_sampling_variance, compute_t_quantile

COLUMNS = ["kind", "part", "group", "term", "estimate", "std_error", "conf_low", "conf_high"]
# Label switching leaves a class's mass and support point undefined across refits.
KINDS = ("coefficient", "sd", "correlation", "loading", "rho", "range")


@dataclass(frozen=True)
class Target:
    """One row of the table, with the small-sample correction that applies to it.

    Attributes:
        kind: One of `KINDS`.
        source: A coefficient's part, or else the grouping factor, structured term or smooth.
        index: Its index among the part's columns, or among the rows of `variance_components`.
        inflation: The corrected variance of a coefficient, or of a random effect, over the uncorrected.
        inverse_df: Of the t distribution for a coefficient; 0 for the normal.
    """

    kind: str
    source: str
    index: int
    inflation: float
    inverse_df: float = 0.0

    def compute_multiplier(self, level: float) -> float:
        """Return the default interval's half-width, in standard errors."""
        return float(compute_t_quantile(level, np.array(self.inverse_df)) * self.inflation**0.5)


def build_wald_table(fit: Fitted, level: float, corrected: bool) -> pd.DataFrame:
    """Return the default intervals: of the coefficients, then of the random effects' distribution."""
    fixed = coefficients(fit, level, corrected=corrected).assign(kind="coefficient", group="")
    random = variance_components(fit, level, corrected=corrected).assign(part="random")
    return pd.concat([fixed[COLUMNS], random.loc[random["kind"].isin(KINDS), COLUMNS]], ignore_index=True)


def list_targets(fit: Fitted, corrected: bool) -> list[Target]:
    """Return one target for each row of `build_wald_table`."""
    # Refits constrain each variance to 0 or above, so the excess that this causes belongs in their correction.
    estimate, correction = fit.estimate, replace(fit.select_correction(corrected), boundary=None)
    targets = []
    for name, part in estimate.layout.parts.items():
        gradient = np.zeros((len(part.basis), len(estimate.theta)))
        gradient[:, part.slice] = part.basis
        variance = compute_sampling_variance(gradient, estimate.theta_covariance, correction)
        inflations = np.divide(
            variance.corrected_variance, variance.variance, out=np.ones(len(gradient)), where=variance.variance > 0
        )
        pairs = enumerate(zip(inflations, variance.inverse_df, strict=True))
        targets += [Target("coefficient", name, index, *pair) for index, pair in pairs]
    quantities = list_variance_quantities(fit.spec, estimate.layout, estimate.values)
    for index, quantity in enumerate(quantities):
        if quantity.kind in KINDS:
            effects = [correction.effects[quantity.group, index] for index in quantity.effects if corrected]
            lost_df = 1.5 if quantity.kind == "correlation" else 0  # Bartlett's factor for a correlation
            factors = [effect.inflation * effect.df / max(effect.df - lost_df, 1) for effect in effects]
            targets.append(Target(quantity.kind, quantity.group, index, float(np.nanmax([1.0, *factors]))))
    if fit.spec.has_latent_terms:
        rows = variance_components(fit, corrected=False).iloc[len(quantities) :]
        targets += [Target(kind, group, index, 1.0) for index, kind, group in rows[["kind", "group"]].itertuples()]
    return targets


def extract_target_values(spec: Spec, estimate: Estimate, targets: list[Target]) -> Floats:
    """Return the targets' values in `estimate`: infinite where they diverge, and NaN where they are not estimable."""
    fixed = {name: estimate.evaluate_contrasts(name, np.eye(len(part.columns)))[0] for name, part in spec.parts.items()}
    if spec.has_latent_terms:
        fit = Fitted(spec=spec, estimate=estimate, design=None, nobs=0)
        random = variance_components(fit, corrected=False)["estimate"].tolist()
    else:
        random = [quantity.value for quantity in list_variance_quantities(spec, estimate.layout, estimate.values)]
    return np.array([fixed[t.source][t.index] if t.kind == "coefficient" else random[t.index] for t in targets])
