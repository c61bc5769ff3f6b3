"""Runs a test's code inside the ranks, to plant a fault or a check. See `driving.in_ranks`."""

import contextlib
import functools
import importlib
import os
import sys
import time
from pathlib import Path

PLANTS = Path(os.environ["COMMBENCH_TEST_PLANTS"])
SLOW_SAVE_S = 4


def plant(folder, undo):
    """Runs `folder/plant.py`, and leaves files that prove that it and its wrappers ran."""
    import torch
    import torch.distributed as dist

    def around(owner, name):
        """Replaces a function with the decorated one, which gets the original first."""
        real = getattr(owner, name)

        def install(wrapper):
            (folder / f"wrapped-{name}").touch()
            record_call = functools.cache((folder / f"called-{name}").touch)

            def call(*arguments, **keywords):
                record_call()
                return wrapper(real, *arguments, **keywords)

            setattr(owner, name, call)
            undo.callback(setattr, owner, name, real)

        return install

    (folder / f"ran-{os.getpid()}").touch()
    names = {"os": os, "time": time, "torch": torch, "dist": dist}
    exec(
        (folder / "plant.py").read_text(),
        names | {"around": around, "folder": folder, "undo": undo},
    )


def plant_by_label():
    """In a shared launch, each run has its own plant, which is removed after the run."""
    from commbench.worker.rank_runner import RankRunner

    run_plan = RankRunner.run_plan

    def with_plant(runner):
        with contextlib.ExitStack() as undo:
            plant(PLANTS / runner._plan.label, undo)
            run_plan(runner)

    RankRunner.run_plan = with_plant


class Planter:
    """Waits until the rank is about to import torch, so that it starts up as it always does."""

    is_pending = True

    def find_spec(self, name, *rest):
        if name == "commbench.worker.rank_runner" and (PLANTS / "imports").exists():
            # Local ranks are forked after this import, so they share these modules too.
            for module in (PLANTS / "imports").read_text().split():
                importlib.import_module(module)
        if name == "commbench.worker.inspection" and self.is_pending:
            self.is_pending = False
            if (PLANTS / "plant.py").exists():
                plant(PLANTS, contextlib.ExitStack())
            else:
                plant_by_label()


def slow_clock_until(marker):
    """Makes a short --timeout 10 times longer while the ranks start, which is slow under load."""
    real, resumed_at = time.monotonic, []

    def monotonic():
        now = real()
        if not resumed_at and marker.exists():
            resumed_at.append(now)
        return now - 0.9 * (resumed_at[0] if resumed_at else now)

    time.monotonic = monotonic


def reuse_ranks_after_user_code():
    """The tests' own models change nothing in the process, so they need no new ranks."""
    from commbench.launch import watchdog
    from commbench.planning import reuse

    reuse.is_own_code = watchdog.is_own_code = lambda name: False


def count_one_gpu_many_times():
    from commbench.host import machine

    real = machine.visible_gpus()
    machine.visible_gpus = lambda: type(real)(real.found[:1] * 8)


def save_slowly():
    """As on a busy shared file system."""
    from commbench.store.recorder import Recorder

    finish = Recorder.finish
    Recorder.finish = lambda *arguments: time.sleep(SLOW_SAVE_S) or finish(*arguments)


# A file with one of these names among the plants changes the processes that are not ranks.
SWITCHES = {
    "share-gpu": count_one_gpu_many_times,
    "slow-start": lambda: slow_clock_until(PLANTS / "started"),
    "slow-save": save_slowly,
    "reuse-ranks": reuse_ranks_after_user_code,
}

if "commbench.worker" in sys.orig_argv:
    sys.meta_path.insert(0, Planter())
else:
    for name, switch_on in SWITCHES.items():
        if (PLANTS / name).exists():
            switch_on()
