"""Reads a training job's output: NCCL's lines, PyTorch's watchdog, and the ranks' errors."""

import re
import signal
from collections import Counter
from pathlib import PurePath

from commbench.core.errors import UnknownInputError
from commbench.core.nccl_debug import MAX_QUOTED, DebugLine, PrintedLine, distinct, printed_lines
from commbench.core.redaction import redacted_text
from commbench.core.world import MAX_RANKS
from commbench.importers.importer import Content, Reading
from commbench.importers.job_files import JobLog, LoggedProcess, Timeout
from commbench.importers.log_text import plain_lines
from commbench.importers.torn_lines import whole_hosts, with_whole_hosts
from commbench.jobs.hangs.cause import is_consequence
from commbench.jobs.hangs.flight_recorder import is_users_file
from commbench.jobs.hangs.record import Frame, RankState
from commbench.jobs.hangs.scheduler import slurms_line

_MARKER = re.compile(
    r"NCCL (?:INFO|WARN|ATTN)|ProcessGroupNCCL|WorkNCCL|\[rank[0-9]+\]:|Root Cause|Last error:"
    r"|gloo/|\[TC\]\["
    r"|Test \w+ failure|Error 802|uncorrectable"
)
_NUMBER = "-?[0-9]{1,18}"
# Only this prefix has the rank among all of the job's.
_RANK = re.compile(r"\[rank([0-9]{1,6})\]:")
_GROUP = re.compile(
    r"\[(?:PG (?:ID [0-9]+ PG GUID (?P<name>[^\s(]{1,80})|(?P<number>[^\s(]{1,80}))"
    r" ?(?:\((?P<description>.{0,200}?)\))? )?Rank (?P<place>[0-9]{1,6})\]"
)
_TIMEOUT = re.compile(
    rf"operation timeout: WorkNCCL\(SeqNum=(?P<sequence>{_NUMBER}), OpType=(?P<operation>\w+),"
    rf"(?: NumelIn=(?P<sent>{_NUMBER}), NumelOut=(?P<received>{_NUMBER}),)?.*?Timeout\(ms\)="
    rf"(?P<ms>{_NUMBER})\)"
)
# These do not say which call timed out: a torn line, a dump signal, or NCCL from torch 2.15 on.
_SOME_TIMEOUT = re.compile(
    r"Watchdog caught|timeout from (?:this local rank| *rank (?P<source>[0-9]{1,5}) )"
    r"|\[TC\].*(?:timed out after|operation timeout|operation timed out)"
)
_PROGRESS = re.compile(r"(?i)\b(?:step|iter|epoch).{0,200}\bloss\b")
_JOB_FAILED = re.compile(
    r"exitcode|ChildFailed|Sending process|srun: error|non-zero|return code = "
)
# So many further steps show that an exception was caught.
LEAST_LATER_STEPS = 5
_COUNTERS = re.compile(
    rf"(?i)(?:(?:work|sequence id): (?P<sequence>{_NUMBER})(?:,| PG status:) )?last enqueued "
    rf"(?:NCCL )?work: "
    rf"(?P<enqueued>{_NUMBER}),(?: last started [^,]*,)* last completed (?:NCCL )?work: "
    rf"(?P<completed>{_NUMBER})(?:[., ]|$)"
)
_CLOCK = re.compile(r"\[[EWF]([0-9]{1,2})([0-9]{2}) ([0-9]{2}):([0-9]{2}):([0-9]{2})")
_EXCEPTION = re.compile(r" ?((?:[a-z_][\w.]*\.)?[A-Z]\w*(?:Error|Exception)(?:: .*|$))")
_OF_WATCHDOG = re.compile(
    r"terminated with exception: (?!.*WorkNCCL)(.*)|(watchdog got stuck for [0-9]+ seconds)"
)
# nccl-tests can fail before it prints anything else.
_OF_TEST = re.compile(r"(?:(?P<host>[\w.-]{1,100}): )?(?P<text>Test (?:CUDA|NCCL) failure .*)")
_OF_CUDA = re.compile("Error 802: system not yet|uncorrectable (?:ECC|NVLink) error")
_FRAME = re.compile(r' +File "(.{1,400})", line ([0-9]{1,9}), in (\S{1,200})')
_COMMUNICATOR = re.compile(
    r"comm 0x\w+ rank ([0-9]{1,6}) n[rR]anks ([0-9]{1,6}) (?:.*commId (0x\w{8,}) )?"
)
# torchrun's summary.
_SUMMARY = re.compile(
    r"(?P<is_first>Root Cause .*\n.*\n.*\n)?.*host +: (?P<host>\S{1,100})\s*\n.*rank +: "
    r"(?P<rank>[0-9]{1,6}) .*\n"
    r".*exitcode +: (?P<code>-?[0-9]{1,3}) "
)
# The watchdog ends a rank that waited with SIGABRT, and launchers use SIGTERM.
_FATAL = {
    -one: one.name
    for one in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
}


