import csv
import io
import os
import subprocess

import duckdb
import pytest

import commbench as api
from commbench.host import private_network
from commbench.host.machine import torch_release
from driving import COMMBENCH, TIMEOUT_S, commbench, flat, needs_pacing, rows_of, suite_of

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
    assert commbench("show", results, "--format", "markdown").stdout.count("| native |") == 4
    exported = default_run[1].parent / "summary.parquet"
    with exported.open("wb") as file:
        command = [*COMMBENCH, "show", results, "--format", "parquet"]
        subprocess.run(command, stdout=file, check=True, timeout=TIMEOUT_S)
    found = duckdb.read_parquet(str(exported)).select("chunking, time_s").fetchall()
    assert found == [(row["chunking"], row["time_s"]) for row in rows]


@needs_pacing
def test_placement_and_allowed_variables_are_recorded(default_run):
    (run,) = api.load(default_run[1])
    assert {rank.scheduler for rank in run.ranks} == {"SCHED_BATCH"}
    if len(os.sched_getaffinity(0)) > 1:
        assert not set(run.ranks[0].cores) & set(run.ranks[1].cores)
    assert run.ranks[1].environment["NCCL_ALGO"] == "Ring"
    assert "hush" not in run.ranks[1].environment.values()


def test_plot_writes_and_lists_its_files(default_run):
    _, results = default_run
    done = commbench("plot", results)
    paths = [results / "plots" / f"{name}.png" for name in ("message-size", "chunk-size")]
    assert done.stdout.split() == list(map(str, paths))
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in paths)
    assert "commbench ddp-step" in flat(done.stderr)


