"""Fits small, ill-conditioned random problems, and counts the failures.

    python studies/stress.py [--problems 3000] [--first 0] [--workers 2] [--output new.jsonl] [--baseline old.jsonl]
    python studies/stress.py --problems 200 --rscript Rscript    # by Laplace, beside glmmTMB
    python studies/stress.py --problems 200 --shapes    # tweedie, gengamma, zoib and the Poisson link, on other seeds
    python studies/stress.py --problems 200 --structured    # adds a structured term or smooth; combines with --shapes

A fault is a crash, a warning other than FitWarning, a fit of over 20 CPU seconds, or an unconverged fit or a non-finite
standard error with no problem to explain it. `--output` writes one JSON record per seed as it finishes, and
`--baseline` compares log-likelihoods and CPU times with such a file from another version.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from structured_problems import add_structured_term

import hurdlemix as hm
from hurdlemix.runtime.threads import limit_threads

COUNTS = ["poisson", "nb2", "nb2", "nb1", "geometric", "genpois", "compois", "binomial", "betabinomial"]
AMOUNTS = ["gamma", "lognormal", "beta"]
SHAPE_FAMILIES = ["tweedie", "tweedie", "gengamma", "gengamma", "zoib", "zoib", "gamma", "lognormal"]
PEER_FAMILIES = ["poisson", "nb2", "nb1", "genpois", "gamma", "beta"]
BARS = {
    "none": ("", ""),
    "intercepts": ("(1 | g)", "(1 | g)"),
    "one part": ("(1 | g)", ""),
    "slope": ("(1 + t | g)", "(1 | g)"),
    "uncorrelated slope": ("(1 + t || g)", "(1 | g)"),
    "nested": ("(1 | top/g)", "(1 | top/g)"),
    "crossed": ("(1 | g) + (1 | item)", "(1 | g) + (1 | item)"),
    "classes": ("(1 | g)", "(1 | g)"),
}
STRUCTURE_WEIGHTS = np.array([2, 8, 2, 2, 1, 1.5, 1.5, 1.5])
MAX_SECONDS, LOGLIK_TOLERANCE = 20, 0.05
EXPLAINING_KINDS = {"separation", "not_estimable", "boundary", "weak_identification", "not_converged"}


def draw_problem(seed, for_peer=False, has_shapes=False):
    """Return a table, a model's options, and the name of its structure."""
    rng = np.random.default_rng([seed, 2 if has_shapes else for_peer])
    family = str(rng.choice(SHAPE_FAMILIES if has_shapes else PEER_FAMILIES if for_peer else COUNTS + AMOUNTS))
    zeros = (
        str(rng.choice(["hurdle"] * 5 + ["inflated"] * 2 + ["plain", "truncated"])) if family in COUNTS else "hurdle"
    )
    if family == "tweedie":
        zeros = str(rng.choice(["plain"] * 5 + ["hurdle", "inflated", "truncated"]))
    has_poisson_link = has_shapes and (family in AMOUNTS or (family == "gengamma" and rng.uniform() < 0.3))
    weights = STRUCTURE_WEIGHTS * [not (for_peer and name in ("none", "classes")) for name in BARS]
    structure = str(rng.choice(list(BARS), p=weights / weights.sum()))
    groups = round(np.exp(rng.uniform(np.log(5), np.log(200))))
    sizes = 1 + rng.poisson(rng.choice([1, 3, 8]) * rng.gamma(2, 0.5, groups))
    g = np.arange(groups).repeat(sizes)
    data = pd.DataFrame(
        {"g": g, "top": g % max(groups // 4, 2), "item": rng.integers(rng.integers(3, 15), size=len(g))}
    )
    data["x"] = rng.normal(size=len(g)) if rng.uniform() < 0.8 else rng.lognormal(size=len(g)) / 3
    data["t"] = rng.uniform(-1, 1, len(g))
    data["f"] = rng.choice(list("abc"), len(g), p=[0.6, 0.3, 0.1])
    data["trials"] = rng.choice([5, 30])

    count_sd, occurrence_sd = rng.choice([0, 0.1, 0.5, 1, 2]), rng.choice([0, 0.3, 1, 2, 4])
    z, correlation = rng.normal(size=(3, groups)), rng.choice([0, 0.5, -0.5, 1])
    data["c"] = rng.uniform(-1, 3) * (family not in ("binomial", "betabinomial", "beta", "zoib")) + 0.4 * data[
        "x"
    ].clip(upper=4)
    data["c"] += count_sd * (z[0, g] + 0.3 * z[2, g] * data["t"] * ("slope" in structure))
    data["o"] = 0.6 * data["x"] + occurrence_sd * (correlation * z[0, g] + (1 - correlation**2) ** 0.5 * z[1, g])
    for column in {"nested": ["top"], "crossed": ["item"]}.get(structure, []):
        data[["c", "o"]] += (rng.normal(size=(200, 2)) * rng.choice([0, 0.3, 1], 2))[data[column]]
    zero_fraction = rng.uniform(0.05, 0.95)
    data["o"] -= np.quantile(data["o"] + rng.logistic(size=len(g)), zero_fraction)

    options = {"family": family, "zeros": zeros} | ({"trials": "trials"} if "binomial" in family else {})
    options |= {"link": "poisson"} if has_poisson_link else {}
    has_occurrence = zeros in ("hurdle", "inflated")
    generator = hm.Model(
        "~ 1 + c" if has_poisson_link else "~ 1 + offset(c)",  # that link moves an offset to the occurrence part
        data,
        **options,
        **({"occurrence": "~ 1 + offset(o)"} if has_occurrence else {}),
    )
    d = {"genpois": rng.uniform(0, 1.5), "lognormal": rng.uniform(-2, 0.5), "beta": rng.uniform(1, 4)}
    intercepts = {part: {"Intercept": 0.0} for part in generator.design.spec.parts}
    if "dispersion" in intercepts:
        intercepts["dispersion"]["Intercept"] = d.get(
            family, rng.uniform(-1, 1) if family == "compois" else rng.uniform(-1, 3)
        )
    if has_poisson_link:
        intercepts["count"]["c"] = 1.0
    if "shape" in intercepts:
        intercepts |= draw_shape_parameters(family, rng)
    data["y"] = generator.simulate(hm.Parameters(**intercepts), seed=rng)[:, 0]

    fixed = str(rng.choice(["x", "x + f", "x + t + f"]))
    count_bars, occurrence_bars = BARS[structure]
    options["formula"] = " + ".join(filter(None, [f"y ~ {fixed}", count_bars]))
    if has_occurrence:
        options["occurrence"] = " + ".join(filter(None, [f"~ {fixed}", occurrence_bars]))
    if for_peer:
        return data, options | {"coupling": "independent", "integration": "laplace"}, structure
    if family == "zoib" and rng.uniform() < 0.4:
        options["shape"] = str(rng.choice(["~ x", "~ f"]))
    if has_occurrence and not has_poisson_link:
        options["link"] = str(rng.choice(["logit"] * 5 + ["probit", "cloglog", "cauchit"]))
    if "dispersion" in intercepts and rng.uniform() < 0.1:
        options["dispersion"] = str(rng.choice(["~ t", "~ f"]))
    if structure == "classes":
        options["classes"] = int(rng.integers(2, 5))
    else:
        options["coupling"] = str(
            rng.choice(["correlated", "independent"] + ["shared"] * (count_bars == occurrence_bars))
        )
        if options["coupling"] == "shared" and not (has_occurrence and occurrence_bars):
            options["coupling"] = "correlated"  # there is no effect to share
    return data, options, structure


def draw_shape_parameters(family, rng):
    """Return the coefficients of the dispersion and the shape."""
    term, d_range, shape_range = {
        "tweedie": ("power", (-1, 1.5), (1.1, 1.9)),
        "gengamma": ("Q", (-2, 0.3), (-0.6, 1.5)),
        "zoib": ("Intercept", (1, 4), (-4, 1)),
    }[family]
    return {"dispersion": {"Intercept": rng.uniform(*d_range)}, "shape": {term: rng.uniform(*shape_range)}}


def run_problem(seed, for_peer=False, has_shapes=False, is_structured=False):
    data, options, structure = draw_problem(seed, for_peer, has_shapes)
    if is_structured:
        data, options, structure = add_structured_term(seed, data, options, structure)
    record = {
        "seed": seed,
        "structure": structure,
        "rows": len(data),
        "options": {key: value for key, value in options.items() if key != "matrices"},
        "fault": None,
        "refused": False,
    }
    start = time.process_time()
    with warnings.catch_warnings(), limit_threads(1):
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", hm.FitWarning)
        try:
            fit = hm.fit(data=data, **options)
            record["seconds"] = time.process_time() - start
            errors, kinds = fit.coefficients()["std_error"], {problem.kind for problem in fit.problems}
            str(fit.summary())
            fit.predict(data[:5])
        except hm.DataError:  # only zeros, say: a clear refusal is the right outcome
            return record | {"refused": True, "seconds": time.process_time() - start}
        except Exception as error:
            return record | {"fault": repr(error)}
    if not fit.converged and "not_converged" not in kinds:
        record["fault"] = "unconverged with no problem"
    elif not np.isfinite(errors).all() and not kinds & EXPLAINING_KINDS:
        record["fault"] = "non-finite standard error with no problem"
    elif record["seconds"] > MAX_SECONDS:
        record["fault"] = f"over {MAX_SECONDS} seconds"
    record["positives_per_parameter"] = (data["y"] > 0).sum() / fit.n_params if fit.n_params else np.inf
    return record | {"converged": fit.converged, "kinds": sorted(kinds), "loglik": fit.loglik}


def run_peer(rscript, seeds):
    """Return glmmTMB's log-likelihood and dispersion, for each problem on which it converged."""
    with tempfile.TemporaryDirectory() as directory:
        for seed in seeds:
            data, options, _ = draw_problem(seed, for_peer=True)
            data.to_csv(Path(directory, f"{seed}.csv"), index=False)
            Path(directory, f"{seed}.json").write_text(json.dumps(options))
        script = Path(__file__).with_name("stress_peer.R")
        lines = subprocess.run(
            [rscript, script, directory], capture_output=True, text=True, check=True
        ).stdout.splitlines()
    fields = {int(seed): rest for seed, *rest in map(str.split, lines)}
    return {seed: (float(loglik), float(d)) for seed, (loglik, d) in fields.items() if loglik != "NA"}


def print_baseline_comparison(records, path):
    baseline = {record["seed"]: record for record in map(json.loads, path.read_text().splitlines())}
    pairs = [(record, baseline[record["seed"]]) for record in records if "loglik" in baseline.get(record["seed"], {})]
    differences = {new["seed"]: new["loglik"] - old["loglik"] for new, old in pairs}
    lower = {seed: round(difference, 3) for seed, difference in differences.items() if difference < -LOGLIK_TOLERANCE}
    higher_count = sum(difference > LOGLIK_TOLERANCE for difference in differences.values())
    print(f"{len(pairs)} fits are in the baseline, where {sum(old['converged'] for _, old in pairs)} converged")
    print(f"  over {LOGLIK_TOLERANCE} higher: {higher_count}; lower: {len(lower)} {lower}")
    print("  CPU seconds:", " against ".join(f"{sum(pair[side]['seconds'] for pair in pairs):.0f}" for side in (0, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--output", default=os.devnull, help="a JSON Lines file to append the records to")
    parser.add_argument("--baseline", type=Path, help="the --output of an earlier run")
    variants = parser.add_mutually_exclusive_group()
    variants.add_argument("--rscript")
    variants.add_argument("--shapes", action="store_true")
    parser.add_argument("--structured", action="store_true")
    args = parser.parse_args()
    if args.structured and args.rscript:
        parser.error("--structured has no peer")
    run_seed = partial(run_problem, for_peer=bool(args.rscript), has_shapes=args.shapes, is_structured=args.structured)
    seeds, records = range(args.first, args.first + args.problems), []
    with ProcessPoolExecutor(args.workers) as pool, open(args.output, "a") as output:
        for record in pool.map(run_seed, seeds):
            records.append(record)
            print(json.dumps(record), file=output, flush=True)
            if record["fault"] or not record.get("converged", True):
                print(record, flush=True)
    fitted = [record for record in records if "converged" in record]
    seconds = [record["seconds"] for record in records if "seconds" in record]
    print(f"{len(records)} problems, {sum(record['refused'] for record in records)} refused, {len(fitted)} fitted")
    print(f"faults: {sum(bool(record['fault']) for record in records)}")
    print(
        f"converged: {sum(record['converged'] for record in fitted)} ({np.mean([r['converged'] for r in fitted]):.2%})"
    )
    nonsparse = [record["converged"] for record in fitted if record["positives_per_parameter"] >= 3]
    print(f"  with at least 3 positives per parameter: {sum(nonsparse)} of {len(nonsparse)} ({np.mean(nonsparse):.2%})")
    print(f"CPU seconds: median {np.median(seconds):.3f}, longest {max(seconds):.1f}, total {sum(seconds):.0f}")
    print("problems named:", dict(Counter(kind for record in fitted for kind in record["kinds"]).most_common()))
    if args.baseline:
        print_baseline_comparison(fitted, args.baseline)
    if args.rscript:
        peer_results = run_peer(args.rscript, [record["seed"] for record in fitted])
        compared = [(record, *peer_results[record["seed"]]) for record in fitted if record["seed"] in peer_results]
        higher = sum(record["loglik"] > loglik + 0.01 for record, loglik, _ in compared)
        print(f"glmmTMB converged on {len(compared)}; we are over 0.01 higher on {higher}, and over 0.01 lower on:")
        for record, loglik, dispersion in compared:
            if record["loglik"] < loglik - 0.01:
                improper = record["options"]["family"] == "genpois" and dispersion < 0
                note = f"its genpois dispersion of {dispersion:.2f} is no distribution" if improper else record["kinds"]
                print(f"  seed {record['seed']}: {record['loglik'] - loglik:.3f}, {note}")


if __name__ == "__main__":
    main()
