"""Follows the ranks of a user's job until they have done their task, and explains any other end."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from commbench.core import redaction
from commbench.core.errors import RunError, UsageError
from commbench.core.redaction import redacted_command, redacted_text
from commbench.core.results import Result, new_id
from commbench.core.units import link_bit_s
from commbench.core.variables import RECORDED
from commbench.core.world import MAX_RANKS
from commbench.host import memory as host_memory
from commbench.host.cores import core_share
from commbench.host.machine import SO_MAX_PACING_RATE, probe_machine
from commbench.jobs.hook.commbench_hook.channel import STOP_FILE
from commbench.jobs.hook.commbench_hook.writes import LIMIT_S, ROUTINE_S
from commbench.jobs.running.asking import FOLDER_PREFIX
from commbench.jobs.running.hang_watch import HangWatch
from commbench.jobs.running.leftovers import remove_leftovers, shared_memory
from commbench.jobs.running.process import JobProcess, is_alive
from commbench.jobs.running.stopping import Stopper
from commbench.text.wording import counted, few, note, printable

POLL_S = 0.05
# The ranks of a DDP job are alike, so `tune` reads about this many traces while the job waits.
TUNE_TRACES = 4
Message = dict[str, Any]
# A host and a process id.
Sender = tuple[str, int]
Answers = Mapping[str, Callable[[Message], Any]]


@dataclass(frozen=True)
class JobRequest:
    task: str
    command: Sequence[str]
    # Parsed.
    options: Mapping[str, Any]
    out: Path
    # The descriptor for the job's standard output.
    output: int
    # It gets a result again once that has more to it.
    show: Callable[[Result], None]


class EndedEarlyError(RunError):
    """The script finished by itself, without an error."""


class Supervisor:
    def __init__(
        self, request: JobRequest, inbox: Path, traces: Path, temporary_list: Path, watch: HangWatch
    ) -> None:
        self.watch = watch
        self._request, self._inbox, self._traces = request, inbox, traces
        self._temporary_list, self._began_at = temporary_list, temporary_list.stat().st_ctime
        # The ranks that this command started.
        self._ranks: dict[Sender, int] = {}
        # The processes that have sent each kind of message.
        self._senders: defaultdict[str, set[Sender]] = defaultdict(set)
        self._job, self.steps, self._is_stopped = new_id(datetime.now(UTC)), 0, False
        self._own_profiler: str | None = None
        self.process = JobProcess(request.command, self._settings(), request.output)
        self._stopper = Stopper(self.process, inbox, request.options["timeout"])

    @property
    def ranks(self) -> list[int]:
        return sorted(self._ranks.values())

    @property
    def trace_folder(self) -> Path:
        return self._traces / self._job

    def _settings(self) -> dict[str, Any]:
        request, options = self._request, self._request.options
        return {
            **{name: options[name] for name in ("skip", "steps", "link")},
            **{name: bool(options.get(name)) for name in ("pin", "keep_running")},
            "task": request.task,
            "most_traces": TUNE_TRACES if request.task == "tune" else MAX_RANKS,
            "job": self._job,
            "command": redacted_command(request.command),
            "inbox": str(self._inbox.absolute()),
            "traces": str(self._traces.absolute()),
            "timeout_s": options["timeout"],
            "link_bit_s": link_bit_s(options["link"]),
            "pacing_option": SO_MAX_PACING_RATE,
            "recorded": RECORDED.pattern,
            "redaction": redaction.__file__,
            "memory": host_memory.__file__,
            "temporary_list": str(self._temporary_list),
            "watch": str(self.watch.folder.absolute()),
            "local": str(self._temporary_list.parent),
            "host": os.uname().nodename,
        }

    def follow(self, answers: Answers) -> None:
        """Returns when all of this command's ranks have finished their task."""
        answers = {"pinning": _cores_for, "joined": lambda message: None, **answers}
        try:
            self._follow(answers)
        except OSError:
            self._check_inbox()
            raise

    def _check_inbox(self) -> None:
        if not self._inbox.is_dir():
            raise RunError(f"The folder {self._request.out} was removed or emptied.") from None

    def _follow(self, answers: Answers) -> None:
        timeout_s, heard_at = self._request.options["timeout"], time.monotonic()
        while not self._is_done():
            is_running, messages = self.process.is_running(), list(self._inbox.glob("*.message"))
            for path in sorted(messages):
                message = self._receive(path)
                if answer := answers.get(message["kind"]):
                    path.with_suffix(".draft").write_text(json.dumps(answer(message)))
                    path.with_suffix(".draft").rename(path.with_suffix(".reply"))
                if message["kind"] == "refused":
                    raise UsageError(message["reason"])
                if message["kind"] in ("crashed", "failed"):
                    sender = message["host"], message["pid"]
                    raise self._crash(message, self._ranks.get(sender, message.get("rank")))
                # A script that never trains can still keep starting processes.
                heard_at = time.monotonic() if self.steps else heard_at
            if messages:
                continue
            is_silent = time.monotonic() > heard_at + timeout_s
            if (is_silent or not is_running) and self._have_all_sent("finished", "recorded"):
                return
            self._check_inbox()
            if not is_running:
                raise self._ending(self.process.exit_code() or 0)
            if is_silent:
                raise self.watch.explained(RunError(self._silence(timeout_s)), is_timeout=True)
            self._pause()

    def _pause(self) -> None:
        # The ranks of `tune` wait for commbench between their turns.
        if self._request.task != "tune":
            self.watch.poll()
        time.sleep(POLL_S)

    def check_steps_line_up(self) -> None:
        if self._senders["out-of-step"]:
            raise RunError(
                "Some ranks skipped an optimizer step that others took, so their traces are of "
                "different steps. Trace other steps with --skip."
            )

    def _is_done(self) -> bool:
        """A rank that went on for the others' sake may never reach another step's end."""
        if self._request.options.get("keep_running") or not self._senders["finished"]:
            return self._have_all_sent("finished")
        return self._have_all_sent("finished", "recorded")

    def _have_all_sent(self, *kinds: str) -> bool:
        senders = set[Sender]().union(*(self._senders[kind] for kind in kinds))
        return bool(self._ranks) and senders >= self._ranks.keys()

    def _receive(self, path: Path) -> Message:
        message: Message = json.loads(path.read_bytes())
        path.unlink()
        kind, sender = message["kind"], (message["host"], message["pid"])
        self._senders[kind].add(sender)
        if message.get("holds"):
            self._senders["holding"].add(sender)
            self._senders["held"].discard(sender)
        process = self._process_of(sender)
        if kind == "imported" and process:
            self.process.torch_users.add(process)
        elif kind == "joined":
            if process:
                self.process.ranks[process] = message["rank"]
            if not self._ranks:
                print(f"The job is training; {self._plan()}", file=sys.stderr)
                self._stopper.record_routine()
            self._ranks[sender], self._job = message["rank"], message["job"]
        elif kind == "finished":
            self.watch.withdraw()
        elif kind == "stepped":
            self.steps = max(self.steps, message["steps"])
        elif kind == "has-profiler":
            self._own_profiler = message["reason"]
        elif kind == "waiting":
            self._stopper.awaited_by_ranks = message["names"]
        elif kind == "held":
            self._stopper.unfinished_files += message["files"]
            self._stopper.unfinished_workers += message["workers"]
        return message

    def _process_of(self, sender: Sender) -> psutil.Process | None:
        """In a container, the same id may belong to a process that is not the job's."""
        host, pid = sender
        return self.process.member(pid) if host == os.uname().nodename else None

    def _plan(self) -> str:
        skip, steps = (self._request.options[name] for name in ("skip", "steps"))
        return f"tracing steps {skip + 1} to {skip + steps}"

    def _crash(self, message: Message, rank: int | str | None) -> RunError:
        if message["kind"] == "failed":
            return RunError(
                f"commbench failed inside rank {rank} of the job.", message["traceback"]
            )
        error = RunError(f"The script crashed on rank {rank}; see above.", message["traceback"])
        return self.watch.explained(error)

    def failure(self, when: str = "") -> RunError:
        """Of a job that has ended with an exit code other than 0."""
        ending = ending_of(self.process.exit_code() or 0)
        error = RunError(f"The job {ending}{when}. Its own output is above.")
        return error if self.process.was_told_to_end else self.watch.explained(error)

    @property
    def _when(self) -> str:
        return f"after {counted(self.steps, 'step')}" if self.steps else "before its first step"

    def _ending(self, code: int) -> RunError | UsageError:
        if code:
            return self.failure(f" {self._when}")
        self.watch.withdraw()
        if not self._senders["imported"]:
            return RunError(
                "The command ended, and no Python process of it imported torch. commbench needs "
                "PYTHONPATH to reach the script, which python -I, sudo and containers prevent."
            )
        if self._own_profiler and not self.steps:
            return UsageError(self._own_profiler)
        if not self.steps:
            return RunError(
                "The script ended without stepping a torch.optim optimizer, which is how commbench "
                "finds a step. For other jobs, record with torch.profiler and use commbench import."
            )
        needed = sum(self._request.options[name] for name in ("skip", "steps"))
        return EndedEarlyError(
            f"The script ended {self._when}, and tracing needs {needed}. Let it run longer, or "
            "lower --skip and --steps."
        )

    def _silence(self, timeout_s: float) -> str:
        if self.steps:
            return (
                f"The job has made no progress for {timeout_s:g} s. If its steps are slow, "
                "raise --timeout."
            )
        return (
            f"The script has not stepped a torch.optim optimizer in {timeout_s:g} s, which is how "
            "commbench finds a step. If it starts slowly, raise --timeout."
        )

    def await_end(self) -> None:
        """Without its inbox, the hook only watches for a hang."""
        self._remove_inbox()
        while self.process.is_running():
            self._pause()
        if not self.process.exit_code():
            self.watch.withdraw()

    def _remove_inbox(self) -> None:
        # Renaming it first keeps the job from adding a message meanwhile.
        with contextlib.suppress(OSError):
            shutil.rmtree(self._inbox.rename(f"{self._inbox}-closed"))

    def stop(self) -> None:
        """Leaves alone a job that has ended by itself, which may have left an upload running."""
        if self._is_stopped or not self.process.is_running():
            return
        self._is_stopped = True
        try:
            with contextlib.suppress(OSError):
                (self._inbox / STOP_FILE).touch()
            self._stopper.freeze_when_idle(self._are_ranks_held)
        finally:
            memory = shared_memory(self.process.family())
            self._stopper.end_scripts()
            # Ranks on other hosts now exit by themselves.
            self._remove_inbox()
            self._stopper.end_others()
            if kept := remove_leftovers(self._temporary_list, memory, self._began_at):
                note(
                    f"The stopped job leaves {few(map(str, kept), 8)}, which it might have removed."
                )

    def _are_ranks_held(self, waited_s: float) -> bool:
        """A rank that waits in a collective, or hangs, never reaches the end of its step."""
        for path in sorted(self._inbox.glob("*.message")):
            self._receive(path)
        senders, timeout_s = self._senders, self._request.options["timeout"]
        waiting = {one for one in senders["holding"] - senders["held"] if not self._has_died(one)}
        if waiting and self.process.is_running():
            return waited_s > 2 * max(timeout_s, LIMIT_S)
        self._stopper.awaited_by_ranks = []
        is_stepping = any(not self._has_died(one) for one in self._ranks.keys() - senders["held"])
        return not is_stepping or waited_s > ROUTINE_S

    def _has_died(self, sender: Sender) -> bool:
        local = (*self.process.ranks, *self.process.torch_users)
        is_here = sender[0] == os.uname().nodename
        return is_here and any(one.pid == sender[1] and not is_alive(one) for one in local)

    def unfinished_work(self) -> RunError | None:
        """Notes what the stop interrupted. A write that was still under way is an error."""
        files = few(filter(os.path.exists, self._stopper.unfinished_files), 8)
        workers = few(map(redacted_text, self._stopper.unfinished_workers))
        if files:
            return RunError(
                f"The job was stopped with {files} open for writing, which may be incomplete."
            )
        if workers:
            note(f"The job was stopped before {workers} had finished.")
        return None


