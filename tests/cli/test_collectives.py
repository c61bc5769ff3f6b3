import csv
import io
import json
import os

import pytest

import commbench as api
from driving import QUICK, commbench, flat, in_ranks, needs_pacing, rows_of, suite_of

PUBLIC_KEYS = """
benchmark run_id label source backend device world_size hosts link dtype op algo mode statistic
size_bytes chunking chunk_bytes status reason samples time_s time_lo_s time_hi_s predicted_s
algbw_gb_s busbw_gb_s model params batch seq buckets compute_s comm_s exposed_s overlap
overlap_lo overlap_hi timeline_overlap in_place
"""

CALLS = {
    "allreduce": ["all_reduce"],
    "broadcast": ["broadcast"],
    "allgather": ["all_gather_single", "all_gather_into_tensor"],
    "reduce-scatter": ["reduce_scatter_single", "reduce_scatter_tensor"],
    "reduce": ["reduce"],
    "alltoall": ["all_to_all_single"],
}


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    # A module of the user's must not take the place of the real one in the ranks.
    (folder / "torch.py").write_text("raise SystemExit('the wrong torch')")
    env = {"NCCL_ALGO": "Ring", "NCCL_AUTH_TOKEN": "hush", "MY_PASSWORD": "hush"}
    done = commbench("allreduce", "--sizes", "1K..4K:x4", "--label", "first", cwd=folder, env=env)
    return done, folder / "results"


def test_output_is_clean_and_fits(default_run):
    done, _ = default_run
    assert "2 ranks on 1 host" in done.stdout and "backend gloo, interface lo" in done.stdout
    assert "left" in done.stderr and "Saved results/allreduce-" in done.stderr
    for text in (done.stdout, done.stderr):
        assert "\x1b" not in text and "\r" not in text and "warn" not in text.lower()
        assert max(map(len, text.splitlines())) <= 80


def test_show_prints_what_the_run_printed(default_run):
    done, results = default_run
    assert commbench("show", results).stdout == done.stdout


def test_default_sampling_gives_intervals_and_every_format_the_same_rows(default_run):
    _, results = default_run
    rows = rows_of("show", results)
    assert [(row["size_bytes"], row["chunk_bytes"]) for row in rows] == [
        *((1024, None), (4096, 256), (4096, 1024), (4096, None))
    ]
    for row in rows:
        assert set(PUBLIC_KEYS.split()) <= set(row)
        assert row["time_lo_s"] <= row["time_s"] <= row["time_hi_s"]
        assert (row["status"], row["label"], row["link"]) == ("ok", "first", "native")
    table = list(csv.DictReader(io.StringIO(commbench("show", results, "--format", "csv").stdout)))
    assert [float(row["time_s"]) for row in table] == [row["time_s"] for row in rows]
    assert commbench("show", results, "--format", "markdown").stdout.count("| allreduce |") == 4


@needs_pacing
def test_placement_and_allowed_variables_are_recorded(default_run):
    (run,) = api.load(default_run[1])
    assert {rank.scheduler for rank in run.ranks} == {"SCHED_BATCH"}
    if len(os.sched_getaffinity(0)) > 1:
        assert not set(run.ranks[0].cores) & set(run.ranks[1].cores)
    assert run.ranks[1].environment["NCCL_ALGO"] == "Ring"
    assert "hush" not in run.ranks[1].environment.values()


