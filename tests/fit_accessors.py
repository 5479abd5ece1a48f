"""Model structures and accessors that the estimation tests share."""

import numpy as np
import pandas as pd

STRUCTURES = [
    ("", {}),
    (" + (1 | g)", {}),
    (" + (1 | g)", {"integration": "laplace", "link": "cauchit"}),
    (" + (1 | g)", {"classes": 2}),
    (" + (1 | g) + (1 | item)", {"coupling": "independent"}),
    (" + (1 | top/g)", {"coupling": "independent", "family": "poisson"}),
]


def get_coefficients(fit):
    """Return the estimates and Wald standard errors, without the refits that give a diverging coefficient's limits."""
    tables = {}
    for name, part in fit.spec.parts.items():
        values, gradients = fit.estimate.evaluate_contrasts(name, np.eye(len(part.columns)))
        std_errors = np.sqrt((gradients @ fit.estimate.theta_covariance * gradients).sum(axis=1))
        tables[name] = pd.DataFrame({"estimate": values, "std_error": std_errors}, index=list(part.columns))
    return pd.concat(tables, names=["part", "term"]).sort_index()


def get_message(fit, kind):
    return " ".join(problem.message for problem in fit.problems if problem.kind == kind)


def predict_population(fit, rows, kind="mean"):
    vars(fit)["profiles"] = {}  # profiles take many refits, and give only intervals
    return fit.predict(kind=kind, scope="population")["estimate"][rows].to_numpy()


def get_kinds(fit):
    return {problem.kind for problem in fit.problems}
