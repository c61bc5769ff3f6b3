"""MPI and JAX, on real ranks."""

import importlib.util
import shutil

import pytest

from commbench.core.backends import find_mpiexec
from commbench.core.collectives import COLLECTIVES
from driving import COMMBENCH, QUICK, commbench, flat, in_ranks, rows_of, statuses, suite_of

needs_mpi = pytest.mark.skipif(
    not (importlib.util.find_spec("mpi4py") and find_mpiexec()), reason="needs mpi4py and MPI"
)
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
RING_COLLECTIVES = [name for name, one in COLLECTIVES.items() if one.has_ring]
AWKWARD = {"sizes": "1,30007", "chunks": "7001,none", "ranks": 3}


@needs_mpi
def test_mpi_runs_every_collective_and_is_checked(tmp_path):
    fault = """
        from dataclasses import replace
        from commbench.worker.backends.mpi_backend import MpiBackend
        @around(MpiBackend, "call")
        def _(real, self, one, *rest):
            return real(self, replace(one, op="min") if one.op == "max" else one, *rest)
        dist.all_reduce = dist.broadcast = dist.barrier = dist.batch_isend_irecv = None
    """
    tables = (
        {"name": RING_COLLECTIVES, "algo": "native,ring", "root": 1},
        {"name": ["reduce", "alltoall", "sendrecv", "barrier"], "root": 2},
        {"name": "broadcast", "dtype": "bf16", "overlap": True},
        {"name": "allreduce", "op": "max"},
    )
    suite = suite_of(tmp_path, *tables, backend="mpi", **AWKWARD)
    words = ("run", suite, *QUICK, "--out", tmp_path / "out")
    rows = rows_of(*words, env=in_ranks(tmp_path, fault), code=1)
    assert [row["status"] for row in rows] == ["ok"] * 37 + ["wrong"] * 3
    assert {row["backend"] for row in rows} == {"mpi"}


@needs_mpi
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpi_under_mpirun_with_groups(started, tmp_path):
    words = ("reduce", "--backend", "mpi", "--sizes", "4K", "--chunks", "none", "--groups", 2)
    mpirun = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 4)
    started.start([*mpirun, *COMMBENCH, *words, *QUICK], cwd=tmp_path)
    (done,) = started.ended(seconds=110)
    assert done.returncode == 0 and "backend mpi (Open MPI" in flat(done.stdout), done.stderr
    assert statuses(tmp_path / "results") == [("ok", "complete")] * 2


@needs_mpi
def test_a_dead_mpi_rank_is_named_and_none_lives_on(started, endless, tmp_path):
    words = (*endless.words, "--backend", "mpi", "--out", tmp_path / "out")
    started.start([*COMMBENCH, *words], endless.env)
    endless.await_second_case(tmp_path / "out")
    max(started.workers(), key=lambda worker: worker.pid).kill()
    (done,) = started.ended()
    assert done.returncode == 3 and "Error: Rank 1 died while measuring" in done.stderr
    assert statuses(tmp_path / "out") == [("ok", "failed"), ("failed", "failed")]


@needs_jax
def test_jax_runs_across_processes_and_never_compiles_while_timed(tmp_path):
    watch = """
        import jax
        from commbench.worker.loop import TimingLoop
        compiled = []
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, seconds, **more: compiled.append(event) if "compile" in event else None
        )
        @around(TimingLoop, "time")
        def _(real, self, action):
            before = len(compiled)
            timing = real(self, action)
            assert 0 < before == len(compiled) and jax.process_count() == 3
            return timing
        dist.all_reduce = dist.all_to_all_single = dist.batch_isend_irecv = None
    """
    tables = (
        {"name": ["allreduce", "allgather", "reduce-scatter", "alltoall", "sendrecv"]},
        {"name": "allreduce", "dtype": ["bf16", "int64"], "op": "max"},
    )
    suite = suite_of(tmp_path, *tables, backend="jax", **AWKWARD)
    rows = rows_of("run", suite, *QUICK, "--out", tmp_path / "out", env=in_ranks(tmp_path, watch))
    assert [(row["backend"], row["status"]) for row in rows] == [("jax", "ok")] * 21


@pytest.mark.parametrize(("backend", "package"), [("mpi", "mpi4py"), ("jax", "jax")])
def test_a_missing_extra_gives_the_install_line(tmp_path, backend, package):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{package!r}] = None")
    done = commbench("allreduce", "--backend", backend, env={"PYTHONPATH": tmp_path}, code=2)
    assert f'pip install ".[{backend}]"' in done.stderr


@needs_mpi
@needs_jax
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("allreduce --backend mpi --op avg", "MPI has no average"),
        ("allreduce --backend mpi --dtype fp16", "MPI cannot reduce it"),
        ("allreduce --backend mpi --link 1gbit", "only Gloo's sockets can be rate-limited"),
        ("broadcast --backend jax", "XLA has no broadcast"),
        ("ddp-step --backend jax", "runs collectives only"),
        ("allreduce --algo ring --overlap", "cannot be used with --overlap"),
    ],
)
def test_what_a_backend_lacks_is_refused_before_ranks_start(tmp_path, words, cause):
    assert cause in commbench(*words.split(), cwd=tmp_path, code=2).stderr
