"""Times a hurdle in GPBoost, and prints JSON: `python gpboost_peer.py DATA.csv MODEL_JSON INVERSION_METHOD`.

MODEL_JSON holds the arguments of `hurdlemix.fit`, with random intercepts or `matern(X, Y, nu=1.5)`, which takes
Vecchia's approximation with 10 neighbours. The parts are two fits by Laplace's approximation. GPBoost has no truncated
family, so counts are timed as NB2 on the positives less 1.
"""

import importlib.util
import json
import logging
import os
import re
import sys

from harness import time_repeatedly


def time_hurdle(data: str, model: dict[str, str], inversion_method: str) -> dict[str, object]:
    if importlib.util.find_spec("gpboost") is None:
        return {"absent": True}
    import gpboost
    import pandas as pd

    gpboost.register_logger(logging.getLogger("gpboost"))  # keeps its messages off standard output
    table, terms = pd.read_csv(data), model["formula"].split(" ~ ")[1].split(" + ")
    fixed_names = [term for term in terms if term in table]
    factor_names = re.findall(r"\(1 \| (\w+)\)", model["formula"])

    def fit_part(rows: pd.DataFrame, response: pd.Series, likelihood: str) -> None:
        matrix = pd.get_dummies(rows[fixed_names], drop_first=True, dtype=float)
        matrix.insert(0, "Intercept", 1.0)
        field = {"cov_function": "matern", "cov_fct_shape": 1.5, "gp_approx": "vecchia", "num_neighbors": 10}
        groups = {"group_data": rows[factor_names].to_numpy()}
        part = gpboost.GPModel(
            **(groups if factor_names else {"gp_coords": rows[["X", "Y"]], **field}),
            likelihood=likelihood,
            matrix_inversion_method=inversion_method,
            num_parallel_threads=os.cpu_count(),
        )
        part.fit(y=response.to_numpy(float), X=matrix)
        part.get_coef(std_err=True)
        part.get_cov_pars(std_err=True)

    def fit_hurdle() -> None:
        positives = table[table["y"] > 0]
        fit_part(table, table["y"] > 0, "bernoulli_logit")
        is_gamma = model.get("family") == "gamma"
        fit_part(positives, positives["y"] - (not is_gamma), "gamma" if is_gamma else "negative_binomial")

    return time_repeatedly(fit_hurdle)[0] | {"version": f"{gpboost.__version__} ({inversion_method})"}


if __name__ == "__main__":
    print(json.dumps(time_hurdle(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])))
