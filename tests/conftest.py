import gc
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import driving
from commbench import api
from commbench.benchmarks.strategies.spec import MIN_TORCH
from commbench.host.machine import probe_machine, torch_release

# Idle BLAS and OpenMP threads spin, which takes the cores from other tests.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# At the default thresholds, collections take a quarter of the time of importing torch.
gc.set_threshold(200_000, 50, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

IS_OLD_TORCH = torch_release() < MIN_TORCH
_TOO_OLD = re.compile(r"needs torch [0-9.]+ or later|which this torch lacks")
# They import what only the strategies need.
collect_ignore = ["benchmarks/test_accounting.py"] if IS_OLD_TORCH else []


def pytest_collection_modifyitems(items):
    """Runs the slow folders first, so that no process is left with a long file at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("cli", "without_gpu"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        machine = probe_machine()
        if not (machine.gpus and machine.torch_has_gpu):
            pytest.skip("needs a GPU, and a torch that is built for it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """On an old torch, a test is skipped if commbench refuses what it asks for that reason."""
    report = yield
    if report.failed and IS_OLD_TORCH and (refusal := _TOO_OLD.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, refusal[0])
    if not report.passed:
        # A module's fixture that fails would leave its plants for another test to check.
        driving.unchecked_plants.clear()
    return report


@pytest.fixture
def started():
    with driving.Started() as commands:
        yield commands


@pytest.fixture
def endless(started, tmp_path):
    return driving.Endless(tmp_path, started)


@pytest.fixture(autouse=True)
def plants_ran():
    yield
    while driving.unchecked_plants:
        driving.check_plant(driving.unchecked_plants.pop())


@dataclass
class Outcome:
    """One test's part of a shared launch."""

    rows: list
    runs: list
    # Its plant's `folder`.
    folder: Path
    # The output of the whole launch.
    stderr: str

    def shown(self, *words):
        return driving.commbench("show", *(run.path for run in self.runs), *words).stdout


@pytest.fixture(scope="module")
def shared_launch(request, tmp_path_factory):
    """Runs the tables of the module's `shared` tests as one suite, because ranks start slowly."""
    folder, tables, code = tmp_path_factory.mktemp("shared"), [], 0
    for item in request.session.items:
        mark = item.get_closest_marker("shared")
        is_skipped = any(skip.args[0] for skip in item.iter_markers("skipif"))
        if mark and item.module is request.module and not is_skipped:
            driving.write_plant(folder / item.name, mark.kwargs.get("plant", ""))
            tables += [table | {"label": item.name} for table in mark.args]
            code = max(code, mark.kwargs.get("code", 0))
    (folder / "reuse-ranks").touch()
    suite = driving.suite_of(folder, *tables, iters=2, warmup=0)
    words = ("run", suite, "--out", folder / "out", "--format", "json")
    done = driving.commbench(*words, env=driving.planting_from(folder), code=code)
    return json.loads(done.stdout), api.load(folder / "out"), folder, done.stderr


@pytest.fixture
def outcome(request, shared_launch):
    """For a test marked `shared(*tables, plant=..., code=...)`: see `driving.in_ranks`."""
    (rows, runs, folder, stderr), name = shared_launch, request.node.name
    driving.check_plant(folder / name)
    own_rows = [row for row in rows if row["label"] == name]
    return Outcome(own_rows, [run for run in runs if run.label == name], folder / name, stderr)
