import gzip
import json
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commbench
from commbench import UsageError
from commbench.diagnosis.findings import diagnose
from commbench.importers.traces import TRACES
from commbench.jobs.intervals import as_intervals, covered_s, shares_s, union
from commbench.jobs.intervals import without as subtracted
from commbench.jobs.timeline import timelines
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from driving import flat
from job_rows import rows, text
from made_up_traces import BUCKET_BYTES, job, merged, on_gloo, without, write


def ms(row, *keys):
    return [round(1e3 * row[f"{key}_s"], 6) for key in keys]


spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)).map(lambda t: (t[0], sum(t))))


@given(spans, spans)
def test_intervals_agree_with_sets_of_points(one, other):
    def points(pairs):
        return {point for start, end in pairs for point in range(int(start), int(end))}

    first, second = as_intervals(one), as_intervals(other)
    assert points(union(first, second)) == points(one) | points(other)
    assert points(subtracted(first, second)) == points(one) - points(other)
    assert list(covered_s(union(first), second)) == [len(points(one) & points([w])) for w in other]
    if one:
        open_at = [sum(start <= point < end for start, end in one) for point in range(40)]
        expected = [sum(1 / open_at[point] for point in range(*window)) for window in one]
        assert shares_s(first) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["new", "old"])
def test_a_healthy_job(job_of, form):
    run = job_of(job(ranks=4, form=form))
    for rank, row in enumerate(rows(run, "rank")):
        assert (row["rank"], row["steps"], row["world_size"], row["late_s"]) == (rank, 3, 4, None)
        assert ms(row, "time", "compute", "comm", "exposed", "idle", "loader") == [
            33,
            28,
            6,
            3,
            2,
            1,
        ]
        assert row["timeline_overlap"] == pytest.approx(0.5) and row["overlap"] is None
    (call,) = rows(run, "collective")
    assert (call["collective"], call["size_bytes"], call["calls"]) == ("allreduce", BUCKET_BYTES, 6)
    assert ms(call, "transfer", "wait") == [3, 0]
    assert call["busbw_gb_s"] == pytest.approx(1.5 * BUCKET_BYTES / 3e-3 / 1e9)
    assert not diagnose([run]).faults and run.ranks[0].device_name == "Made-up GPU"


@settings(max_examples=15)
@given(
    late=st.sets(st.integers(0, 3), min_size=1, max_size=2),
    late_ms=st.integers(3, 60),
    cause=st.sampled_from(["host", "data-loader", "compute"]),
    offsets_us=st.dictionaries(st.integers(0, 3), st.integers(-(10**10), 10**10)),
)
def test_stragglers_are_named_whatever_the_clocks_say(
    tmp_path_factory, late, late_ms, cause, offsets_us
):
    folder = tmp_path_factory.mktemp("late")
    traces = job(4, late=late, late_ms=late_ms, cause=cause, offsets_us=offsets_us)
    (run,) = commbench.import_logs(write(folder, traces), folder / "out")
    found = {
        row["rank"]: (*ms(row, "late"), row["late_cause"])
        for row in rows(run, "rank")
        if row["late_s"]
    }
    assert found == dict.fromkeys(late, (late_ms, cause))
    assert ms(rows(run, "collective")[0], "transfer") == [3]
    (finding,) = diagnose([run]).faults
    assert (finding.kind, finding.ranks, finding.fault) == ("late-rank", tuple(sorted(late)), True)
    assert "straggler" in flat("\n".join(run_lines(run)[3:14]))
    ends = [max(span.end_s for span in own) for own in timelines(run, 1, range(4))]
    assert ends == pytest.approx([(33 + late_ms) / 1e3] * 4)


def test_a_late_root_is_seen_in_its_broadcast(job_of):
    traces = job()
    for rank, trace in enumerate(traces):
        for step in [one for one in trace["traceEvents"] if one["cat"] == "user_annotation"]:
            if step["name"].startswith("ProfilerStep"):
                args = {"Collective name": "broadcast", "Group size": 2, "correlation": None}
                times = {"ts": step["ts"] + (0 if rank else 1900), "dur": 2000 if rank else 100}
                kernel = (
                    step | times | {"cat": "kernel", "name": "ncclDevKernel_Generic", "args": args}
                )
                number = int(step["ts"]) % 10**6 + 1000
                args["correlation"] = number
                launch = step | {"cat": "cuda_runtime", "dur": 1, "args": {"correlation": number}}
                trace["traceEvents"] += [kernel, launch]
    run = job_of(traces)
    assert [ms(row, "late") for row in rows(run, "rank") if row["late_rank"] == 0] == [[1.9]]
    (broadcast,) = (row for row in rows(run, "collective") if row["collective"] == "broadcast")
    assert broadcast["transfer_s"] is broadcast["busbw_gb_s"] is None


