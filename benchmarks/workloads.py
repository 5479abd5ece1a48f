"""The benchmarks' models and the shapes of their data. `simulate.py` draws the tables."""

from dataclasses import dataclass
from typing import Any

INTERCEPT, SLOPE = "(1 | g)", "(1 + t | g)"
NESTED, CROSSED = "(1 | top/g)", "(1 | g) + (1 | item)"


@dataclass(frozen=True)
class Workload:
    """A hurdle regression on four numeric predictors and a three-level factor that is constant within `g`."""

    rows: int = 0
    count: str = INTERCEPT  # each part's random terms
    occurrence: str = INTERCEPT
    coupling: str = "correlated"
    group_rows: int = 10  # on average
    groups: int | None = None  # in place of `group_rows`
    unequal: bool = False  # the k-th group has 1/k of the first one's rows
    extra_columns: int = 0
    occurrence_intercept: float = -0.2
    site_count: int = 0  # the levels of a further fixed factor, which has no effect
    family: str = "nb2"

    def get_fit_arguments(self, **options: Any) -> dict[str, Any]:
        """Return the arguments of `hurdlemix.fit`, except the data."""
        fixed = ["x1", "x2", "x3", "t", "arm", *(f"z{k}" for k in range(self.extra_columns))]
        fixed += ["site"] if self.site_count else []
        count, occurrence = (" + ".join([*fixed, bars] if bars else fixed) for bars in (self.count, self.occurrence))
        model = {"formula": f"y ~ {count}", "occurrence": f"~ {occurrence}", "coupling": self.coupling}
        model |= ({} if self.family == "nb2" else {"family": self.family}) | options
        if model.get("zeros") == "plain":
            del model["occurrence"], model["coupling"]
        return model


WORKLOADS = {
    "fixed": Workload(200_000, "", "", "independent"),
    "intercepts": Workload(100_000, coupling="independent"),
    "correlated": Workload(20_000),
    "slopes": Workload(20_000, SLOPE, coupling="independent"),
    "correlated_slopes": Workload(5_000, SLOPE),
    "nested": Workload(50_000, NESTED, NESTED, "independent"),
    "crossed": Workload(50_000, CROSSED, CROSSED, "independent", group_rows=20),
    "crossed_correlated": Workload(50_000, CROSSED, CROSSED, group_rows=20),
}

SHAPES = {
    "pairs": Workload(group_rows=2),
    "huge_groups": Workload(groups=10),
    "unequal": Workload(group_rows=25, unequal=True),
    "wide": Workload(extra_columns=93),  # 100 fixed columns in each part
    "mostly_zeros": Workload(occurrence_intercept=-3.7),  # about 95% zeros
    "both_slopes": Workload(count=SLOPE, occurrence=SLOPE),
    "many_levels": Workload(group_rows=40, site_count=40),
    "amounts": Workload(group_rows=6, family="gamma"),
    "crossed_items": Workload(count=CROSSED, occurrence=CROSSED, coupling="independent", group_rows=15),
}

SALAMANDERS = {
    "formula": "count ~ spp + mined + (1 | site)",
    "occurrence": "~ spp + mined + (1 | site)",
    "coupling": "independent",
}

GENES = {"formula": "~ case + x + offset(log_depth) + (1 | subject)"}

OUTCOMES = {"formula": "~ x + arm + (1 | g)", "occurrence": "~ x + arm + (1 | g)", "coupling": "independent"}
