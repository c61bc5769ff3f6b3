"""Progress on standard error: a bar on a terminal, and otherwise an occasional plain line."""

import sys
import time
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

PLAIN_LINE_EVERY_S = 10.0
REDRAW_EVERY_S = 0.5
# The weight of the plan's estimate in the time remaining, as a fraction of the run.
GUESS_WEIGHT = 0.1
_STARTING = "starting"


class ProgressDisplay:
    """Redraws only when called: a refresh thread would take CPU time from the ranks."""

    def __init__(self, expected_s: float, runs_before: int, runs: int) -> None:
        self._which = f"run {runs_before + 1} of {runs}, " if runs > 1 else ""
        self._expected_s = expected_s
        self._started = self._updated = time.monotonic()
        self._drawn: float | None = None
        self._done = 0.0
        self._activity = _STARTING
        self._live = None
        console = Console(stderr=True)
        if console.is_jupyter or (sys.stderr.isatty() and console.is_interactive):
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self.draw()

    def restart_clock(self) -> None:
        """Excludes the ranks' startup time from the estimate."""
        self._started = self._updated = time.monotonic()
        self._drawn = None

    def update(self, activity: str, done: float) -> None:
        self._activity, self._done, self._updated = (
            activity,
            max(done, self._done),
            time.monotonic(),
        )
        self.draw()

    def draw(self) -> None:
        now = time.monotonic()
        pause_s = REDRAW_EVERY_S if self._live else PLAIN_LINE_EVERY_S
        if self._drawn is not None and now - self._drawn < pause_s:
            return
        self._drawn = now
        if self._live:
            self._live.update(self._bar(), refresh=True)
        else:
            print(f"[{self._status()}] {self._activity}", file=sys.stderr, flush=True)

    def write(self, lines: Iterable[str], stream: TextIO) -> None:
        """Write above the bar."""
        if self._live:
            self._live.update(Text(), refresh=True)
        stream.writelines(line + "\n" for line in lines)
        stream.flush()
        if self._live:
            self._live.update(self._bar(), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_column(width=16)
        row.add_column(no_wrap=True)
        bar = ProgressBar(total=1.0, completed=self._done, width=16)
        row.add_row(bar, Text(f"{self._status()}  {self._activity}"))
        return row

    def _status(self) -> str:
        if self._activity == _STARTING:
            return f"{self._which}{0:4.0%}"
        spent_s = self._updated - self._started
        total_s = (spent_s + GUESS_WEIGHT * self._expected_s) / (self._done + GUESS_WEIGHT)
        minutes, seconds = divmod(round(max((1 - self._done) * total_s, 1)), 60)
        return f"{self._which}{self._done:4.0%}, {minutes}:{seconds:02} left"
