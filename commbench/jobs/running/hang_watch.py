"""Reports a job that stalls, and explains one that fails."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from commbench.core.device import CPU, GPU
from commbench.core.errors import RunError
from commbench.core.results import RankInfo, Result, new_id
from commbench.core.world import WorldShape
from commbench.jobs.hangs.cause import is_consequence
from commbench.jobs.hangs.explanation import explain
from commbench.jobs.hangs.parquet import snapshot_file_name, snapshot_in, write_snapshot
from commbench.jobs.hangs.record import SNAPSHOT, Snapshot
from commbench.jobs.hook.commbench_hook.watch_files import REQUESTS, RESUMED, STALLED
from commbench.jobs.running.asking import WatchedRank, ask, is_any_busy, watched_ranks
from commbench.jobs.running.rank_reports import RankReport, states_of
from commbench.store.formats import UnreadableError
from commbench.store.tables import reading_table
from commbench.text.wording import encodable, note, printable

POLL_S = 0.5


class HangWatch:
    def __init__(
        self,
        folder: Path,
        counters: Path,
        command: str,
        label: str | None,
        show: Callable[[Result], None],
    ) -> None:
        self.folder, self._counters, self._show = folder, counters, show
        self._command, self._label = command, label
        (folder / REQUESTS).mkdir()
        self._began_at, self._polled_at = (folder / REQUESTS).stat().st_mtime, 0.0
        # The last report, unless the job has taken a step since.
        self._saved: Snapshot | None = None

    def poll(self) -> None:
        if time.monotonic() < self._polled_at + POLL_S:
            return
        self._polled_at = time.monotonic()
        with contextlib.suppress(OSError):
            events = {path.name for path in self.folder.iterdir()}
            if RESUMED in events:
                (self.folder / RESUMED).unlink()
                self.withdraw()
            if STALLED in events and not is_any_busy(ranks := watched_ranks(self.folder)):
                (self.folder / STALLED).unlink()
                self._report_stall(ranks)

    def withdraw(self) -> None:
        if self._saved and self._saved.path:
            with contextlib.suppress(OSError):
                self._saved.path.unlink()
                note("The job has gone on, so that was no hang. Its report has been removed.")
        self._saved = None

    def _report_stall(self, ranks: Mapping[int, WatchedRank]) -> None:
        snapshot = self._snapshot(ranks)
        answering = [one.rank for one in snapshot.states if one.status == "running"]
        # Of several commbench processes, the one with the first rank that answers reports.
        is_ours = answering and ranks[answering[0]].path.parent == self.folder
        statuses = {one.status for one in snapshot.states}
        # A rank may do the last of the work alone. Ending ranks hide where they waited.
        is_ending = "exited" in statuses and not any(one.pending for one in snapshot.states)
        if is_ending or (self._saved and "terminated" in statuses):
            return
        if is_ours and snapshot.stalled_s and _is_telling(snapshot) and self._save(snapshot):
            note("commbench does not stop the job for this, since it may yet go on.")

    def explained(self, error: RunError, is_timeout: bool = False) -> RunError:
        """With its cause, if the ranks show one."""
        ranks = watched_ranks(self.folder)
        if not ranks or not (is_timeout or any(one.place.size > 1 for one in ranks.values())):
            return error
        snapshot, earlier = self._snapshot(ranks), self._saved or self._saved_by_another(ranks)
        crashed = (one for one in snapshot.states if one.status == "crashed")
        has_own_error = any(not is_consequence(one.error) for one in crashed)
        is_alive = all(one.status in ("running", "silent") for one in snapshot.states)
        if earlier and not (has_own_error or (is_alive and self._saved)):
            # The ranks have since timed out or been killed, which hides where they waited.
            snapshot = earlier
        elif _is_telling(snapshot):
            self._save(snapshot)
            snapshot = self._saved or snapshot
        else:
            return error
        cause = explain(snapshot)
        lead = f"{str(error).partition('. ')[0]}. " if is_timeout else ""
        if is_timeout and not (
            cause and (cause.ranks or any(one.pending for one in snapshot.states))
        ):
            lead = f"{error} "
        details = error.details if has_own_error else ""
        return RunError(f"{lead}{cause.sentences[0] if cause else ''}", details, snapshot.path)

    def _snapshot(self, ranks: Mapping[int, WatchedRank]) -> Snapshot:
        reports = ask(ranks, self._counters)
        for place, _ in list(reports.values()):
            absent = RankReport("silent", 0, error="not as far as importing torch, or dead")
            for rank in set(place.on_host).difference(reports):
                reports[rank] = replace(place, rank=rank), absent
        states, groups = states_of(reports)
        places = [reports[one.rank][0] for one in states]
        backend = next((one.backend for one in places if one.backend), "none")
        now = datetime.now(UTC)
        return Snapshot(
            run_id=f"{new_id(now).rpartition('-')[0]}-{_job_id(ranks)}",
            started_at=now,
            label=self._label,
            command=self._command,
            world=WorldShape(
                backend, GPU if backend == "nccl" else CPU, max(one.size for one in places)
            ),
            ranks=tuple(
                RankInfo(one.rank, encodable(one.host), "", None, None, None, {}, {})
                for one in places
            ),
            evidence="live",
            stalled_s=max(report.stalled_s for _, report in reports.values()) or None,
            states=tuple(states),
            groups=tuple(groups),
        )

    def _save(self, snapshot: Snapshot) -> bool:
        """False if it would repeat the last report."""
        before = self._saved
        if before and explain(before) == explain(snapshot):
            return False
        path = self.folder.parent / snapshot_file_name(snapshot)
        try:
            self._saved = snapshot = write_snapshot(snapshot, path, replaces=True)
            if before and before.path and before.path != path:
                before.path.unlink(missing_ok=True)
            print(printable(f"Saved {path}"), file=sys.stderr)
        except OSError as error:
            note(f"Cannot write {path}: {error.strerror}.")
        self._show(snapshot)
        return True

    def _saved_by_another(self, ranks: Mapping[int, WatchedRank]) -> Snapshot | None:
        """By the commbench of another host, which may have ended since."""
        if sum(one.path.parent == self.folder for one in ranks.values()) >= max(
            one.place.size for one in ranks.values()
        ):
            return None
        for path in self.folder.parent.glob(f"{SNAPSHOT}-*-{_job_id(ranks)}.parquet"):
            with contextlib.suppress(OSError, UnreadableError), reading_table(path) as table:
                if path.stat().st_mtime >= self._began_at:
                    return snapshot_in(table, path)
        return None


def _job_id(ranks: Mapping[int, WatchedRank]) -> str:
    return hashlib.sha256(ascii(ranks[min(ranks)].place.job).encode()).hexdigest()[:6]


def _is_telling(snapshot: Snapshot) -> bool:
    """A job that sets up can take long, and one that was killed whole leaves no clue."""
    states = snapshot.states
    if all(one.status == "died" and not one.stack for one in states):
        return False
    has_trouble = any(one.step or one.pending or one.status != "running" for one in states)
    return has_trouble and explain(snapshot) is not None
