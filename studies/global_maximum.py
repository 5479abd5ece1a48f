"""Counts zero-inflated NB2 fits that end below the best of many random starts.

    python studies/global_maximum.py [--problems 200] [--first 1000] [--starts 50]

The data have about 40 positives and three binary predictors in both parts, so the likelihood is multimodal. The
reference is independent of the package: BFGS on a log-likelihood written here.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy import special

import hurdlemix as hm

LOGLIK_TOLERANCE = 0.05
START_SDS = np.array([1.0] * 4 + [3.0] * 4 + [1.5])  # count coefficients, occurrence coefficients, log size
MAX_LOG_SIZE = 12  # below which the log-gamma differences are accurate
MAX_ITERATIONS, GRADIENT_TOLERANCE, MAX_STEP, MIN_STEP_LENGTH = 250, 1e-4, 3.0, 1e-8


def simulate_table(seed, row_count=300):
    rng = np.random.default_rng(seed)
    predictors = (rng.random((row_count, 3)) < [0.5, 0.3, 0.3]).astype(int)
    size, mean = 0.3, np.exp(2 + predictors @ [0.3, -1, 0.5])
    counts = rng.negative_binomial(size, size / (size + mean))
    is_at_risk = rng.random(row_count) < special.expit(-1.2 + predictors @ [0.5, -0.8, 0.5])
    return pd.DataFrame(predictors, columns=list("abc")).assign(y=counts * is_at_risk)


def compute_loss(parameters, matrix, y, frequencies):
    """Return the negative log-likelihoods (k,) and their gradients (k, 9) at `parameters` (k, 9)."""
    log_mean, logit = parameters[:, :4] @ matrix.T, parameters[:, 4:8] @ matrix.T
    log_size = np.minimum(parameters[:, 8:], MAX_LOG_SIZE)
    size, log_p, log_q = np.exp(log_size), *special.log_expit([log_size - log_mean, log_mean - log_size])
    parent = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1) + size * log_p + y * log_q
    at_risk = special.log_expit(logit) + parent
    logliks = np.where(y > 0, at_risk, np.logaddexp(at_risk, special.log_expit(-logit)))
    weights = frequencies * np.exp(at_risk - logliks)
    mean_score = y * np.exp(log_p) - size * np.exp(log_q)
    size_score = size * (special.digamma(y + size) - special.digamma(size) + log_p) - mean_score
    size_score *= log_size < MAX_LOG_SIZE
    occurrence_score = weights - frequencies * special.expit(logit)
    gradient = np.c_[(weights * mean_score) @ matrix, occurrence_score @ matrix, (weights * size_score).sum(axis=1)]
    return -logliks @ frequencies, -gradient


def minimize_from_starts(function, points):
    """Return the minimum of `function` from each of `points` (k, n), by BFGS with backtracking on all k at once."""
    values, gradients = function(points)
    inverse_hessians, lengths = np.tile(np.eye(points.shape[1]), (len(points), 1, 1)), np.ones(len(points))
    for _ in range(MAX_ITERATIONS):
        active = np.flatnonzero((np.abs(gradients).max(axis=1) > GRADIENT_TOLERANCE) & (lengths > MIN_STEP_LENGTH))
        if not len(active):
            break
        steps = -np.einsum("kab,kb->ka", inverse_hessians[active], gradients[active])
        steps *= lengths[active, np.newaxis] / np.maximum(np.abs(steps).max(axis=1, keepdims=True) / MAX_STEP, 1)
        trial_values, trial_gradients = function(points[active] + steps)
        is_accepted = trial_values < values[active]
        lengths[active] = np.where(is_accepted, 1, lengths[active] / 4)
        accepted, steps, trial_gradients = active[is_accepted], steps[is_accepted], trial_gradients[is_accepted]
        changes = trial_gradients - gradients[accepted]
        curvatures = (steps * changes).sum(axis=1, keepdims=True)
        scaled_steps = (steps / np.where(curvatures > 0, curvatures, np.inf))[:, :, np.newaxis]
        projections = np.eye(points.shape[1]) - scaled_steps * changes[:, np.newaxis]
        inverse_hessians[accepted] = projections @ inverse_hessians[accepted] @ projections.swapaxes(1, 2)
        inverse_hessians[accepted] += scaled_steps * steps[:, np.newaxis]
        points[accepted] += steps
        values[accepted], gradients[accepted] = trial_values[is_accepted], trial_gradients
    return values


def compute_reference_loglik(data, start_count, seed):
    rows, frequencies = np.unique(data[["a", "b", "c", "y"]].to_numpy(float), axis=0, return_counts=True)
    arguments = np.c_[np.ones(len(rows)), rows[:, :3]], rows[:, 3], frequencies
    starts = START_SDS * np.random.default_rng([seed, 1]).standard_normal((start_count, len(START_SDS)))
    return -minimize_from_starts(lambda points: compute_loss(points, *arguments), starts).min()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--starts", type=int, default=50)
    args = parser.parse_args()
    warnings.simplefilter("ignore", hm.FitWarning)
    differences, seconds = [], 0.0
    for seed in range(args.first, args.first + args.problems):
        data, started = simulate_table(seed), time.process_time()
        fit = hm.fit("y ~ a + b + c", data, zeros="inflated")
        seconds += time.process_time() - started
        differences.append(fit.loglik - compute_reference_loglik(data, args.starts, seed))
        if differences[-1] < -LOGLIK_TOLERANCE or not fit.converged:
            print(f"seed {seed}: difference {differences[-1]:.3f}, converged={fit.converged}", flush=True)
    lower, higher = (np.count_nonzero(sign * np.array(differences) > LOGLIK_TOLERANCE) for sign in (-1, 1))
    print(f"{args.problems} fits: {lower} lower and {higher} higher than the reference by over {LOGLIK_TOLERANCE}")
    print(f"CPU seconds per fit: {seconds / args.problems:.2f}")


if __name__ == "__main__":
    main()
