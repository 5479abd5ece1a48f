"""Compares the design matrices of generated formulas with those of R's `model.matrix`.

Usage: python studies/formulas.py [--rscript PATH] [--seed N] [--count N] [--output FILE]

Two matrices give the same fit if their column spaces are equal, which is decided by the residual of a random
vector. R also codes each formula with an indicator for every level. Where its default coding spans less than that,
as in `x:z + x:a`, R's fit depends on the reference level, and the indicator coding is the expected one.

`--output tests/design/data/model_matrices.tsv` with the default seed and count rewrites the test fixture.
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import hurdlemix as hm

TABLE_PATH = Path(__file__).parents[1] / "tests" / "design" / "data" / "formula_table.csv"
COLUMNS = ["a", "b", "c", "x", "z", "flag"]
CALLS = [
    "factor(k)", "C(a, contr.sum)", "C(c, contr.helmert)", "C(c, contr.poly)", "C(a, contr.SAS)", "log(z)", "scale(x)",
    "poly(x, 2)", "poly(z, 2, raw=TRUE)", "bs(z, df=4)", "ns(x, 3)", "ns(z, knots=c(2, 3))", "I(x > 0)", "I(!flag)",
    "I(a == 'lo')", "I(c %in% c('p', 's'))", "I(k %in% c(1, 4) | x < -1)", "I(z > 2 & !x > 1)",
]  # fmt: skip


def generate_arithmetic(rng: np.random.Generator, depth: int) -> str:
    """Return an expression with few brackets, so that its value depends on operator precedence."""
    if depth == 0:
        return str(rng.choice(["x", "z", "k", "-x", "z^2", "-k^2", "2^-k", "3", "flag"]))
    left, operator = generate_arithmetic(rng, depth - 1), rng.choice(["+", "-", "*", "*", "/", "%%", "%%", "%/%"])
    if operator in ("+", "-", "*"):
        text = f"{left} {operator} {generate_arithmetic(rng, rng.integers(depth))}"
    else:
        text = f"{left} {operator} {rng.choice(['z', '2', '-4', 'sqrt(z + 1)'])}"
    return f"({text})" if rng.random() < 0.2 else text


def generate_terms(rng: np.random.Generator, depth: int) -> str:
    if depth == 0:
        return str(rng.choice(COLUMNS if rng.random() < 0.7 else CALLS))
    operator = rng.choice([" + ", " + ", ":", " * ", " / ", " %in% "])
    text = f"{generate_terms(rng, depth - 1)}{operator}{generate_terms(rng, rng.integers(depth))}"
    return rng.choice(["{}", "({})", "({})^2"], p=[0.6, 0.3, 0.1]).format(text)


def generate_formula(rng: np.random.Generator) -> str:
    kind = rng.random()
    if kind < 0.2:
        return rng.choice(["I(k + {})", "x + offset(k + {})"]).format(generate_arithmetic(rng, 3))
    if kind < 0.3:
        first, second, third = rng.choice(COLUMNS, 3, replace=False)
        removed = rng.choice([first, f"{second}:{first}", f"{first}:({second} + {third})", f"{second} / {third}"])
        terms = rng.choice(["{} * {} * {}", "({} + {} + {})^2"]).format(first, second, third) + f" - {removed}"
    else:
        terms = generate_terms(rng, rng.integers(1, 4))
    templates = ["{}"] * 6 + ["0 + {}", "{} - 1", "-1 + {}", "{} + 0", "0 + {} + 1", "{} + offset(log(z))"]
    return rng.choice(templates).format(terms)


def classify_result(expected: pd.Series, table: pd.DataFrame) -> str:
    try:
        rows = hm.Model(f"~ {expected.formula}", table, zeros="plain").design.rows
    except (hm.FormulaError, hm.DataError) as error:
        return f"refused: {error}"
    matrix, probe = rows.fixed["count"], table.probe.to_numpy()
    offset = rows.offset.get("count", np.zeros(len(probe)))
    rss = np.sum((probe - matrix @ np.linalg.lstsq(matrix, probe, rcond=1e-11)[0]) ** 2)
    if not np.isclose(offset @ probe, expected.offset_checksum, rtol=1e-7):
        return "different offset"
    if np.isclose(np.sum((probe @ matrix) ** 2), expected.column_checksum, rtol=1e-7):
        return "equal columns"
    if not np.isclose(rss, expected.indicator_rss, rtol=1e-6):
        return f"different column space: {matrix.shape[1]} columns, in R {expected.column_count}"
    if not np.isclose(rss, expected.rss, rtol=1e-6):
        return "equal to R's indicator coding, from which R's default coding loses columns"
    return "equal column space" + (", with fewer aliased columns" if matrix.shape[1] < expected.column_count else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    formulas = dict.fromkeys([*CALLS, *(generate_formula(rng) for _ in range(arguments.count))])
    with tempfile.TemporaryDirectory() as directory:
        formula_path, output_path = Path(directory, "formulas.txt"), arguments.output or Path(directory, "output.tsv")
        formula_path.write_text("\n".join(formulas) + "\n")
        script_path = Path(__file__).with_suffix(".R")
        subprocess.run([arguments.rscript, script_path, TABLE_PATH, formula_path, output_path], check=True)
        summaries = pd.read_csv(output_path, sep="\t")
    table, counts = pd.read_csv(TABLE_PATH), Counter[str]()
    for _, expected in summaries.iterrows():
        result = classify_result(expected, table)
        counts[result.split(":")[0]] += 1
        if result not in ("equal columns", "equal column space, with fewer aliased columns"):
            print(f"{expected.formula}\n    {result}")
    print(*(f"{count:5} {result}" for result, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()
