"""Drives the real command line."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from commbench import api
from commbench.host.machine import probe_machine
from commbench.reports.rows import summary_rows

TIMEOUT_S = 180
# The tests may themselves run inside a job.
LAUNCHERS_OWN = (
    "SLURM_",
    "OMPI_",
    "PMI",
    "TORCHELASTIC_",
    "RANK",
    "WORLD_SIZE",
    "MASTER_",
    "GLOO_",
)
COMMBENCH = [sys.executable, "-P", "-m", "commbench"]
QUICK = ("--iters", 2, "--warmup", 0)
PLANTING = Path(__file__).parent / "planting"
# The folders of the plants that have not yet been checked.
unchecked_plants = []

needs_pacing = pytest.mark.skipif(not probe_machine().can_pace, reason="needs Linux's pacing")


def environment(extra=None):
    # Tests that are not marked gpu expect the defaults of a machine without one.
    own = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHERS_OWN)}
    usual = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parent / "startup")}
    return own | usual | {k: str(v) for k, v in (extra or {}).items()}


def commbench(*words, code=0, env=None, **popen):
    done = subprocess.run(
        [*COMMBENCH, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        env=environment(env),
        **popen,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def rows_of(*words, **keywords):
    return json.loads(commbench(*words, "--format", "json", **keywords).stdout)


def flat(text):
    """Undoes line wrapping."""
    return " ".join(text.split())


def in_ranks(folder, code):
    """An environment in which every rank first runs `code`, to plant a fault or a check.

    The code can use os, time, torch, dist, `folder`, and the decorator `around`. The test fails
    unless a rank ran the code and called every function that it wrapped.
    """
    write_plant(folder / "plant", code)
    unchecked_plants.append(folder / "plant")
    return planting_from(folder / "plant")


def planting_from(folder):
    return {"PYTHONPATH": PLANTING, "COMMBENCH_TEST_PLANTS": folder}


def write_plant(folder, code):
    folder.mkdir(parents=True)
    (folder / "plant.py").write_text(textwrap.dedent(code))


def check_plant(folder):
    assert list(folder.glob("ran-*")), "no rank ran the planted code"
    for wrapped in folder.glob("wrapped-*"):
        name = wrapped.name.removeprefix("wrapped-")
        assert (folder / f"called-{name}").exists(), f"no rank called the planted {name}"


class Endless:
    """A run whose first case gets its rounds at once, and whose second outlasts any test."""

    words = ("allreduce", "--sizes", "8,1K", "--chunks", "none", "--iters", 300, "--warmup", 1)
    # For tests that wait for the timeout.
    impatient = (*words, "--timeout", 3)
    _PLANT = """
        from commbench.worker import passes
        from commbench.worker.rank_runner import RankRunner
        passes.PASSES, passes.MAX_TURN_S, groups = 1, 1e6, []
        @around(RankRunner, "_resume")
        def _(real, runner, ready):
            groups.append(ready.number)
            real(runner, ready)
        @around(RankRunner, "sampling")
        def _(real, runner, phase, done):
            real(runner, phase, done)
            if groups[-1] == 1 and phase == "measuring":
                time.sleep(0.4)
                (folder / "measuring").touch()
    """

    def __init__(self, folder, started, more=""):
        self.env = in_ranks(folder, textwrap.dedent(self._PLANT) + textwrap.dedent(more))
        self.folder, self._started = folder / "plant", started
        (self.folder / "slow-start").touch()

    def await_second_case(self, out):
        wait_until(lambda: any(p.read_text().count("\n") >= 2 for p in out.glob("*.journal")))
        wait_until((self.folder / "measuring").exists)
        self._started.family()
        (self.folder / "started").touch()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_ranks(started, words_of, cwd):
    """As a launcher's tasks, without the time that torchrun takes to import torch."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for rank in (0, 1):
        started.start(words_of(rank), shared | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}, cwd)


class Started:
    """Commands that run side by side, each with its output in files of its own."""

    def __init__(self):
        self.processes, self._roots, self._outputs, self._seen = [], [], [], set()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process, files in zip(self.processes, self._outputs, strict=True):
            process.wait(TIMEOUT_S)
            for file in files:
                file.close()

    def start(self, command, env=None, cwd=None):
        out, errors = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        self._outputs.append((out, errors))
        popen = {"stdout": out, "stderr": errors, "cwd": cwd, "start_new_session": True}
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, env=environment(env), **popen
        )
        self.processes.append(process)
        self._roots.append(psutil.Process(process.pid))
        return process

    def errors(self):
        """What the first command has written to standard error so far."""
        return os.pread(self._outputs[0][1].fileno(), 1 << 24, 0).decode()

    def family(self):
        """Every process that the commands have been seen to start."""
        for process in self._roots:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen |= {process, *process.children(recursive=True)}
        return self._seen

    def workers(self, index=0):
        """Those of one command, oldest first."""
        self.family()
        found = self._roots[index].children(recursive=True)
        workers = [one for one in found if one.cmdline()[1:4] == ["-P", "-m", "commbench.worker"]]
        return sorted(workers, key=lambda one: (one.create_time(), one.pid))

    def ended(self, seconds=60):
        """Each command's outcome, sooner than the default --timeout could bring it about."""
        family = self.family()
        wait_until(lambda: all(map(is_gone, family)), seconds)
        outcomes = []
        for process, files in zip(self.processes, self._outputs, strict=True):
            texts = (os.pread(file.fileno(), 1 << 24, 0).decode() for file in files)
            outcomes.append(subprocess.CompletedProcess(process.args, process.wait(), *texts))
        return outcomes


def statuses(folder):
    return [(row["status"], row["run_outcome"]) for row in stored_rows(folder)]


def stored_rows(folder):
    return summary_rows(api.load(folder))


def suite_of(folder, *benchmarks, **shared):
    """The file of a suite with these tables, which lets many checks share one launch."""
    lines = [f"{key} = {json.dumps(value)}" for key, value in shared.items()]
    for benchmark in benchmarks:
        lines += ["[[benchmark]]", *(f"{k} = {json.dumps(v)}" for k, v in benchmark.items())]
    (folder / "suite.toml").write_text("\n".join(lines))
    return folder / "suite.toml"


def skip_without_hub(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"cannot fetch the config of {name}: {type(error).__name__}")


# After each case, every rank saves how many steps it learned from, its weights, and the next loss.
WATCH_STRATEGY = """
    import dataclasses, itertools
    from commbench.benchmarks.steps import optimizers
    from commbench.benchmarks.strategies import workload as strategy_benchmark
    optimizers.LEARNING_RATE = {rate}
    numbers = itertools.count()
    @around(strategy_benchmark.StrategyWorkloads, "_workload")
    def _(make, self, strategy, *more):
        learned, step = [True] * (1 + strategy.settling_steps), strategy.step
        def counted(*phase, learn=True):
            learned.append(learn)
            step(*phase, learn=learn)
        strategy.step = counted
        workload = make(self, strategy, *more)
        def verify():
            problem = workload.verify()
            weights = {{name: weight.clone() for name, weight in strategy.weights()}}
            weights |= {{"order": getattr(strategy, "names", None)}}
            state = learned, weights, strategy.forward_backward(lambda name: None)
            torch.save(state, f"{folder}/{{next(numbers)}}-{{dist.get_rank()}}.pt")
            return problem
        return dataclasses.replace(workload, verify=verify)
"""
