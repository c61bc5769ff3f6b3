"""A rank of the job: its place, and how it agrees with the others without using a collective."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import itertools
import json
import os
import platform
import re
import socket
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist

from .channel import POLL_S, FileChannel
from .device import JobDevice
from .rank_state import call_count
from .watching import Watcher
from .writes import LIMIT_S

# Resumed after each step of an optimizer, and told whether that ended a step of the job.
Task = Generator[None, bool, None]
MEETING_S, MOST_SKIPPED_UPDATES = 3.0, 5
# Where a rank can arrive: at the end of its last traced step, and of its task.
LAST_STEP, END = "last-step", "end"
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class JobError(Exception):
    """Why commbench cannot do its task in this job."""


class MiscountedError(Exception):
    """The steps so far were those of an inner loop."""


def _first_of(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def _load(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"commbench_{Path(path).stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Rank:
    def __init__(self, channel: FileChannel, device: torch.device, watcher: Watcher) -> None:
        self.watcher = watcher
        self.channel, self.settings, self.device = channel, channel.settings, JobDevice(device)
        # The job's Python may be unable to import commbench.
        self.redaction = _load(self.settings["redaction"])
        self._exchanges, self.was_miscounted = itertools.count(), False
        self._arrivals: set[str] = set()
        self._store: dist.Store = dist.HashStore()
        self.number, self.world_size = 0, 1
        if dist.is_initialized():
            self._store = dist.PrefixStore("commbench", dist.distributed_c10d._get_default_store())
            self.number, self.world_size = dist.get_rank(), dist.get_world_size()
        # Each host or task has its own commbench. The first to get here names the job.
        self.job = self._store.compare_set("job", "", self.settings["job"]).decode()
        self._store.add("joined", 1)
        # commbench notes what is routine in this host's processes before the script goes on.
        waits = self.settings["host"] == os.uname().nodename and not self.settings["keep_running"]
        (channel.ask if waits else channel.send)("joined", rank=self.number, job=self.job)

    def next_step(self) -> Task:
        while not (yield):
            pass
        if self.was_miscounted:
            self.was_miscounted = False
            raise MiscountedError

    @property
    def joined(self) -> int:
        """How many ranks run under commbench."""
        return self._store.add("joined", 0)

    def warm_up_together(self) -> Generator[None, bool, Any]:
        """Takes one step with the others, and returns its span if they started it together.

        A rank that has skipped an update counts a step less. The others then take one more.
        """
        key = f"met/{next(self._exchanges)}"
        self._store.add(f"{key}/{(calls := call_count())}", 1)
        self._store.add(key, 1)
        start = self.device.now() if self._await_all(key) else None
        yield from self.next_step()
        if start is None:
            for _ in range(MOST_SKIPPED_UPDATES):
                if self._await_all(key):
                    break
                yield from self.next_step()
            if call_count() != calls and self._store.add(f"{key}/{call_count()}", 0):
                yield from self.next_step()
        return start and (start, self.device.now())

    def _await_all(self, key: str) -> bool:
        """Waits a moment, and says whether all ranks have added to the key."""
        deadline = time.monotonic() + MEETING_S
        while not (are_all_here := self.have_all_arrived(key)) and time.monotonic() < deadline:
            time.sleep(POLL_S / 2)
        return are_all_here

    def arrive(self, at: str = END) -> None:
        if at in self._arrivals:
            return
        self._arrivals.add(at)
        # The store ends with its host's part of the job.
        with contextlib.suppress(RuntimeError):
            self._store.add(at, 1)

    def have_all_arrived(self, at: str = END) -> bool:
        with contextlib.suppress(RuntimeError):
            return self._store.add(at, 0) >= self.joined
        return True

    def go_on_until_all_have_traced(self) -> Task:
        """A rank that has skipped an update is a step behind, and still needs this one's calls."""
        if self._await_all(LAST_STEP):
            return
        # The others may be held first, and this rank would then wait in a call for good.
        self.channel.send("recorded")
        self.arrive()
        yield from self.next_step()
        self.channel.send("out-of-step")
        yield from self.go_on_until_all_have_traced()

    def await_others(self) -> None:
        """Stopping this host's ranks could end the ranks of another, which may still write."""
        deadline = time.monotonic() + max(self.settings["timeout_s"], LIMIT_S)
        self.arrive()
        while not self.have_all_arrived() and time.monotonic() < deadline:
            if self.channel.is_gone():
                return
            time.sleep(5 * POLL_S)
        if self.number == 0:
            time.sleep(20 * POLL_S)

    def agree(self, own: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 decides from every rank's part, and every rank gets the decision."""
        key = f"exchange/{next(self._exchanges)}"
        self._store.set(f"{key}/{self.number}", json.dumps(own))
        if self.number == 0:
            decision: dict[str, Any] = {"error": "commbench has stopped working on rank 0."}
            try:
                parts = [json.loads(self._store.get(f"{key}/{n}")) for n in range(self.world_size)]
                decision = {"value": decide(parts)}
            except JobError as error:
                decision = {"error": str(error)}
            finally:
                self._store.set(key, json.dumps(decision))
        decision = json.loads(self._store.get(key))
        if "error" in decision:
            raise JobError(decision["error"])
        return decision["value"]

    def ask_together(self, kind: str, own: Any) -> Any:
        """Rank 0's commbench gets every rank's part, and every rank gets its reply."""
        return self.agree(own, lambda parts: self.channel.ask(kind, parts=parts))

    @contextlib.contextmanager
    def placed(self) -> Iterator[None]:
        """Applies --pin and --link."""
        if self.settings["pin"]:
            self._pin()
        if not (rate_bit_s := self.settings["link_bit_s"]):
            yield
            return
        if self.world_size == 1 or "gloo" not in self._backend():
            raise JobError("--link limits only the connections between Gloo's ranks. Omit it.")
        self._pace(rate_bit_s // 8)
        try:
            yield
        finally:
            self._pace(2**64 - 1)

    def _backend(self) -> str:
        if not dist.is_initialized():
            return "none"
        by_device = dict(one.split(":") for one in dist.get_backend_config().split(","))
        return str(by_device.get(self.device.kind, "none"))

    def spare_host_bytes(self) -> int:
        """This rank's share of the memory that is free on its host."""
        return int(_load(self.settings["memory"]).available_bytes()) // self.local_size

    @property
    def local_size(self) -> int:
        return _first_of(_LOCAL_SIZES, self.world_size)

    def _pin(self) -> None:
        cores = self.channel.ask(
            "pinning",
            cores=sorted(os.sched_getaffinity(0)),
            index=_first_of(_LOCAL_RANKS, self.number),
            ranks=self.local_size,
            threads=torch.get_num_threads(),
        )
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
                if cores:
                    os.sched_setaffinity(int(thread.name), cores)

    def _pace(self, rate_bytes_s: int) -> None:
        """A Python socket could change a descriptor's blocking mode. Other files ignore this."""
        rate, option = ctypes.c_uint64(rate_bytes_s), self.settings["pacing_option"]
        set_option = ctypes.CDLL(None).setsockopt
        for file in Path("/proc/self/fd").iterdir():
            set_option(int(file.name), socket.SOL_SOCKET, option, ctypes.byref(rate), 8)

    def described(self) -> dict[str, Any]:
        """The fields of commbench's `RankInfo`."""
        backend, is_pinned = self._backend(), self.settings["pin"]
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        return {
            "rank": self.number,
            "host": socket.gethostname(),
            "device_name": self.device.name(),
            "interface": os.environ.get(f"{backend.upper()}_SOCKET_IFNAME"),
            "cores": sorted(os.sched_getaffinity(0)) if is_pinned else None,
            "scheduler": "SCHED_BATCH" if is_pinned else None,
            "versions": versions | self.device.versions(backend),
            "environment": self._variables(),
        }

    def _variables(self) -> Any:
        is_recorded = re.compile(self.settings["recorded"]).fullmatch
        recorded = {name: value for name, value in os.environ.items() if is_recorded(name)}
        return self.redaction.redacted_variables(recorded, is_recorded)
