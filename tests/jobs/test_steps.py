"""Where an imported job's steps begin and end."""

import pytest

import commbench
from job_rows import late_ranks, ms, rows, text
from made_up_programs import Comm, Compute, Host, traces_of
from made_up_traces import without

BOTH = (0, 1)


def ten_kernels(rank, step):
    return [*[Compute(1, "aten::mm")] * 9, Comm("allreduce", 1, BOTH)]


def test_kernels_from_before_the_trace_belong_to_no_step(job_of):
    traces = traces_of(ten_kernels, 2)
    first_end = next(e["ts"] + e["dur"] for e in traces[0]["traceEvents"] if "Step" in e["name"])
    job = job_of(without(traces, lambda e: e["cat"] != "kernel" and e["ts"] < first_end))
    (call,), row = rows(job, "collective"), rows(job, "rank")[0]
    assert (row["steps"], call["calls"], ms(row, "time", "compute")) == (3, 3, [10, 9])


@pytest.mark.parametrize(("kept_ms", "steps"), [(25, 2), (30, 3), (39.5, 4), (5, 1)])
def test_steps_after_the_profilers_buffer_filled_are_left_out(job_of, kept_ms, steps):
    traces = traces_of(ten_kernels, 2)
    end_us = traces[0]["traceEvents"][0]["ts"] + 1e3 * kept_ms
    job = job_of(
        without(traces, lambda e: e["cat"] in ("kernel", "cuda_runtime") and e["ts"] >= end_us)
    )
    row = rows(job, "rank")[0]
    assert (row["steps"], ms(row, "idle")) == (steps, [0])
    assert row["trace_gaps"] == {1: ("partial-step",), 4: ()}.get(steps, ("gpu-events-end",))


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ("step[EXTEND bs=2 toks=4096]", "step[DECODE bs=16]"),
        ("execute_context_1(888)_generation_0(0)", "execute_context_0(0)_generation_10(10)"),
        (
            "execute_9_context_1(sq9sk9)_generation_0(sq0)",
            "execute_4_context_0(sq0)_generation_4(sq4)",
        ),
    ],
)
def test_prefill_and_decode_are_kept_apart(jobs_of, prefill, decode):
    def program(rank, step):
        return [Compute(8 if step % 3 else 90), Comm("allreduce", 2 if step % 3 else 10, BOTH)]

    jobs = jobs_of(traces_of(program, 2, 6, mark=lambda step: decode if step % 3 else prefill))
    found = {
        row["step_kind"]: (row["steps"], *ms(row, "time", "comm"))
        for job in jobs
        for row in rows(job, "rank")
    }
    assert found == {"prefill": (2, 100, 10), "decode": (4, 10, 2)}
    frame = commbench.compare(jobs, jobs)
    assert sorted(frame[frame["scope"] == "rank"]["step_kind"]) == ["decode"] * 2 + ["prefill"] * 2


def test_a_servers_wait_for_requests_is_no_part_of_a_step(job_of):
    traces = traces_of(ten_kernels, 2, mark=lambda step: "step[DECODE bs=1]")
    for trace in traces:
        middle_us = trace["traceEvents"][0]["ts"] + 20e3
        for event in trace["traceEvents"]:
            event["ts"] += 5e6 * (event["ts"] >= middle_us)
    assert ms(rows(job_of(traces), "rank")[0], "time", "idle") == [10, 0]


def test_an_outlier_is_named_and_stays_in_the_means(job_of):
    job = job_of(traces_of(lambda rank, step: [Host(40 * (not step)), *ten_kernels(rank, step)], 2))
    row = rows(job, "rank")[0]
    assert (ms(row, "time"), row["outlier_steps"]) == ([20], [0])
    assert "A typical step takes 10.0 ms. Step 0 (50.0 ms) is an outlier" in text(job)
    assert "host" not in "".join(row["cause"] for row in rows(job, "cause"))


def test_the_host_is_not_blamed_for_a_kernel_that_it_had_launched(job_of):
    traces = traces_of(lambda rank, step: [Compute(1), Host(5 * rank), *ten_kernels(rank, step)], 2)
    assert late_ranks(job_of(traces)) == {1: "host"}
    launches = [one for one in traces[1]["traceEvents"] if one["cat"] == "cuda_runtime"]
    for launch in launches[1::11]:
        launch["ts"] -= 5500
    assert late_ranks(job_of(traces)) == {1: "device"}


def test_an_on_demand_trace_lists_its_ranks_as_text(job_of):
    traces = traces_of(ten_kernels, 2)
    for trace in traces:
        trace["distributedInfo"]["pg_config"][0]["ranks"] = "[0, 1]"
    assert job_of(traces).groups[0].members == BOTH
