"""Follows the ranks of a user's job until they have done their task, and explains any other end."""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from commbench.core.cores import core_share
from commbench.core.errors import RunError, UsageError
from commbench.core.machine import SO_MAX_PACING_RATE, probe_machine
from commbench.core.redaction import SECRET_NAME, redacted_command
from commbench.core.results import new_id
from commbench.core.text import counted, printable
from commbench.core.units import link_bit_s
from commbench.core.variables import RECORDED
from commbench.user_job.process import JobProcess, is_alive

POLL_S = 0.05
Message = dict[str, Any]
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


class EndedEarlyError(RunError):
    """The script finished by itself, without an error."""


class Supervisor:
    def __init__(self, request: JobRequest, inbox: Path, traces: Path) -> None:
        self._request, self._inbox, self._traces = request, inbox, traces
        # The ranks that this command started, by their host and process id.
        self._ranks: dict[tuple[str, int], int] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._finished: set[tuple[str, int]] = set()
        self._job, self._has_torch, self.steps = new_id(datetime.now(UTC)), False, 0
        self.process = JobProcess(request.command, self._settings(), request.output)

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
            "job": self._job,
            "command": redacted_command(request.command),
            "inbox": str(self._inbox.absolute()),
            "traces": str(self._traces.absolute()),
            "timeout_s": options["timeout"],
            "link_bit_s": link_bit_s(options["link"]),
            "pacing_option": SO_MAX_PACING_RATE,
            "recorded": RECORDED.pattern,
            "secret": SECRET_NAME.pattern,
        }

    def follow(self, answers: Answers) -> None:
        """Returns when all of this command's ranks have finished their task."""
        answers = {"pinning": _cores_for, **answers}
        timeout_s, heard_at = self._request.options["timeout"], time.monotonic()
        while not (self._ranks and self._finished >= self._ranks.keys()):
            code, paths = self.process.exit_code(), sorted(self._inbox.glob("*.message"))
            for path in paths:
                message = json.loads(path.read_bytes())
                path.unlink()
                if answer := answers.get(message["kind"]):
                    path.with_suffix(".draft").write_text(json.dumps(answer(message)))
                    path.with_suffix(".draft").rename(path.with_suffix(".reply"))
                self._handle(message)
                # A script that never trains can still keep starting processes.
                heard_at = heard_at if message["kind"] == "imported" else time.monotonic()
            if paths:
                continue
            if code is not None:
                raise self._ending(code)
            if time.monotonic() > heard_at + timeout_s:
                raise RunError(self._silence(timeout_s))
            time.sleep(POLL_S)

    def _handle(self, message: Message) -> None:
        kind, sender = message["kind"], (message["host"], message["pid"])
        self._has_torch |= kind == "imported"
        if kind == "joined":
            if not self._ranks:
                print(f"The job is training; {self._plan()}", file=sys.stderr)
            self._ranks[sender], self._job = message["rank"], message["job"]
            if message["host"] == os.uname().nodename:
                with contextlib.suppress(psutil.Error):
                    self._processes[message["rank"]] = psutil.Process(message["pid"])
        elif kind == "stepped":
            self.steps = max(self.steps, message["steps"])
        elif kind == "finished":
            self._finished.add(sender)
        elif kind == "refused":
            raise UsageError(message["reason"])
        elif kind in ("crashed", "failed"):
            raise self._crash(message, self._ranks.get(sender, message.get("rank")))

    def _plan(self) -> str:
        skip, steps = (self._request.options[name] for name in ("skip", "steps"))
        return f"tracing steps {skip + 1} to {skip + steps}"

    def _crash(self, message: Message, rank: int | str | None) -> RunError:
        lines = message["traceback"].strip().splitlines()
        if gone := [one for one, process in self._processes.items() if not is_alive(process)]:
            cause = f"Rank {gone[0]} of the job ended {self._when}, and so rank {rank} failed"
            return RunError(f"{cause}: {lines[-1]}")
        if message["kind"] == "failed":
            return RunError(
                f"commbench failed inside rank {rank} of the job.", message["traceback"]
            )
        return RunError(f"The script crashed on rank {rank}; see above.", message["traceback"])

    @property
    def _when(self) -> str:
        return f"after {counted(self.steps, 'step')}" if self.steps else "before its first step"

    def _ending(self, code: int) -> RunError:
        if code:
            return RunError(f"The job {ending_of(code)} {self._when}. Its own output is above.")
        if not self._has_torch:
            return RunError(
                "The command ended, and no Python process of it imported torch. commbench needs "
                "PYTHONPATH to reach the script, which python -I, sudo and containers prevent."
            )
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
        while (code := self.process.exit_code()) is None:
            time.sleep(POLL_S)
        if code:
            raise RunError(f"The job {ending_of(code)}. Its own output is above.")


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
    # In the results' folder, which a launcher's other hosts are more likely to see than /tmp.
    with tempfile.TemporaryDirectory(
        prefix=".job-", dir=request.out, ignore_cleanup_errors=True
    ) as inbox:
        traces = request.out / "traces" if keeps_traces else Path(inbox)
        print(
            f"Starting {printable(redacted_command(request.command))}", file=sys.stderr, flush=True
        )
        supervisor = Supervisor(request, Path(inbox), traces)
        try:
            yield supervisor
        finally:
            supervisor.process.kill()
