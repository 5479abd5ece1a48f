"""Every ```python block of the README and the manual runs, a page at a time, and prints its ```output blocks."""

import re
import shlex
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from hurdlemix.cli import main
from hurdlemix.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def extract_blocks(page, language):
    """Return each block's code, padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in matches]


def extract_commands(page):
    """Return the arguments of each `hurdlemix` command in the page's shell blocks."""
    script = "".join(extract_blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("hurdlemix ")]


def is_same_line(expected, printed):
    """Return whether two lines have the same words, and numbers that differ by no more than their rounding."""
    if expected.endswith(" ..."):
        expected = expected.removesuffix(" ...")
        printed = " ".join(printed.split()[: len(expected.split())])
    if NUMBER.sub("0", expected).split() != NUMBER.sub("0", printed).split():
        return False
    pairs = zip(NUMBER.findall(expected), NUMBER.findall(printed), strict=True)
    return all(a == b or ("." in a and abs(float(a) - float(b)) < 1.5 * 0.1 ** len(a.split(".")[1])) for a, b in pairs)


@pytest.mark.filterwarnings("ignore::hurdlemix.FitWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if extract_blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in extract_blocks(page, "python"):
        exec(compile(code, page, "exec"), namespace)
    plt.close("all")
    printed = iter(capsys.readouterr().out.splitlines())
    for expected in "".join(extract_blocks(page, "output")).splitlines():
        if expected.strip() not in ("", "..."):
            assert any(is_same_line(expected, line) for line in printed), f"The examples no longer print: {expected}"
    for command in extract_commands(page) if page.name.startswith("example-") else ():
        assert main(command) == 0, command


def test_command_line_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "src/hurdlemix/datasets/salamanders.csv", tmp_path)
    commands = extract_commands(ROOT / "docs/command-line.md")
    assert {command[0] for command in commands} == {name for name in app if not name.startswith("-")}
    for command in commands:
        assert main(command) == 0, command
