"""Raises a `FitWarning` at the user's own line."""

import inspect
import warnings
from collections.abc import Iterable
from itertools import takewhile
from traceback import walk_stack

from hurdlemix.errors import FitWarning, Problem


def warn_of_problems(problems: Iterable[Problem]) -> None:
    """Warn once, with each distinct message on a line."""
    if messages := dict.fromkeys(problem.message for problem in problems):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe()))
        depth = len(list(takewhile(lambda module: module.startswith("hurdlemix."), modules)))
        warnings.warn("\n".join(messages), FitWarning, stacklevel=depth + 1)
