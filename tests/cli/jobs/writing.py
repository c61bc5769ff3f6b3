"""Trains, and writes files slowly in every way and at moments that the seed decides."""

import contextlib
import inspect
import itertools
import multiprocessing
import queue
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


def write(name, pause_s, reopens):
    Path(name).touch()
    with contextlib.nullcontext() if reopens else Path(name).open("wb", buffering=0) as kept:
        for part in (b"\0" * 999, b"\0" * 999, b"\0end"):
            time.sleep(pause_s)
            with Path(name).open("ab") if reopens else contextlib.nullcontext(kept) as file:
                file.write(part)


def serve():
    while True:
        write(*requests.get())


def poll():
    while True:
        time.sleep(0.01)
        if wanted:
            write(*wanted.pop()[:2], reopens=False)
            wanted.clear()


def program(*job):
    imports = "import contextlib, time\nfrom pathlib import Path\n"
    return [sys.executable, "-c", f"{imports}{inspect.getsource(write)}write{job!r}"]


requests, wanted, executor = queue.Queue(), [], ThreadPoolExecutor(9)
for server in (serve, poll):
    threading.Thread(target=server, daemon=True).start()
fork = multiprocessing.get_context("fork")
WRITERS = {
    "thread": lambda *job: threading.Thread(target=write, args=job).start(),
    "daemon": lambda *job: threading.Thread(target=write, args=job, daemon=True).start(),
    "timer": lambda *job: threading.Timer(4 * job[1], write, job).start(),
    "executor": lambda *job: executor.submit(write, *job),
    "queue": lambda *job: requests.empty() and requests.put(job),
    "polling": lambda *job: wanted.append(job),
    "fork": lambda *job: fork.Process(target=write, args=job).start(),
    "program": lambda *job: subprocess.Popen(program(*job)),
    "detached": lambda *job: subprocess.run(["sh", "-c", '"$@" &', "sh", *program(*job)]),
}
chance = random.Random(int(sys.argv[1]))
first_steps = {kind: chance.randint(1, 3) for kind in WRITERS}
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
for step in itertools.count(1):
    optimizer.step()
    for kind, start in WRITERS.items():
        if step == first_steps[kind] or chance.random() < 0.2:
            start(f"{kind}-{step}.bin", chance.uniform(0, 0.8), chance.random() < 0.5)
    time.sleep(chance.uniform(0, 0.1))