def ending_of(code: int) -> str:
    return f"exited with code {code}" if code > 0 else f"was killed ({signal.strsignal(-code)})"


def _cores_for(message: Message) -> list[int]:
    return list(core_share(*(message[key] for key in ("cores", "index", "ranks", "threads"))))


@contextlib.contextmanager
def supervised(request: JobRequest, keeps_traces: bool) -> Iterator[Supervisor]:
    machine, options = probe_machine(), request.options
    if options["pin"] and not machine.can_pin:
        raise UsageError("--pin needs Linux; omit it here.")
    if link_bit_s(options["link"]) and not machine.can_pace:
        raise UsageError("--link needs a Linux kernel with SO_MAX_PACING_RATE; omit it here.")
    with (
        # In the results' folder, which a launcher's other hosts are more likely to see than /tmp.
        tempfile.TemporaryDirectory(
            prefix=".job-", dir=request.out, ignore_cleanup_errors=True
        ) as inbox,
        tempfile.TemporaryDirectory(
            prefix=FOLDER_PREFIX, dir=request.out, ignore_cleanup_errors=True
        ) as watched,
        tempfile.TemporaryDirectory(prefix="commbench-", ignore_cleanup_errors=True) as local,
    ):
        traces = request.out / "traces" if keeps_traces else Path(inbox)
        print(
            f"Starting {printable(redacted_command(request.command))}", file=sys.stderr, flush=True
        )
        (temporary_list := Path(local, "temporary-paths")).touch()
        command = redacted_command(request.command)
        watch = HangWatch(Path(watched), Path(local), command, options["label"], request.show)
        supervisor = Supervisor(request, Path(inbox), traces, temporary_list, watch)
        with (_left_running if options.get("keep_running") else _stopped)(supervisor):
            yield supervisor


@contextlib.contextmanager
def _stopped(supervisor: Supervisor) -> Iterator[None]:
    try:
        try:
            yield
        finally:
            supervisor.stop()
    except BaseException:
        if error := supervisor.unfinished_work():
            note(str(error))
        raise
    if error := supervisor.unfinished_work():
        raise error


@contextlib.contextmanager
def _left_running(supervisor: Supervisor) -> Iterator[None]:
    """Whatever happens, this waits for the job's own end."""
    job = supervisor.process
    with job.forwarding_signals():
        try:
            yield
        except Exception as error:
            if job.is_running():
                with contextlib.suppress(OSError):
                    note(
                        f"{str(error).rstrip('.')}. The job goes on, and is only watched for a "
                        f"hang."
                    )
            raise
        finally:
            supervisor.await_end()
            if job.was_told_to_end:
                raise KeyboardInterrupt
    if job.exit_code():
        raise supervisor.failure()
