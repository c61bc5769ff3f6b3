import re
import shlex
from importlib import metadata
from pathlib import Path

import pytest

from commbench import __version__
from commbench.core.models import BUILD_EXAMPLE
from driving import commbench, rows_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRACE_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def imported(done):
    lines = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    assert lines
    return {line.split("|")[-1].strip().split(".")[0] for line in lines}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("allreduce --sizes 1Q", "'1q' is not a size"),
        ("allreduce --sizes 0", "at least 1 byte"),
        ("allreduce --sizes 256M..1M", "backward"),
        ("allreduce --sizes 1..1G:+1", "limit is 1000"),
        ("allreduce --sizes 1M..900M:+1M --chunks 1M..900M:+1M", "limit is 1000"),
        ("allreduce --sizes 1G --chunks 4", "limit is 65536"),
        ("allreduce --sizes 1M --chunks 4M", "larger than the largest message"),
        ("allreduce --chunks default", "only ddp-step"),
        ("allreduce --dtype flaot32", "Did you mean float32?"),
        ("allreduce --dtype int8 --op avg", "floating-point"),
        ("allreduce --compute 5ms", "add --overlap"),
        ("allreduce --overlap --compute 5", "not an amount of work"),
        ("allreduce --sizes 32M --link 1mbit", "Raise --timeout"),
        ("allreduce --sizes 1G --link 1gbit --iters 100000", "the limit is 24"),
        ("ddp-step --link native --iters 1000000", "the limit is 24"),
        ("plot --out figure.pdf", "takes a folder"),
        ("allreduce --ranks 0", "--ranks must be between"),
        ("allreduce --iters 0", "--iters must be between"),
        ("allreduce --timeout nan", "--timeout must be between"),
        ("allreduce --backend nccl", "needs a GPU"),
        ("allreduce --format xml", "--format"),
        ("allreduce --out taken", "is a file"),
        ("allreduce --out taken/inner", "cannot write"),
        ("broadcast --root 2", "--root must be between 0 and 1"),
        ("ddp-step --model 60", "Did you mean 60m?"),
        ("ddp-step --chunks 1M --bucket-cap-mb 1", "not both"),
        ("ddp-step --seq 4096", "2,048"),
        ("ddp-step --model alexnet --seq 8", "takes images"),
        ("ddp-step --global-batch 3", "is not divisible"),
        ("ddp-step --precision int8", "--precision"),
        ("tune --model absent.py:build", "there is no file absent.py"),
        ("tune --model some.module:build --compress fp8", "--compress"),
        ("tune --model some.module:build --out taken", "is a file"),
        ("tune --static-graph maybe", "off, on"),
        ("plot --image gif", "--image"),
    ],
)
def test_bad_input_gets_one_message_before_anything_heavy(tmp_path, command, cause):
    (tmp_path / "taken").touch()
    done = commbench(*shlex.split(command), cwd=tmp_path, env=TRACE_IMPORTS, code=2)
    printed = done.stderr.replace(BUILD_EXAMPLE if "--model" in done.stderr else "", "")
    (message,) = [line for line in printed.splitlines() if not line.startswith("import time:")]
    assert cause in message
    assert not imported(done) & {"torch", "numpy", "pandas"}
    assert (done.stdout, [path.name for path in tmp_path.iterdir()]) == ("", ["taken"])


@pytest.mark.parametrize("command", ["show", "plot"])
def test_missing_results_are_an_error(tmp_path, command):
    assert "no such file or folder" in commbench(command, tmp_path / "nowhere", code=2).stderr
    assert "No results in" in commbench(command, tmp_path, code=2).stderr


def test_help_is_light_and_hides_the_peers_spellings():
    done = commbench("--help", env=TRACE_IMPORTS)
    assert not imported(done) & {"torch", "numpy", "pandas", "matplotlib", "pydantic"}
    assert "reduce-scatter" in done.stdout and "all_reduce" not in done.stdout


def test_reading_never_imports_torch(tmp_path):
    for words in (("show", FIXTURES), ("plot", FIXTURES, "--out", tmp_path)):
        assert "torch" not in imported(commbench(*words, env=TRACE_IMPORTS))


def test_dry_run_lists_cases_and_memory_and_starts_nothing(tmp_path):
    words = ("allgather", "--sizes", "4M", "--chunks", "1M,none", "--dry-run")
    assert commbench(*words, cwd=tmp_path).stdout.count("10 MiB") == 2
    rows = rows_of(*words, cwd=tmp_path)
    assert [(row["chunk_bytes"], row["memory_bytes"]) for row in rows] == [
        *((2**20, 10 * 2**20), (None, 10 * 2**20))
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["", "ddp-step", "run", "show", "compare", "predict"])
def test_help_shows_no_python_types(command):
    assert not re.search(r"<\w+(\[\w+\])?>", commbench(*command.split(), "--help").stdout)


def test_the_version_is_the_same_everywhere():
    assert commbench("--version").stdout == f"commbench {__version__}\n"
    assert __version__ == metadata.version("commbench")
