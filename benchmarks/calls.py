"""Every public function and method, called as a user would call it. These are the rows of methods.py."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REFITS = 40


@dataclass(frozen=True)
class CallContext:
    hm: Any
    fit: Any
    data: Any
    model: dict[str, Any]
    stem: Path  # of the files for this shape and size
    seed: int

    def make_model(self) -> Any:
        return self.hm.Model(data=self.data, **self.model)

    def get_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.model.items() if name != "formula"}

    def get_right_side(self) -> str:
        return self.model["formula"].removeprefix("y ")


def _fit_many(context: CallContext) -> Any:
    return context.hm.fit_many(
        context.data[["y"] * 4].to_numpy(), context.get_right_side(), context.data, **context.get_options()
    ).test_terms()


CALLS: dict[str, Callable[[CallContext], Any]] = {
    "Model": CallContext.make_model,
    "Model.loglik": lambda context: context.make_model().loglik(context.fit.parameters),
    "Model.simulate": lambda context: context.make_model().simulate(context.fit.parameters, 10, seed=context.seed),
    "summary": lambda context: str(context.fit.summary()),
    "coefficients": lambda context: context.fit.coefficients(),
    "covariance": lambda context: context.fit.covariance("g"),
    "variance_components": lambda context: context.fit.variance_components(),
    "random_effects": lambda context: context.fit.random_effects(),
    "predict": lambda context: context.fit.predict(),
    "predict.population": lambda context: context.fit.predict(context.data, scope="population"),
    "predict.interval": lambda context: context.fit.predict(interval="prediction"),
    "pmf": lambda context: context.fit.pmf(range(10)),
    "marginal_effects.factor": lambda context: context.fit.marginal_effects("arm"),
    "marginal_effects.slope": lambda context: context.fit.marginal_effects("x1", by="arm"),
    "marginal_effects.group": lambda context: context.fit.marginal_effects("x1", scope="group"),
    "marginal_means": lambda context: context.fit.marginal_means("arm"),
    "total": lambda context: context.fit.total(by="arm"),
    "r2": lambda context: context.fit.r2(),
    "wald_test": lambda context: context.fit.wald_test([{"count:x1": 1, "count:x2": -1}]),
    "pool": lambda context: context.hm.pool([context.fit, context.fit]).coefficients(),
    "test_terms": lambda context: context.fit.test_terms(),
    "confint.wald": lambda context: context.fit.confint(),
    "confint.sandwich": lambda context: context.fit.confint("sandwich"),
    "confint.profile": lambda context: context.fit.confint("profile", terms="x1"),
    "confint.bootstrap": lambda context: context.fit.confint("bootstrap", n=REFITS, seed=context.seed),
    "simulate": lambda context: context.fit.simulate(10, seed=context.seed),
    "frequencies": lambda context: context.fit.frequencies(),
    "residuals": lambda context: context.fit.residuals(seed=context.seed),
    "check": lambda context: context.fit.check(seed=context.seed),
    "plot": lambda context: context.fit.plot("rootogram"),
    "report": lambda context: context.fit.report(context.stem.with_suffix(".html")),
    "save_and_load": lambda context: (
        context.fit.save(path := context.stem.with_suffix(".saved.json")),
        context.hm.load(path),
    ),
    "update_and_compare": lambda context: context.hm.compare(
        context.fit, context.fit.update(data=context.data, dispersion="~ x1")
    ),
    "power": lambda context: context.hm.power(
        context.make_model(), context.fit.parameters, n=REFITS, seed=context.seed
    ),
    "fit_many": _fit_many,
    "HurdleRegressor": lambda context: (
        context.hm.HurdleRegressor(context.get_right_side(), **context.get_options())
        .fit(context.data, context.data["y"])
        .predict(context.data)
    ),
    "read_table": lambda context: context.hm.read_table(context.stem.with_suffix(".csv")),
}