@pytest.mark.parametrize(
    ("image", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_plot_writes_and_lists_its_files(default_run, image, start):
    _, results = default_run
    done = commbench("plot", results, "--image", image)
    paths = [results / "plots" / f"{name}.{image}" for name in ("message-size", "chunk-size")]
    assert done.stdout.split() == list(map(str, paths))
    assert all(path.read_bytes().startswith(start) for path in paths)
    assert "commbench ddp-step" in flat(done.stderr)


def test_awkward_sizes_on_three_ranks(tmp_path):
    expected = [
        ({"name": "all_reduce", "dtype": "bf16", "op": "prod"}, [2, 1000, 300006], 4 / 3),
        ({"name": "broadcast", "dtype": "int8", "root": 2}, [1, 1001, 300007], 1),
        ({"name": "all-gather", "dtype": "float64"}, [24, 984, 300000], 2 / 3),
        ({"name": "reducescatter", "op": "max"}, [12, 996, 300000], 2 / 3),
        ({"name": "reduce", "op": "min", "root": 1}, [4, 1000, 300004], 1),
        ({"name": "all_to_all", "dtype": "fp16"}, [6, 996, 300006], 2 / 3),
        ({"name": "sendrecv", "dtype": "int64"}, [8, 1000, 300000], 1),
    ]
    sweep = {"sizes": "1,1001,300007", "chunks": "700,70001,none", "ranks": 3}
    suite = suite_of(tmp_path, *(table for table, *_ in expected), **sweep)
    done = commbench(
        "run", suite, "--no-pin", *QUICK, "--out", tmp_path / "out", "--format", "json"
    )
    all_rows = json.loads(done.stdout)
    assert len(all_rows) == 6 * len(expected)
    for index, (_, sizes, factor) in enumerate(expected):
        rows = all_rows[6 * index :][:6]
        assert [row["size_bytes"] for row in rows if row["chunking"] == "none"] == sizes
        for row in rows:
            assert (row["status"], row["samples"], row["time_lo_s"]) == ("ok", 2, None)
            algbw_gb_s = row["size_bytes"] / row["time_s"] / 1e9
            assert row["busbw_gb_s"] == pytest.approx(factor * algbw_gb_s)
    run = api.load(tmp_path / "out")[0]
    assert run.results[0].samples["time_s"].shape == (3, 2)
    assert "not pinned" in flat(done.stderr)
    assert "SCHED_BATCH" not in {rank.scheduler for rank in run.ranks}


def test_a_fault_in_the_library_is_wrong_and_exits_1(tmp_path):
    fault = f"""
        class Done:
            def wait(self):
                pass
        def faulty(real):
            def call(output, *rest, async_op=False, **more):
                work = real(output, *rest, async_op=async_op, **more)
                if async_op and dist.get_rank() == 1:
                    work.wait()
                    output[-1] += 1
                    return Done()
                return work
            return call
        for names in {list(CALLS.values())}:
            name = next(name for name in names if hasattr(dist, name))
            setattr(dist, name, faulty(getattr(dist, name)))

        exchange = dist.batch_isend_irecv
        def faulty_exchange(calls):
            for work in exchange(calls):
                work.wait()
            if len(calls[0].tensor) == 4096 and dist.get_rank() == 1:
                calls[0].tensor[-1] += 1
            return []
        dist.batch_isend_irecv = faulty_exchange
    """
    names = [name for name in CALLS if name != "reduce"]
    tables = ({"name": [*names, "sendrecv"]}, {"name": "reduce", "root": 1})
    suite = suite_of(tmp_path, *tables, sizes="64K", chunks="16K,none")
    words = ("run", suite, *QUICK, "--out", tmp_path / "out")
    rows = rows_of(*words, env=in_ranks(tmp_path, fault), code=1)
    assert len(rows) == 14
    for chunked, whole in zip(rows[::2], rows[1::2], strict=True):
        assert (chunked["status"], chunked["time_s"], whole["status"]) == ("wrong", None, "ok")
        assert chunked["reason"].startswith("rank 1: element")
    assert flat(commbench("show", tmp_path / "out").stdout).count("1 case gave a WRONG result") == 7


def test_a_barrier_that_holds_nobody_is_wrong(tmp_path):
    # Rank 1 is held back until rank 0 has looked, so that no load can hide the fault.
    fault = f"""
        import pathlib, time
        from commbench.benchmarks.barrier import workload as barrier_benchmark
        looked = pathlib.Path({str(tmp_path / "looked")!r})
        verify = barrier_benchmark.BarrierWorkloads._verify
        def watched(self):
            problem = verify(self)
            looked.touch()
            return problem
        def until_looked(seconds):
            while not looked.exists():
                time.sleep(0.01)
        barrier_benchmark.BarrierWorkloads._verify = watched
        barrier_benchmark.time = type("Time", (), dict(sleep=until_looked))
        dist.barrier = lambda group=None: None
    """
    words = ("barrier", *QUICK, "--out", tmp_path / "out")
    (row,) = rows_of(*words, env=in_ranks(tmp_path, fault), code=1)
    assert row["reason"] == "rank 0: left the barrier when only 1 of 2 ranks had arrived"


def test_timed_data_never_overflows(tmp_path):
    watch = """
        def watched(real):
            def call(tensor, **more):
                assert tensor.isfinite().all() and tensor.max() <= 2048, "the data grew"
                return real(tensor, **more)
            return call
        dist.all_reduce, dist.reduce = watched(dist.all_reduce), watched(dist.reduce)
    """
    table = {"name": ["allreduce", "reduce"], "overlap": [False, True], "link": "native"}
    suite = suite_of(
        tmp_path, table, sizes="4K", chunks="2K,none", dtype="fp16", mode="back-to-back"
    )
    words = ("run", suite, *QUICK, "--out", tmp_path / "out")
    rows = rows_of(*words, env=in_ranks(tmp_path, watch))
    assert [(row["status"], row["ops_per_sample"]) for row in rows] == [("ok", 20)] * 8


@needs_pacing
def test_overlap_holds_the_work_fixed_across_chunk_sizes(tmp_path):
    others = [name for name in (*CALLS, "sendrecv") if name != "allreduce"]
    tables = ({"name": others, "link": "native"}, {"name": "allreduce"})
    suite = suite_of(tmp_path, *tables, overlap=True, sizes="1000003", chunks="100K,none")
    rows = rows_of("run", suite, *QUICK, "--out", tmp_path / "out")
    assert [(row["link"], row["emulated"], row["status"]) for row in rows] == [
        *[("native", False, "ok")] * 14,
        *[("2.5gbit", True, "ok")] * 2,
    ]
    for chunked, whole in zip(rows[::2], rows[1::2], strict=True):
        assert chunked["compute_flop"] == whole["compute_flop"] > 0
    assert all(row["compute_s"] > 0 and row["comm_s"] > 0 and row["overlap"] for row in rows)


def test_a_rank_that_comes_late_is_named_and_kept_out_of_the_transfer(tmp_path):
    fault = """
        real = dist.barrier
        def dawdling(group=None):
            real(group)
            if dist.get_rank() == 1:
                __import__("time").sleep(0.2)
        dist.barrier = dawdling
    """
    tables = ({"name": "allreduce"}, {"name": "broadcast", "root": 1})
    suite = suite_of(tmp_path, *tables, sizes="1K", chunks="none", iters=8, warmup=0)
    words = ("run", suite, "--out", tmp_path / "out", "--format", "json")
    done = commbench(*words, env=in_ranks(tmp_path, fault))
    for row in json.loads(done.stdout):
        assert row["late_rank"] == 1 and row["late_s"] > 0.1 and row["skew_s"] > 0.1
        assert row["transfer_s"] < row["time_s"] - 0.1
    assert done.stderr.count("rank 1 arrived ") == 2
    assert "is consistently late in 1 of 1 case" in flat(done.stderr)


def test_a_sweep_over_ranks_is_drawn_as_scaling(tmp_path):
    words = (
        "allreduce",
        "--sizes",
        "1K",
        "--chunks",
        "none",
        "--ranks",
        "1,2",
        "--expect",
        "1gbit",
    )
    alone, pair = rows_of(*words, *QUICK, "--out", tmp_path)
    assert (alone["world_size"], alone["expect_share"], pair["world_size"]) == (1, None, 2)
    assert pair["expect_share"] == pytest.approx(8 * pair["busbw_gb_s"])
    assert tmp_path / "plots" / "scaling.png" in api.plot(tmp_path)
    shown = commbench("show", tmp_path, "--expect", "0.001GB/s").stdout
    assert f"{1000 * pair['busbw_gb_s']:.1%}" in shown and "as a percentage of 8mbit" in shown


def test_each_chunk_is_sent_as_soon_as_its_share_of_the_work_is_done(tmp_path):
    watch = f"""
        log = open({str(tmp_path / "log")!r} + str(os.getpid()), "w", buffering=1)
        def logged(call, letter):
            def wrapper(*arguments, **more):
                log.write(letter)
                log.flush()
                return call(*arguments, **more)
            return wrapper
        torch.mm, dist.all_reduce = logged(torch.mm, "m"), logged(dist.all_reduce, "S")
        dist.barrier = logged(dist.barrier, " ")
    """
    flop = 8 * 2 * 96**3
    words = ("allreduce", "--overlap", "--compute", f"{flop / 1e6}mflop", "--link", "native")
    sweep = ("--sizes", "64K", "--chunks", "16K", *QUICK, "--out", tmp_path / "out")
    (row,) = rows_of(*words, *sweep, env=in_ranks(tmp_path, watch))
    assert row["compute_flop"] == flop
    first_round = next(tmp_path.glob("log*")).read_text().split()[:3]
    assert sorted(first_round) == ["SSSS", "mmS" * 4, "m" * 8]


@needs_pacing
def test_an_emulated_link_is_never_faster_than_its_rate(tmp_path):
    # A bound that load cannot break. How close the link comes is for `make bench`.
    words = ("allreduce", "--sizes", "8M", "--chunks", "none", "--link", "400mbit,200mbit")
    rows = rows_of(*words, *QUICK, "--out", tmp_path)
    for row, rate_gb_s in zip(rows, (0.05, 0.025), strict=True):
        assert row["busbw_gb_s"] < 1.05 * rate_gb_s


def test_a_case_too_large_for_memory_is_skipped_by_all(tmp_path):
    rows = rows_of("allgather", "--sizes", "1K,100T", "--chunks", "none", *QUICK, "--out", tmp_path)
    assert [row["status"] for row in rows] == ["ok", "skipped"]
    assert "not enough memory" in rows[1]["reason"]


def test_an_allocation_that_fails_on_one_rank_is_skipped_by_all(tmp_path):
    fault = """
        real = torch.zeros
        def zeros(length, **more):
            return real(2**60 if length == 512 and dist.get_rank() == 1 else length, **more)
        torch.zeros = zeros
    """
    words = (
        "allreduce",
        "--sizes",
        "1K..4K",
        "--chunks",
        "none",
        *QUICK,
        "--out",
        tmp_path / "out",
    )
    rows = rows_of(*words, env=in_ranks(tmp_path, fault))
    assert [row["status"] for row in rows] == ["ok", "skipped", "ok"]
    assert rows[1]["reason"].startswith("rank 1: out of memory")
