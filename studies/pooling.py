"""Coverage of pooled 95% intervals, and the size of pooled tests: `python studies/pooling.py`.

Both scenarios have lognormal amounts, so that each imputation is an exact draw from its posterior distribution.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy import special

import hurdlemix as hm

IMPUTATION_COUNT = 5
RESIDUAL_SD = 0.6
CLUSTER_SD = 0.5
CLUSTER_SD_RATIOS = np.linspace(0.01, 4, 100)


def is_covered(row: pd.Series, truth: float) -> bool:
    return bool(row["conf_low"] < truth < row["conf_high"])


def impute_normal(rng: np.random.Generator, matrix: np.ndarray, y: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Draw the missing y from the posterior of a normal regression on `matrix`."""
    observed, y = matrix[~is_missing], y.copy()
    solution, (squares,), *_ = np.linalg.lstsq(observed, y[~is_missing])
    variance = squares / rng.chisquare(len(observed) - matrix.shape[1])
    coefficients = rng.multivariate_normal(solution, variance * np.linalg.inv(observed.T @ observed))
    y[is_missing] = rng.normal(matrix[is_missing] @ coefficients, np.sqrt(variance))
    return y


def impute_clustered(
    rng: np.random.Generator, matrix: np.ndarray, clusters: np.ndarray, y: np.ndarray, is_missing: np.ndarray
) -> np.ndarray:
    """Draw the missing y from the posterior of a random-intercept model, with a flat prior on the ratio of its SDs."""
    cluster_count, y = clusters.max() + 1, y.copy()
    matrix = np.hstack([np.eye(cluster_count)[clusters], matrix])
    observed, df = matrix[~is_missing], np.sum(~is_missing) - matrix.shape[1] + cluster_count
    penalty = np.diag(np.arange(matrix.shape[1]) < cluster_count)
    precisions = observed.T @ observed + penalty / CLUSTER_SD_RATIOS[:, np.newaxis, np.newaxis] ** 2
    right_side = observed.T @ y[~is_missing]
    solutions = np.linalg.solve(precisions, right_side)
    squares = y[~is_missing] @ y[~is_missing] - solutions @ right_side
    log_determinants = np.linalg.slogdet(precisions)[1] + 2 * cluster_count * np.log(CLUSTER_SD_RATIOS)
    index = rng.choice(len(squares), p=special.softmax(-(log_determinants + df * np.log(squares)) / 2))
    variance = squares[index] / rng.chisquare(df)
    coefficients = rng.multivariate_normal(solutions[index], variance * np.linalg.inv(precisions[index]))
    y[is_missing] = rng.normal(matrix[is_missing] @ coefficients, np.sqrt(variance))
    return y


def check_missing_predictor(rng: np.random.Generator, row_count: int = 150) -> dict[str, bool]:
    """A third of x is missing, more often where y is large. Factor f has no effect."""
    arm, f = np.arange(row_count) % 2, np.arange(row_count) // 2 % 3
    is_positive = rng.random(row_count) < special.expit(0.5 * arm)
    x = rng.normal(0.8 * is_positive)  # so the log odds of y > 0 are 0.5 arm + 0.8 x - 0.32
    log_amount = rng.normal(1 + 0.3 * arm + 0.5 * x, RESIDUAL_SD)
    is_missing = rng.random(row_count) < special.expit(-1.2 + 0.6 * is_positive * log_amount)
    matrix = np.column_stack([np.eye(3)[f], arm, log_amount])
    table, fits = {"y": np.exp(log_amount) * is_positive, "arm": arm, "f": np.array(list("abc"))[f]}, []
    for _ in range(IMPUTATION_COUNT):
        imputed = np.empty(row_count)
        for rows, columns in (is_positive, matrix), (~is_positive, matrix[:, :-1]):
            imputed[rows] = impute_normal(rng, columns[rows], x[rows], is_missing[rows])
        fits.append(hm.fit("y ~ arm + x + f", table | {"x": imputed}, family="lognormal"))
    pooled = hm.pool(fits)
    control, treated = (
        np.mean(special.expit(0.5 * each + 0.8 * x - 0.32) * np.exp(1 + 0.3 * each + 0.5 * x + RESIDUAL_SD**2 / 2))
        for each in (0, 1)
    )
    coefficients = pooled.coefficients().set_index(["part", "term"])
    return {
        "count coefficient of x": is_covered(coefficients.loc["count", "x"], 0.5),
        "occurrence coefficient of x": is_covered(coefficients.loc["occurrence", "x"], 0.8),
        "difference of means": is_covered(pooled.marginal_effects("arm", kind="mean").iloc[0], treated - control),
        "mean": is_covered(pooled.marginal_means("arm").iloc[1], treated),
        "test of f, 4 df": pooled.test_terms().set_index(["term", "part"]).loc[("f", "both"), "p_value"] > 0.05,
    }


def check_missing_amount(rng: np.random.Generator, row_count: int = 120) -> dict[str, bool]:
    """In 12 clusters, a third of the positive amounts are missing, more often where x is large."""
    clusters, x = np.arange(row_count) % 12, rng.normal(size=row_count)
    arm, is_positive = clusters % 2, rng.random(row_count) < 0.75
    log_amount = rng.normal(1 + 0.3 * arm + 0.5 * x + rng.normal(0, CLUSTER_SD, 12)[clusters], RESIDUAL_SD)
    is_unseen = ~is_positive | (rng.random(row_count) < special.expit(-0.8 + x))
    matrix, fits = np.column_stack([np.ones(row_count), arm, x]), []
    for _ in range(IMPUTATION_COUNT):
        y = np.exp(impute_clustered(rng, matrix, clusters, log_amount, is_unseen)) * is_positive
        table = {"y": y, "arm": arm, "x": x, "cluster": clusters}
        fits.append(hm.fit("y ~ arm + x + (1 | cluster)", table, occurrence="~ 1", family="lognormal"))
    pooled = hm.pool(fits)
    control = 0.75 * np.mean(np.exp(1 + 0.5 * x + (RESIDUAL_SD**2 + CLUSTER_SD**2) / 2))
    return {
        "count coefficient of arm": is_covered(pooled.coefficients().iloc[1], 0.3),
        "count coefficient of x": is_covered(pooled.coefficients().iloc[2], 0.5),
        "difference of means": is_covered(pooled.marginal_effects("arm", kind="mean").iloc[0], control * np.expm1(0.3)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=2027)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hm.FitWarning)
    rng = np.random.default_rng(arguments.seed)
    for check in check_missing_predictor, check_missing_amount:
        coverages = pd.DataFrame([check(rng) for _ in range(arguments.count)]).mean()
        print(check.__doc__, coverages.to_string(float_format="{:.1%}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
