import csv
import io
import json
import os

import pytest

import commbench as api
from driving import QUICK, commbench, flat, in_ranks, needs_pacing, rows_of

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


@pytest.mark.parametrize(
    ("words", "sizes", "factor"),
    [
        (["all_reduce", "--dtype", "bf16", "--op", "prod"], [2, 1000, 300006], 4 / 3),
        (["broadcast", "--dtype", "int8", "--root", 2], [1, 1001, 300007], 1),
        (["all-gather", "--dtype", "float64", "--no-pin"], [24, 984, 300000], 2 / 3),
        (["reducescatter", "--op", "max", "--mode", "back-to-back"], [12, 996, 300000], 2 / 3),
    ],
)
def test_awkward_sizes_on_three_ranks(tmp_path, words, sizes, factor):
    sweep = ("--sizes", "1,1001,300007", "--chunks", "700,70001,none", "--ranks", 3)
    done = commbench(*words, *sweep, *QUICK, "--out", tmp_path, "--format", "json")
    rows = json.loads(done.stdout)
    assert [row["size_bytes"] for row in rows if row["chunking"] == "none"] == sizes
    assert len(rows) == 6
    for row in rows:
        assert (row["status"], row["samples"], row["time_lo_s"]) == ("ok", 2, None)
        assert row["busbw_gb_s"] == pytest.approx(factor * row["size_bytes"] / row["time_s"] / 1e9)
    (run,) = api.load(tmp_path)
    assert run.results[0].samples["time_s"].shape == (3, 2)
    if "--no-pin" in words:
        assert "not pinned" in flat(done.stderr)
        assert "SCHED_BATCH" not in {rank.scheduler for rank in run.ranks}


@pytest.mark.parametrize("benchmark", CALLS)
def test_a_fault_in_the_library_is_wrong_and_exits_1(tmp_path, benchmark):
    fault = f"""
        name = next(name for name in {CALLS[benchmark]} if hasattr(dist, name))
        real = getattr(dist, name)
        def faulty(output, *rest, async_op, **more):
            work = real(output, *rest, async_op=async_op, **more)
            if async_op and dist.get_rank() == 1:
                work.wait()
                output[-1] += 1
                return type("Done", (), dict(wait=lambda self: None))()
            return work
        setattr(dist, name, faulty)
    """
    words = (benchmark, "--sizes", "64K", "--chunks", "16K,none", *QUICK, "--out", tmp_path / "out")
    chunked, whole = rows_of(*words, env=in_ranks(tmp_path, fault), code=1)
    assert (chunked["status"], chunked["time_s"], whole["status"]) == ("wrong", None, "ok")
    assert chunked["reason"].startswith("rank 1: element")
    assert "1 case gave a WRONG result" in flat(commbench("show", tmp_path / "out").stdout)


@pytest.mark.parametrize("more", [[], ["--overlap", "--link", "native"]])
def test_timed_data_never_overflows(tmp_path, more):
    watch = """
        real = dist.all_reduce
        def watched(tensor, **more):
            assert tensor.isfinite().all() and tensor.max() <= 2048, "the data grew"
            return real(tensor, **more)
        dist.all_reduce = watched
    """
    words = ("allreduce", "--sizes", "4K", "--dtype", "fp16", "--mode", "back-to-back", *more)
    rows = rows_of(*words, "--iters", 3, "--out", tmp_path / "out", env=in_ranks(tmp_path, watch))
    assert {(row["status"], row["ops_per_sample"]) for row in rows} == {("ok", 20)}


@needs_pacing
@pytest.mark.parametrize("benchmark", CALLS)
def test_overlap_holds_the_work_fixed_across_chunk_sizes(tmp_path, benchmark):
    sweep = ("--overlap", "--sizes", "1000003", "--chunks", "100K,none")
    rows = rows_of(benchmark, *sweep, *QUICK, "--out", tmp_path)
    assert [(row["link"], row["emulated"], row["status"]) for row in rows] == [
        *[("native", False, "ok")] * 2,
        *[("2.5gbit", True, "ok")] * 2,
    ]
    for chunked, whole in (rows[:2], rows[2:]):
        assert chunked["compute_flop"] == whole["compute_flop"] > 0
    assert all(row["compute_s"] > 0 and row["comm_s"] > 0 and row["overlap"] for row in rows)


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
