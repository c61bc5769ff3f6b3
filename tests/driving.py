"""Drives the real command line."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from commbench.spec.machine import probe_machine

TIMEOUT_S = 180
COMMBENCH = [sys.executable, "-P", "-m", "commbench"]
QUICK = ("--iters", 2, "--warmup", 0)

needs_pacing = pytest.mark.skipif(not probe_machine().can_pace, reason="needs Linux's pacing")


def environment(extra=None):
    # Tests that are not marked gpu expect the defaults of a machine without one.
    return os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (extra or {})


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
    """An environment in which every rank first runs `code`, to plant a fault or to watch."""
    site = folder / "site"
    site.mkdir(exist_ok=True)
    body = textwrap.indent(textwrap.dedent(code), "    ")
    (site / "sitecustomize.py").write_text(
        "import sys\nif 'commbench.worker' in sys.orig_argv:\n"
        f"    import os, torch, torch.distributed as dist\n{body}\n"
    )
    return {"PYTHONPATH": str(site)}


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


@contextlib.contextmanager
def endless_run(out, *words):
    """Yields a run and its ranks, with the first case finished and the second far from it."""
    sweep = ["allreduce", "--sizes", "8,64M", "--chunks", "none", "--iters", 3000, "--out", out]
    parent = subprocess.Popen(
        [*COMMBENCH, *map(str, (*sweep, *words))],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(),
        start_new_session=True,
    )
    ranks = []
    try:
        wait_until(lambda: any(p.read_text().count("\n") >= 2 for p in out.glob("*.journal")))
        ranks = sorted(
            psutil.Process(parent.pid).children(), key=lambda p: (p.create_time(), p.pid)
        )
        # Once the 64 MiB are travelling, the second case is under way for sure.
        spent_s = sum(ranks[0].cpu_times()[:2])
        wait_until(lambda: sum(ranks[0].cpu_times()[:2]) > spent_s + 0.5)
        yield parent, ranks
    finally:
        parent.kill()
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        parent.communicate(timeout=TIMEOUT_S)


def skip_without_hub(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"cannot fetch the config of {name}: {type(error).__name__}")
