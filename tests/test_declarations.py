"""What follows from declaring each benchmark, setting and metric once."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import commbench
from commbench.analysis.summary import summarize_run
from commbench.core.case import case_settings
from commbench.core.registry import benchmarks
from commbench.core.settings import options_of
from commbench.reports.rows import summary_keys
from commbench.store.schema import SCHEMA

PACKAGE = Path(commbench.__file__).parent
FIXTURES = Path(__file__).parent / "fixtures"
GENERIC_LAYERS = ("core", "planning", "launch", "worker", "store", "analysis", "render")


def strings_and_names(path):
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)
        elif isinstance(node, ast.Attribute):
            yield node.attr


def test_generic_layers_name_no_benchmark():
    paths = [path for layer in GENERIC_LAYERS for path in (PACKAGE / layer).rglob("*.py")]
    # These two are also ordinary functions.
    names = benchmarks().keys() - {"barrier", "gather"}
    constants = {
        (path.name, node.value)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names and path.name != "collectives.py"
    }
    assert len(paths) > 50 and constants == set()


def test_only_the_device_modules_name_cuda():
    naming = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(re.search("cuda", text, re.IGNORECASE) for text in strings_and_names(path))
    }
    devices = {
        "core/device.py",
        "host/gpus.py",
        "worker/device.py",
        "jobs/hook/commbench_hook/device.py",
    }
    # Traces have their own names for events and for the profiler's options, and advice on a
    # job names CUDA graphs.
    of_traces = (
        "jobs/traces/",
        "jobs/rank_rows.py",
        "importers/other_formats.py",
        "diagnosis/kinds/starved_device.py",
        # These quote other programs' messages and flags.
        *("diagnosis/nccl_", "core/nccl_debug.py", "importers/job_logs.py"),
        *("jobs/hangs/stopped.py", "cli/nccl_tests_flags.py"),
    )
    assert {path for path in naming if not path.startswith(of_traces)} == devices


def test_every_setting_has_a_column_and_a_json_key():
    assert case_settings().keys() <= summary_keys().keys() & set(SCHEMA.names)


def test_compare_names_every_setting_and_the_schedule_that_differs():
    frame = commbench.compare(FIXTURES / "format-4-pipeline.parquet", across="schedule")
    settings = {name for one in benchmarks().values() for name in options_of(one.case)}
    assert len(settings) > 35 and settings <= set(frame.columns)
    assert list(frame["schedule"]) == ["1f1b", "interleaved"]
    assert list(frame["base_settings"]) == [
        {"schedule": "gpipe"},
        {"schedule": "gpipe", "interleave": 1},
    ]


@pytest.mark.parametrize("benchmark", ["ddp-step", "tune"])
@pytest.mark.parametrize(
    ("megabytes", "chunks"),
    [
        (25, "25M"),
        (0.5, "512K"),
        ("0,5,default", "0,5M,default"),
        ("1..16:x4,64K", "1M,4M,16M,64K"),
    ],
)
def test_bucket_cap_mb_is_chunks_in_mebibytes(benchmark, megabytes, chunks):
    plan = commbench.plan(benchmark, bucket_cap_mb=megabytes)
    assert plan.cases == commbench.plan(benchmark, chunks=chunks).cases


def test_a_row_has_no_attribute_of_another_benchmark():
    (run,) = commbench.load(FIXTURES / "format-1-allgather.parquet")
    row = summarize_run(run)[0]
    assert not (hasattr(row, "bubble") or hasattr(row.case, "tp") or hasattr(row.facts, "params"))
    assert (row.value("bubble"), row.value("world_size")) == (None, 3)
    with pytest.raises(KeyError):
        row.value("no_such_key")


def test_a_worker_loads_no_threaded_library_before_it_sets_its_affinity():
    code = "import sys, commbench.worker.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert "commbench.worker.affinity" in modules and not {"numpy", "torch"} & set(modules)


def test_no_modules_of_core_import_each_other_even_for_types():
    grimp = pytest.importorskip("grimp", reason="comes with the dev extra")
    graph = grimp.build_graph("commbench", cache_dir=None)
    modules = graph.find_children("commbench.core")
    imports = {one: graph.find_modules_directly_imported_by(one) for one in modules}
    # This raises an error on a cycle.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("commbench.core.case") < order.index("commbench.core.results")


def test_no_two_classes_have_one_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(one.name for tree in trees for one in tree.body if type(one) is ast.ClassDef)
    assert [name for name, count in names.items() if count > 1] == []