def read_job_log(text: str, content: Content) -> Reading[JobLog]:
    if not _MARKER.search(text):
        raise UnknownInputError
    reader = _Reader(JobLog(*JobLog.fields_of(content)))
    for number, line in plain_lines(text):
        reader.take(number, line)
    log = reader.finished()
    if not (
        log.lines or log.timeouts or log.timed_out or log.failures or log.places or log.processes
    ):
        raise UnknownInputError
    notes = ["it shows several failures, and only the first is read"] if reader.is_over else []
    return Reading([log], notes)


class _Reader:
    def __init__(self, log: JobLog) -> None:
        self._log, self._printed = log, list[PrintedLine]()
        self._places: set[tuple[int, int, str, str]] = set()
        self._frames: dict[int, Frame] = {}
        self._timeouts: dict[tuple[int, int | None], Timeout] = {}
        # The ranks whose next line is NCCL's last warning.
        self._quoting: set[int | None] = set()
        self._recent: list[str] = []
        # The job was started again, and has failed again.
        self.is_over = False
        self._steps_since: Counter[int] = Counter()
        self._has_failed = False

    def take(self, number: int, line: str) -> None:
        *_, prefix = None, *_RANK.finditer(line)
        rank = int(prefix[1]) if prefix and int(prefix[1]) < MAX_RANKS else None
        rest = line[prefix.end() :] if prefix else line
        if rank is not None:
            self._log.ranks.setdefault(rank, "")
        self._recent = [*self._recent[-5:], line]
        if "NCCL " in line and self._take_nccls(number, line):
            return
        if "Rank " in rest and not self.is_over:
            self._take_watchdogs(rank, rest)
        if "exitcode" in line:
            self._take_summary()
        if self._log.failures:
            self._steps_since.update(self._log.failures.keys() if _PROGRESS.search(line) else ())
            self._has_failed |= bool(_JOB_FAILED.search(line))
        if not self._has_ended:
            self._take_error(number, rank, rest)
            self._take_schedulers(number, line)
        if not self.is_over and (found := _SOME_TIMEOUT.search(rest)):
            source = int(found["source"]) if found["source"] else rank
            self._log.timed_out.update(() if source is None else [source])

    @property
    def _has_ended(self) -> bool:
        """Whatever fails after a timeout, or after Slurm has ended the job, follows from that."""
        return bool(self._log.timeout_s or self._log.timed_out or self._log.ended_by)

    def _take_schedulers(self, number: int, line: str) -> None:
        if found := slurms_line(line):
            is_first = all(is_consequence(one.error) for one in self._log.failures.values())
            text, host = redacted_text(found[0].strip()), found.groupdict().get("host") or ""
            self._log.ended_by = DebugLine(host, text, number=number) if is_first else None

    def _was_caught(self, rank: int) -> bool:
        """Steps alone do not tell, because buffered output can follow a real crash."""
        has_waited = any(one.rank == rank and one.sequence for one in self._timeouts.values())
        is_fine = not (self._has_failed or self._log.timeout_s or self._log.timed_out)
        return self._steps_since[rank] >= LEAST_LATER_STEPS and (has_waited or is_fine)

    def _take_nccls(self, number: int, line: str) -> bool:
        found = list(printed_lines(line, number))
        for one in found:
            if not (one.line.is_warning and self._has_ended):
                self._printed.append(one)
            if (place := _COMMUNICATOR.search(one.line.text)) and int(place[2]) <= MAX_RANKS:
                self._places.add((int(place[2]), int(place[1]), one.line.host, one.pid or ""))
                self._log.communicators.update(filter(None, [place[3]]))
        return bool(found)

    def _take_watchdogs(self, rank: int | None, line: str) -> None:
        timeout, counters = _TIMEOUT.search(line), _COUNTERS.search(line)
        if not ((found := timeout or counters) and (groups := list(_GROUP.finditer(line)))):
            return
        group, place = groups[0], int(groups[0]["place"])
        # Old releases print no other rank. Newer ones repeat the line without theirs.
        if place >= MAX_RANKS or (rank is None and ("what():" in line and self._timeouts)):
            return
        rank, sequence = place if rank is None else rank, int(found["sequence"] or 0) or None
        if timeout and self._is_later_failure(line, int(timeout["ms"]) / 1e3):
            return
        known = self._timeouts.get((rank, sequence), Timeout(rank, place, sequence=sequence))
        if name := group["name"] or group["number"]:
            description = group["description"] and redacted_text(group["description"])
            is_shared = bool(group["name"] or description)
            known = known._replace(group=name, is_shared_name=is_shared, description=description)
        if timeout:
            sizes = [int(size) for size in timeout.group("sent", "received") if size]
            known = known._replace(
                operation=timeout["operation"], elements=max(sizes, default=None)
            )
        else:
            known = known._replace(
                enqueued=int(found["enqueued"]), completed=int(found["completed"])
            )
        self._timeouts[rank, sequence] = known
        self._log.ranks.setdefault(rank, "")

    def _is_later_failure(self, line: str, timeout_s: float) -> bool:
        log = self._log
        log.timeout_s = max(log.timeout_s, timeout_s, 1e-3)
        if clock := _CLOCK.search(line):
            month, day, hour, minute, second = map(int, clock.groups())
            now = (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second
            log.timed_out_at = log.timed_out_at or now
            self.is_over = now > log.timed_out_at + log.timeout_s
        return self.is_over

    def _take_error(self, number: int, rank: int | None, line: str) -> None:
        if rank in self._quoting and line.strip():
            self._quoting.discard(rank)
            if not re.search(
                r"^\W*(?:Exception raised|frame #|\[?[EWI][0-9]{3,4} )|Traceback", line
            ):
                self._quote(number, rank, line)
        elif line.rstrip().endswith("Last error:"):
            self._quoting.add(rank)
        elif found := _OF_TEST.search(line):
            self._quote(number, rank, found["text"], found["host"] or "")
        elif rank is None:
            if ("gloo/" in line and is_consequence(line)) or _OF_CUDA.search(line):
                self._quote(number, None, line[max(line.find("RuntimeError"), 0) :])
        elif frame := _FRAME.match(line):
            if is_users_file(frame[1]):
                file = redacted_text(PurePath(frame[1]).name)
                self._frames[rank] = Frame(frame[3], file, int(frame[2]), is_users=True)
        elif found := _EXCEPTION.match(line) or _OF_WATCHDOG.search(line):
            error = redacted_text(found[found.lastindex or 0].strip())[: 2 * MAX_QUOTED]
            stack = tuple(filter(None, [self._frames.pop(rank, None)]))
            state = RankState(rank, "crashed", stack=stack, error=error, failed_at=number)
            self._log.failures.setdefault(rank, state)

    def _quote(self, number: int, rank: int | None, text: str, host: str = "") -> None:
        self._printed.append(
            PrintedLine(DebugLine(host, text.strip(), number=number, rank=rank), None)
        )

    def _take_summary(self) -> None:
        if (found := _SUMMARY.search("\n".join(self._recent))) and int(found["rank"]) < MAX_RANKS:
            rank = int(found["rank"])
            self._log.ranks[rank] = "" if found["host"] == "localhost" else found["host"]
            name = _FATAL.get(int(found["code"]))
            if name and found["is_first"] and not self._has_ended:
                self._log.failures.setdefault(rank, RankState(rank, "died", error=f"it got {name}"))

    def finished(self) -> JobLog:
        log, hosts = self._log, whole_hosts(self._printed)
        log.lines = list(distinct(with_whole_hosts(self._printed)))
        log.processes = {
            LoggedProcess(hosts[line.host], pid)
            for line, pid, _ in self._printed
            if line.host and pid
        }
        log.places = {
            (size, rank, LoggedProcess(hosts.get(host, host), pid))
            for size, rank, host, pid in self._places
        }
        log.timeouts = list(self._timeouts.values())
        log.failures = {n: one for n, one in log.failures.items() if not self._was_caught(n)}
        return log