def test_each_process_group_is_matched_on_its_own(job_of):
    traces = [*job(), *job(late=[1])]
    for rank, trace in enumerate(traces):
        trace["distributedInfo"] |= {"rank": rank, "world_size": 4}
        for event in (one for one in trace["traceEvents"] if "Group size" in one["args"]):
            event["args"]["Process Group Ranks"] = "[2, 3]" if rank > 1 else "[0, 1]"
    found = {row["group_ranks"]: row for row in rows(job_of(traces), "collective")}
    assert ms(found[0, 1], "wait", "transfer") == [0, 3] and found[2, 3]["wait_s"] > 0.005
    assert found[2, 3]["busbw_gb_s"] == pytest.approx(BUCKET_BYTES / 3e-3 / 1e9)


@pytest.mark.parametrize("late", [(), (1,)])
def test_the_simulation_gives_the_jobs_own_step_and_other_caps(job_of, late):
    caps = rows(job_of(job(late=late)), "bucket")
    assert {(row["source"], row["time_s"]) for row in caps} == {("predicted", None)}
    (own,) = (row for row in caps if row["in_use"])
    single, extra = max(caps, key=lambda row: row["chunk_bytes"] or 0), 20 * len(late)
    assert (own["bucket_cap_mb"], own["bucket_bytes"]) == (2, (BUCKET_BYTES,) * 2)
    assert (own["predicted_s"], own["predicted_overlap"]) == pytest.approx(
        ((33 + extra) / 1e3, 0.5), 1e-3
    )
    assert single["predicted_s"] == pytest.approx((36 + extra) / 1e3, 1e-3)
    assert single["predicted_overlap"] == pytest.approx(0, abs=1e-9)


def test_a_better_bucket_size_is_advice(job_of):
    (finding,) = (one for one in diagnose([job_of(job())]).findings if one.kind == "bucket-size")
    assert not finding.fault and finding.saving_s == pytest.approx(0.05 * 0.033, rel=0.1)


def test_one_rank_cannot_tell_the_transfer_from_the_wait(job_of):
    run = job_of(job(late=[1])[:1])
    (call,) = rows(run, "collective")
    assert call["transfer_s"] is call["wait_s"] is call["busbw_gb_s"] is None
    assert "cannot be told apart" in text(run) and "1 of 2 ranks" in text(run)


def test_some_ranks_keep_their_numbers(job_of):
    run = job_of(job(ranks=8, late=[5])[2::3])
    assert [(row["rank"], row["world_size"]) for row in rows(run, "rank")] == [(2, 8), (5, 8)]
    assert diagnose([run]).faults[0].ranks == (5,) and "lower bound" in text(run)


@pytest.mark.parametrize(
    ("form", "dropped", "option"),
    [
        ("bare", "nothing", "record_shapes=True"),
        ("new", "ProfilerStep", "profiler with a schedule"),
        ("new", "cpu_op user_annotation", "ProfilerActivity.CPU"),
        ("new", "ncclKernel_SendRecv(x)", "no NCCL kernel ran"),
    ],
)
def test_what_a_trace_lacks_is_said(job_of, form, dropped, option):
    def is_dropped(event):
        return bool({event["cat"], event["name"].partition("#")[0]} & set(dropped.split()))

    run = job_of(without(job(form=form), is_dropped))
    assert option in text(run)
    assert rows(run, "rank")[0]["total_compute_s"] == pytest.approx(0.084)


def test_every_container_gives_the_same_run(tmp_path):
    traces, out = job(late=[1]), tmp_path / "out"
    plain = write(tmp_path / "plain", traces)
    (plain / "config.json").write_text('{"layers": 2}')
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "packed", traces, "{}.pt.trace.json.gz"), "job")
    hosts = [write(tmp_path / f"host-{rank}", [one]) for rank, one in enumerate(traces)]
    for path in hosts[0].iterdir():
        path.write_text(path.read_text(), "utf-16")
    write(tmp_path / "merged", [merged(traces)], "all.json")
    for paths in (plain, tmp_path / "all.tar.gz", hosts, tmp_path / "merged", [plain, *hosts]):
        (run,) = commbench.import_logs(paths, out)
        assert ms(rows(run, "rank")[1], "late") == [20]
    assert len(list(out.iterdir())) == 1


