"""Keeps a run safe on disk while it lasts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from commbench.core.errors import RunError
from commbench.core.results import CaseResult, Outcome, Run
from commbench.store.journal import append_results, start_journal


class Recorder:
    def __init__(self, run: Run, folder: Path, benchmark: str) -> None:
        self.run = run
        self._journal = folder / f"{benchmark}-{run.run_id}.journal"
        try:
            start_journal(run, self._journal)
        except OSError as error:
            # Half a first line would pass for a damaged result.
            with contextlib.suppress(OSError):
                self._journal.unlink()
            raise RunError(f"Cannot write {self._journal}: {error.strerror}.") from None

    def add(self, results: Sequence[CaseResult]) -> None:
        self.run = replace(self.run, results=(*self.run.results, *results))
        try:
            append_results(results, self._journal)
        except OSError as error:
            raise RunError(f"Cannot write {self._journal}: {error.strerror}.") from None

    def finish(self, outcome: Outcome, reason: str | None, failed: Sequence[CaseResult]) -> Run:
        """Replaces the journal with the result file. A run with no case leaves nothing."""
        # Imported late, so that it does not compete with the ranks for the cores.
        from commbench.store.parquet import write_run

        results = (*self.run.results, *failed)
        path = self._journal.with_suffix(".parquet") if results else None
        run = replace(self.run, results=results, outcome=outcome, outcome_reason=reason, path=path)
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_run(run, path)
        except OSError as error:
            raise RunError(
                f"Cannot write {path}: {error.strerror}. The cases saved so far are in "
                f"{self._journal}, which reads like a result.",
                reason or "",
                self._journal,
            ) from None
        self._journal.unlink(missing_ok=True)
        return run
