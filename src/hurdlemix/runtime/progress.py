"""Progress displays that appear only on a terminal, and only after a delay."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DISPLAY_DELAY_SECONDS = 1.0  # shorter jobs print nothing and never import rich

_terminal_lock = threading.Lock()  # acquired by the outermost display, so that nested jobs show none


class _Display:
    """One line on standard error, drawn after `DISPLAY_DELAY_SECONDS` and erased at the end."""

    def __init__(self, text: str, total: int | None, completed: int) -> None:
        self._text, self._total, self._completed = text, total, completed
        self._bar: Any = None
        self._lock = threading.Lock()

    def update(self, text: str | None = None, advance: int = 0) -> None:
        with self._lock:
            self._text = text or self._text
            self._completed += advance
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], description=self._text, completed=self._completed)

    def _start_bar(self) -> None:
        from rich import console, progress

        columns: list[progress.ProgressColumn] = [
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
        ]
        if self._total is not None:
            columns += [progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
        terminal = console.Console(stderr=True)
        bar = progress.Progress(*columns, console=terminal, transient=True, refresh_per_second=4, redirect_stdout=False)
        with self._lock:
            bar.add_task(self._text, total=self._total, completed=self._completed)
            bar.start()
            self._bar = bar

    @contextmanager
    def show_after_delay(self) -> Iterator[None]:
        if sys.stderr is None or not sys.stderr.isatty() or not _terminal_lock.acquire(blocking=False):
            yield
            return
        timer = threading.Timer(DISPLAY_DELAY_SECONDS, self._start_bar)
        try:
            timer.start()
            yield
        finally:
            _terminal_lock.release()
            timer.cancel()
            timer.join()
            if self._bar is not None:
                self._bar.stop()


@contextmanager
def show_spinner(title: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner for a job of unknown length. Yields a function that takes the name of each stage."""
    display = _Display(title, None, 0)
    with display.show_after_delay():
        yield lambda stage: display.update(f"{title}: {stage}")


@contextmanager
def show_progress_bar(title: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar for `total` steps, starting at `completed`. Yields a function that advances it by a step count."""
    display = _Display(title, total, completed)
    with display.show_after_delay():
        yield lambda steps: display.update(advance=steps)