def test_two_jobs_stay_apart_and_can_be_compared(tmp_path):
    write(tmp_path / "traces" / "before", job())
    write(tmp_path / "traces" / "after", job(late=[1], late_ms=200))
    after, before = commbench.import_logs(tmp_path / "traces", tmp_path / "out")
    frame = commbench.compare(before, after)
    steps = frame[frame["scope"] == "rank"]
    assert list(steps["rank"]) == [0, 1] and set(steps["verdict"]) == {"slower"}
    assert np.allclose(steps["ratio"], 233 / 33)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:5000], "cut short"),
        (lambda data: gzip.compress(data)[:600], "cut short"),
        (lambda data: data.replace(b'"dur": 4000', b'"dur": "x"'), "damaged"),
        (lambda data: data.replace(b'"rank": 0', b'"rank": 2'), "not one of the job's"),
        (lambda data: data.replace(b'"kernel"', b'"other"'), "ProfilerActivity.CUDA"),
        (lambda data: b'{"traceEvents": []}', "a PyTorch profiler trace"),
        (lambda data: gzip.compress(data + b" " * 2**23), "limit of 5 MiB per trace"),
    ],
)
def test_a_bad_trace_is_refused_by_name(tmp_path, monkeypatch, change, cause):
    monkeypatch.setitem(vars(TRACES), "max_bytes", 5 * 2**20)
    (tmp_path / "bad.json").write_bytes(change(json.dumps(job()[0]).encode()))
    with pytest.raises(UsageError, match=rf"bad\.json: .*{cause}"):
        commbench.import_logs(tmp_path / "bad.json", tmp_path / "out")


odd = st.sampled_from(
    [None, -1, 0, 1e300, 10**30, "", "x", [], [[-1]], {}, True, 0.5, "NaN", "inf"]
)


@given(st.data())
def test_an_odd_value_is_refused_or_still_shows(tmp_path_factory, data):
    traces, folder = (
        job(steps=2, form=data.draw(st.sampled_from(["new", "old"]))),
        tmp_path_factory.mktemp("odd"),
    )
    event = data.draw(st.sampled_from([*traces[0]["traceEvents"], traces[0]["distributedInfo"]]))
    target = data.draw(st.sampled_from([event, event.get("args") or event]))
    target[data.draw(st.sampled_from(sorted(target)))] = data.draw(odd)
    try:
        commbench.import_logs(write(folder, traces), folder / "out")
    except UsageError as error:
        assert "rank-" in f"{error} {error.details}"
    else:
        for run in commbench.load(folder / "out"):
            assert text(run) and json.dumps(summary_rows([run]), allow_nan=False)


def test_a_job_is_plotted_and_reported(job_of, tmp_path):
    run = job_of(job(late=[1]), label="<b>$x$")
    paths = commbench.plot(run, image="svg")
    assert [path.stem for path in paths] == ["job-causes", "job-timeline", "overlap"]
    assert "20.0 ms late" in paths[1].read_text() and "(predicted)" in paths[2].read_text()
    page = commbench.report(run).read_text()
    assert "Rank 1 is the straggler" in page and "<b>$x$" not in page


def test_calls_that_never_met_are_not_matched(job_of):
    """Each rank's trace has lost another of the first step's two kernels."""
    traces = job()
    for rank, trace in enumerate(traces):
        kernels = [one for one in trace["traceEvents"] if one["name"].startswith("ncclKernel")]
        kernels[1 - rank]["dur"] = 1000 + 1000 * rank
        trace["traceEvents"].remove(kernels[rank])
    (call,) = rows(job_of(traces), "collective")
    assert ms(call, "time", "wait", "transfer") == [3, 0, 3]


def test_a_rank_whose_profiler_started_later_is_not_a_straggler(job_of):
    traces = job(steps=1, late=[1])
    for event in traces[1]["traceEvents"]:
        if event["name"].startswith(("ProfilerStep", "enumerate")):
            event["ts"] += 20_000
            event["dur"] -= 20_000 if event["name"].startswith("ProfilerStep") else 0
    run = job_of(traces)
    assert not any(row["late_s"] for row in rows(run, "rank"))
    assert "Trace more steps" in text(run) and "lack of memory" not in text(run)


@pytest.mark.parametrize(("steps", "whole_steps", "buckets"), [(3, 2, 2), (1, 1, None)])
def test_a_call_that_the_profiler_left_unfinished(job_of, steps, whole_steps, buckets):
    traces = on_gloo(job(steps=steps))
    last = [one for one in traces[0]["traceEvents"] if one["name"] == "gloo:all_reduce"][-1]
    last |= {"dur": 0, "args": {}}
    run = job_of(traces)
    assert {(row["steps"], row["buckets"]) for row in rows(run, "rank")} == {(whole_steps, buckets)}
    assert "times per step" not in text(run)
    if buckets:
        (call,) = rows(run, "collective")
        assert (call["calls"], ms(call, "transfer")) == (4, [3])


def test_a_trace_gives_the_versions_of_cuda_and_its_driver(job_of):
    stated = {"cuda_runtime_version": 12060, "cuda_driver_version": 13000}
    (rank, _) = job_of([one | stated for one in job()]).ranks
    assert rank.versions == {"cuda": "12.6", "cuda-driver": "13.0"}