@pytest.mark.parametrize(("image", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_other_image_formats(default_run, tmp_path, image, start):
    paths = api.plot(default_run[1], tmp_path, image=image)
    assert len(paths) == 2 and all(path.read_bytes().startswith(start) for path in paths)


needs_every_reduction = pytest.mark.skipif(
    torch_release() < (2, 11), reason="an old Gloo has no avg, and its reduce-scatter always sums"
)
THREE_RANKS = {"ranks": 3, "pin": False}
# A table, the real sizes for 1, 1001 and 300007 bytes, and the bus factor.
AWKWARD = [
    ({"name": "all_reduce", "dtype": "bf16", "op": "prod"}, [2, 1000, 300006], 4 / 3),
    ({"name": "broadcast", "dtype": "int8", "root": 2}, [1, 1001, 300007], 1),
    ({"name": "all-gather", "dtype": "float64"}, [24, 984, 300000], 2 / 3),
    ({"name": "reducescatter", "op": "max"}, [12, 996, 300000], 2 / 3),
    ({"name": "reduce", "op": "min", "root": 1}, [4, 1000, 300004], 1),
    ({"name": "all_to_all", "dtype": "fp16"}, [6, 996, 300006], 2 / 3),
    ({"name": "sendrecv", "dtype": "int64"}, [8, 1000, 300000], 1),
]
SWEEPS = {"sizes": "1,1001", "chunks": "700,none"}, {"sizes": 300007, "chunks": "70001,none"}


@needs_every_reduction
@pytest.mark.shared(*(table | sweep | THREE_RANKS for table, *_ in AWKWARD for sweep in SWEEPS))
def test_awkward_sizes_on_three_ranks(outcome):
    assert len(outcome.rows) == 5 * len(AWKWARD)
    for index, (_, sizes, factor) in enumerate(AWKWARD):
        rows = outcome.rows[5 * index :][:5]
        assert [row["size_bytes"] for row in rows if row["chunking"] == "none"] == sizes
        for row in rows:
            assert (row["status"], row["samples"], row["time_lo_s"]) == ("ok", 2, None)
            algbw_gb_s = row["size_bytes"] / row["time_s"] / 1e9
            assert row["busbw_gb_s"] == pytest.approx(factor * algbw_gb_s)
    run = outcome.runs[0]
    assert run.results[0].samples["time_s"].shape == (3, 2)
    assert "not pinned" in flat(outcome.stderr)
    assert "SCHED_BATCH" not in {rank.scheduler for rank in run.ranks}


RING = {"algo": "native,ring", "sizes": "1,30007", "chunks": "7001,none"} | THREE_RANKS


@needs_every_reduction
@pytest.mark.shared(
    {"name": ["allreduce", "broadcast", "allgather", "reduce-scatter"], "op": "avg", "root": 2}
    | RING,
    {"name": "allreduce", "dtype": "int8"} | RING,
)
def test_the_ring_is_shown_next_to_the_native_algorithm_in_one_table(outcome):
    rows, text = outcome.rows, outcome.stderr
    assert [row["algo"] for row in rows] == 5 * ["native", "ring", *["native"] * 2, *["ring"] * 2]
    assert {row["status"] for row in rows} == {"ok"}
    assert text.count("\nalgo  ") == flat(text).count("the ring is") == 5


@pytest.mark.shared(
    *(
        {"name": name, "sizes": "64K", "chunks": "16K,none"}
        | ({"root": 1} if name == "reduce" else {})
        for name in (*CALLS, "sendrecv")
    ),
    code=1,
    plant=f"""
        def faulty(real, output, *rest, async_op=False, **more):
            work = real(output, *rest, async_op=async_op, **more)
            if async_op and dist.get_rank() == 1:
                work.wait()
                output[-1] += 1
                return type("Done", (), dict(wait=lambda: None))
            return work
        for names in {list(CALLS.values())}:
            around(dist, next(name for name in names if hasattr(dist, name)))(faulty)

        @around(dist, "batch_isend_irecv")
        def _(real, calls):
            for work in real(calls):
                work.wait()
            if len(calls[0].tensor) == 4096 and dist.get_rank() == 1:
                calls[0].tensor[-1] += 1
            return []
    """,
)
def test_a_fault_in_the_library_is_wrong_and_exits_1(outcome):
    rows = outcome.rows
    assert len(rows) == 14
    for chunked, whole in zip(rows[::2], rows[1::2], strict=True):
        assert (chunked["status"], chunked["time_s"], whole["status"]) == ("wrong", None, "ok")
        assert chunked["reason"].startswith("rank 1: element")
    assert {run.results[0].failure.ranks for run in outcome.runs} == {(1,)}
    assert flat(outcome.shown()).count("1 case gave a WRONG result") == 7


@pytest.mark.shared(
    {"name": "barrier"},
    code=1,
    # Rank 1 waits until rank 0 has checked, so that no load can hide the fault.
    plant="""
        from commbench.benchmarks.barrier import workload
        @around(workload.BarrierWorkloads, "_verify")
        def _(real, self):
            problem = real(self)
            (folder / "checked").touch()
            return problem
        @around(time, "sleep")
        def _(real, seconds):
            while not (folder / "checked").exists():
                real(0.01)
        around(dist, "barrier")(lambda real, group=None: None)
    """,
)
def test_a_barrier_that_holds_nobody_is_wrong(outcome):
    (row,) = outcome.rows
    assert row["reason"] == "rank 0: left the barrier when only 1 of 2 ranks had arrived"


@pytest.mark.shared(
    {"name": ["allreduce", "reduce"], "overlap": [False, True], "link": "native"}
    | {"sizes": "4K", "chunks": "2K,none", "dtype": "fp16", "mode": "back-to-back"},
    plant="""
        def watched(real, tensor, **more):
            if not (tensor.isfinite().all() and tensor.max() <= 2048):
                (folder / "grew").touch()
            return real(tensor, **more)
        around(dist, "all_reduce")(watched), around(dist, "reduce")(watched)
    """,
)
def test_timed_data_never_overflows(outcome):
    assert [(row["status"], row["ops_per_sample"]) for row in outcome.rows] == [("ok", 20)] * 8
    assert not (outcome.folder / "grew").exists()


LATE = {"sizes": "1K", "chunks": "none", "iters": 8}


@pytest.mark.shared(
    {"name": "allreduce", **LATE},
    {"name": "broadcast", "root": 1, **LATE},
    plant="""
        @around(dist, "barrier")
        def _(real, group=None):
            real(group)
            time.sleep(0.2 if dist.get_rank() == 1 else 0)
    """,
)
def test_a_straggler_is_named_and_kept_out_of_the_transfer_time(outcome):
    for row in outcome.rows:
        assert row["late_rank"] == 1 and row["late_s"] > 0.1 and row["skew_s"] > 0.1
        assert row["transfer_s"] < row["time_s"] - 0.1
    assert outcome.shown().count("rank 1 arrived ") == len(outcome.rows) == 2
    assert "is consistently late in 1 of 1 case" in flat(outcome.stderr)


@pytest.mark.shared(
    {"name": "allreduce", "sizes": "1K", "chunks": "none", "ranks": "1,2", "expect": "1gbit"}
)
def test_a_sweep_over_ranks_is_drawn_as_scaling(outcome, tmp_path):
    alone, pair = sorted(outcome.rows, key=lambda row: row["world_size"])
    assert (alone["world_size"], alone["expect_share"], pair["world_size"]) == (1, None, 2)
    assert pair["expect_share"] == pytest.approx(8 * pair["busbw_gb_s"])
    assert tmp_path / "scaling.png" in api.plot(outcome.runs, tmp_path)
    shown = outcome.shown("--expect", "0.001GB/s", "--verbose")
    assert f"{1000 * pair['busbw_gb_s']:.1%}" in shown and "as a percentage of 8mbit" in shown


EIGHT_PRODUCTS_FLOP = 8 * 2 * 96**3


@pytest.mark.shared(
    {"name": "allreduce", "overlap": True, "compute": f"{EIGHT_PRODUCTS_FLOP / 1e6}mflop"}
    | {"link": "native", "sizes": "64K", "chunks": "16K"},
    plant="""
        log = undo.enter_context((folder / f"log{dist.get_rank()}").open("w"))
        letters = (torch, "mm", "m"), (dist, "all_reduce", "S"), (dist, "barrier", " ")
        for owner, name, letter in letters:
            @around(owner, name)
            def _(real, *arguments, letter=letter, **more):
                log.write(letter)
                log.flush()
                return real(*arguments, **more)
    """,
)
def test_each_chunk_is_sent_as_soon_as_its_share_of_the_work_is_done(outcome):
    (row,) = outcome.rows
    assert row["compute_flop"] == EIGHT_PRODUCTS_FLOP
    first_round = (outcome.folder / "log0").read_text().split()[:3]
    assert sorted(first_round) == ["SSSS", "mmS" * 4, "m" * 8]


@pytest.mark.shared({"name": "allgather", "sizes": "1K,100T", "chunks": "none"})
def test_a_case_too_large_for_memory_is_skipped_by_all(outcome):
    assert [row["status"] for row in outcome.rows] == ["ok", "skipped"]
    assert "not enough memory" in outcome.rows[1]["reason"]


@pytest.mark.shared(
    {"name": "allreduce", "sizes": "1K..4K", "chunks": "none"},
    plant="""
        @around(torch, "zeros")
        def _(real, length, **more):
            return real(2**60 if length == 512 and dist.get_rank() == 1 else length, **more)
    """,
)
def test_an_allocation_that_fails_on_one_rank_is_skipped_by_all(outcome):
    assert [row["status"] for row in outcome.rows] == ["ok", "skipped", "ok"]
    assert outcome.rows[1]["reason"].startswith("rank 1: out of memory")


# Tests with an emulated link come last: after one, a native link needs new ranks.
OVERLAP = {"overlap": True, "sizes": "1000003", "chunks": "300K,none"}


@needs_pacing
@pytest.mark.shared(
    {"name": [name for name in (*CALLS, "sendrecv") if name != "allreduce"], "link": "native"}
    | OVERLAP,
    {"name": "allreduce"} | OVERLAP,
)
def test_overlap_holds_the_work_fixed_across_chunk_sizes(outcome):
    rows = outcome.rows
    assert [(row["link"], row["emulated"], row["status"]) for row in rows] == [
        *[("native", False, "ok")] * 14,
        *[("2.5gbit", True, "ok")] * 2,
    ]
    for chunked, whole in zip(rows[::2], rows[1::2], strict=True):
        assert chunked["compute_flop"] == whole["compute_flop"] > 0
    assert all(row["compute_s"] > 0 and row["comm_s"] > 0 and row["overlap"] for row in rows)


@needs_pacing
@pytest.mark.shared(
    {"name": "allreduce", "sizes": "8M", "chunks": "none", "link": "400mbit,200mbit"}
)
def test_an_emulated_link_is_never_faster_than_its_rate(outcome):
    # A bound that load cannot break. How close the link comes is for `make bench`.
    for row, rate_gb_s in zip(outcome.rows, (0.05, 0.025), strict=True):
        assert row["busbw_gb_s"] < 1.05 * rate_gb_s


@needs_pacing
def test_a_rank_shares_its_emulated_link_among_its_peers(tmp_path):
    tables = ({"name": name, "root": 1} for name in ("gather", "scatter"))
    shared = {"ranks": 3, "sizes": "3M", "chunks": "none", "link": "200mbit", "iters": 2}
    rows = rows_of(
        "run", suite_of(tmp_path, *tables, warmup=0, **shared), "--out", tmp_path / "out"
    )
    if obstacle := private_network.obstacle():
        assert all(row["status"] == "skipped" and obstacle in row["reason"] for row in rows)
        return
    # With a limit for each connection, they would reach twice the rate.
    assert [(row["status"], row["busbw_gb_s"] < 1.1 * 0.025) for row in rows] == [("ok", True)] * 2


@pytest.mark.shared(
    {"name": ["allreduce", "allgather"], "sizes": "1K", "chunks": "none", "mode": "back-to-back"}
    | {"iters": 8},
    plant="""
        from dataclasses import replace
        from commbench.benchmarks.collectives.workload import CollectiveWorkloads
        @around(CollectiveWorkloads, "__init__")
        def _(real, self, cases, *more):
            real(self, [replace(case, buffer_sets=3) for case in cases], *more)
        @around(dist, "all_reduce")
        def _(real, tensor, **more):
            (folder / f"buffer-{dist.get_rank()}-{tensor.data_ptr()}").touch()
            return real(tensor, **more)
        @around(dist, "barrier")
        def _(real, group=None):
            real(group)
            time.sleep(0.2 if dist.get_rank() == 1 else 0)
    """,
)
def test_calls_in_a_row_rotate_their_buffers_and_still_show_a_straggler(outcome):
    assert [(row["status"], row["late_rank"]) for row in outcome.rows] == [("ok", 1)] * 2
    assert len(list(outcome.folder.glob("buffer-0-*"))) == 3
