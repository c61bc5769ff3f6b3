"""The output of a run while it is in progress."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from commbench.core.case import Case
from commbench.core.errors import RunError
from commbench.core.plan import Plan
from commbench.core.results import Run
from commbench.diagnosis.kinds.hosts import mismatches
from commbench.launch.events import Finished, Joined, Progress, Report, Started
from commbench.render.benchmark_row import shown_sweeps
from commbench.render.progress import ProgressDisplay
from commbench.reports.run_tables import Tables, answer_lines, header_lines
from commbench.reports.views import RunView
from commbench.text.wording import counted, joined, note_lines, printable


class LiveReport:
    """Tables go to `stream`; progress and notes go to standard error."""

    def __init__(
        self, plan: Plan, stream: TextIO, verbose: bool, runs_before: int, runs: int
    ) -> None:
        self._plan = plan
        self._stream = stream
        self._tables = Tables(verbose)
        self._sweeps_shown = 0
        self._subject = ""
        if runs_before:
            print("\n", file=stream, flush=True)
        self._display = ProgressDisplay(plan.sampling.launches * plan.expected_s, runs_before, runs)
        self._note(plan.notes)

    def show(self, event: Report | None, run: Run | None, launch: int) -> None:
        """`run` is the run so far, including `event`. No event means that a second has passed."""
        if isinstance(event, Joined) and run and not launch:
            self._display.restart_clock()
            self._display.write(header_lines(RunView(run)), self._stream)
            self._note(mismatches(run))
        elif isinstance(event, Started):
            self._subject = _subject(event.cases)
        elif isinstance(event, Progress) and self._subject:
            launches = self._plan.sampling.launches
            activity = f"{self._subject}: {event.phase}"
            activity = f"launch {launch + 1}, {activity}" if launches > 1 else activity
            self._display.update(activity, (launch + event.done) / launches)
        elif isinstance(event, Finished) and run and not event.results[0].partial:
            # A sweep that runs in parts is shown after the last, so that it has one best case.
            coming = set(self._plan.cases) - run.finished_cases
            self._show_sweeps(run, without={case.sweep_key() for case in coming})
        else:
            self._display.draw()

    def show_error(self, error: RunError) -> None:
        self._display.close()
        error.print_once()

    def end(self, run: Run | None) -> None:
        self._display.close()
        if run is None:
            return
        self._show_sweeps(run, without=set())
        self._display.write(self._tables.last_lines(RunView(run)), self._stream)
        saved = f"Saved {run.path}" if run.path else "No case had finished, so nothing was saved."
        self._display.write(["", printable(saved)], sys.stderr)
        self._display.write(answer_lines(RunView(run)), self._stream)

    def _note(self, notes: Iterable[str]) -> None:
        self._display.write([line for note in notes for line in note_lines(note)], sys.stderr)

    def _show_sweeps(self, run: Run, without: set[Case]) -> None:
        for rows in shown_sweeps(run)[self._sweeps_shown :]:
            if rows[0].case.sweep_key().of_all_groups() not in without:
                self._sweeps_shown += 1
                self._display.write(self._tables.add(rows), self._stream)


def _subject(cases: Sequence[Case]) -> str:
    first = cases[0]
    count = len(cases) > 1 and not first.picks_cases and counted(len(cases), "case")
    return joined(first.subject, count, first.emulated and first.link)
