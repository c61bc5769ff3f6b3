"""Asks all of a job's ranks what they are doing, through the folders that their hooks watch."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from commbench.jobs.hook.commbench_hook.watch_files import BUSY, FATAL, FINAL, PLACE, REQUESTS
from commbench.jobs.running.process import is_alive
from commbench.jobs.running.rank_reports import Place, RankReport, report_of_dead

FOLDER_PREFIX = ".watch-"
# A rank that has not answered by then is silent.
ANSWER_S, POLL_S = 5.0, 0.05


@dataclass(frozen=True)
class WatchedRank:
    place: Place
    # Its file of the kind PLACE.
    path: Path

    def file(self, suffix: str) -> Path:
        return self.path.with_suffix(suffix)

    @property
    def is_dead(self) -> bool:
        """False where that cannot be seen."""
        if self.place.host != os.uname().nodename:
            return False
        try:
            return not is_alive(psutil.Process(self.place.pid))
        except psutil.Error:
            return True


def _ranks_in(*folders: Path) -> Iterator[WatchedRank]:
    """The oldest first, since a launcher may have restarted a rank."""
    dated = []
    for path in (path for folder in folders for path in folder.glob(f"*{PLACE}")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            place = msgspec.json.decode(path.read_bytes(), type=Place)
            dated.append((bool(place.backend), path.stat().st_mtime, WatchedRank(place, path)))
    return (rank for *_, rank in sorted(dated, key=lambda one: one[:2]))


def watched_ranks(folder: Path) -> dict[int, WatchedRank]:
    """Also those under another commbench that has the same --out folder."""
    own = {one.place.rank: one for one in _ranks_in(folder)}
    first = next(iter(own.values()), None)
    if not first or len(own) >= first.place.size or not first.place.job.strip():
        return own
    others = _ranks_in(*folder.parent.glob(f"{FOLDER_PREFIX}*"))
    job = first.place.job, first.place.size
    return {one.place.rank: one for one in others if (one.place.job, one.place.size) == job} | own


def is_any_busy(ranks: Mapping[int, WatchedRank]) -> bool:
    return any(one.file(BUSY).exists() for one in ranks.values())


def ask(ranks: Mapping[int, WatchedRank], counters: Path) -> dict[int, tuple[Place, RankReport]]:
    """`counters` has a file for each rank on this host, whose size is its number of steps."""
    request, deadline = secrets.token_hex(4), time.monotonic() + ANSWER_S
    folders = {one.path.parent for one in ranks.values()}
    for folder in folders:
        with contextlib.suppress(OSError):
            (folder / REQUESTS / request).touch()
    reports: dict[int, RankReport] = {}
    while (left := ranks.keys() - reports.keys()) and time.monotonic() < deadline:
        time.sleep(POLL_S)
        dead = {rank for rank in left if ranks[rank].is_dead}
        # Listing a folder makes a network file system look for new files.
        files = {path for folder in folders for path in folder.glob("*")}
        for rank, one in ((rank, ranks[rank]) for rank in left):
            if found := [path for path in map(one.file, (FINAL, f".{request}")) if path in files]:
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    reports[rank] = msgspec.json.decode(found[0].read_bytes(), type=RankReport)
            elif rank in dead:
                reports[rank] = report_of_dead(one.place, _fatal(one), _steps(one, counters))
    for rank, one in ranks.items():
        # A rank on another host is known to be dead only by its stack.
        if rank not in reports and (fatal := _fatal(one)):
            reports[rank] = report_of_dead(one.place, fatal, None)
        reports.setdefault(rank, RankReport("silent", _steps(one, counters)))
        for path in (one.file(f".{request}"), one.path.parent / REQUESTS / request):
            with contextlib.suppress(OSError):
                path.unlink()
    return {rank: (ranks[rank].place, report) for rank, report in reports.items()}


def _fatal(rank: WatchedRank) -> str:
    with contextlib.suppress(OSError):
        return rank.file(FATAL).read_text(errors="replace")
    return ""


def _steps(rank: WatchedRank, counters: Path) -> int | None:
    if rank.place.step_stack and rank.place.host == os.uname().nodename:
        with contextlib.suppress(OSError):
            return (counters / str(rank.place.pid)).stat().st_size
    return None if rank.place.step_stack else 0
