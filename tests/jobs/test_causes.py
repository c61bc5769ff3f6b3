"""Each cause's predicted saving is compared with the made-up program that has the fix."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commbench
from commbench.jobs.buckets import _cost_curve
from commbench.jobs.record import Call
from commbench.jobs.simulation.model import step_model
from job_rows import ms, rows, savings_ms, text
from made_up_programs import (
    BACKWARD,
    LOADER,
    OPTIMIZER,
    Comm,
    Compute,
    Host,
    Wait,
    fsdp_layer,
    gpipe,
    step_ms,
    traces_of,
)

BOTH = (0, 1)
DDP_FORWARD = "DistributedDataParallel.forward"
IN_HOOK = ("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad",)
UPDATE = Compute(2, OPTIMIZER)


def ddp_pass(work=1.0, syncs=True):
    reduce = [Comm("allreduce", 6, BOTH, IN_HOOK)] if syncs else []
    return [Compute(10 * work, DDP_FORWARD), Compute(20 * work, BACKWARD), *reduce]


def ddp(*before, after=(), work=1.0):
    return [*before, *ddp_pass(work), *after, UPDATE]


def experts(rank, share):
    splits = {
        "In split size": str([100 - share, share]),
        "Out split size": str([share if rank else 100 - share] * 2),
    }
    exchange = Comm("all_to_allv", share / 50, BOTH, args=splits)
    own_ms = (share if rank else 100 - share) / 2.5
    return [
        Compute(5, "aten::topk"),
        exchange,
        Compute(own_ms),
        Comm("allreduce", 1, BOTH, elements=1),
    ]


def two_stages(rank, microbatches, works_ms):
    return [*gpipe(rank, BOTH, microbatches, works_ms[rank]), Comm("barrier", 0.01, BOTH)]


def scalars(count):
    return [Comm("allreduce", 1, BOTH, elements=1)] * count


def accumulated(each, fixed):
    return [one for last in (False, False, True) for one in each(last or not fixed)]


# For each cause, a program that takes the rank, the step, and whether the mistake is fixed.
PLANTED = {
    "late-rank": lambda r, s, fixed: ddp(Host(0 if fixed else 9 * r)),
    "uneven-work": lambda r, s, fixed: ddp(work=2 if fixed else 1 + 2 * ((r + s) % 2)),
    "uneven-work in host code": lambda r, s, fixed: ddp(Host(0 if fixed else 9 * ((r + s) % 2))),
    "garbage-collection": lambda r, s, fixed: ddp(
        Host(30 if r == s % 2 and not fixed else 0, "commbench::garbage collection")
    ),
    "periodic-stall": lambda r, s, fixed: ddp(
        Host(200 if (r, s % 4, fixed) == (0, 2, False) else 0)
    ),
    "data-loader": lambda r, s, fixed: ddp(Host(0 if fixed else 15, LOADER)),
    "host-bound": lambda r, s, fixed: ddp(after=[Host(0 if fixed else 15)]),
    "pipeline-bubble": lambda r, s, fixed: two_stages(r, 4 if fixed else 2, (40, 40)),
    "stage-imbalance": lambda r, s, fixed: two_stages(r, 8, (40, 40) if fixed else (20, 60)),
    "expert-imbalance": lambda r, s, fixed: experts(r, 50 if fixed else 90),
    "accumulation-syncs": lambda r, s, fixed: [
        *accumulated(lambda on: ddp_pass(syncs=on), fixed),
        UPDATE,
    ],
    "accumulation-syncs under FSDP": lambda r, s, fixed: [
        *fsdp_layer(BOTH, reshard=False, reduces=not fixed),
        *fsdp_layer(BOTH, reshard=False, gathers=not fixed),
        UPDATE,
    ],
    "buffer-broadcast": lambda r, s, fixed: ddp(
        *([] if fixed else [Comm("broadcast", 8, BOTH, (DDP_FORWARD,))])
    ),
    "resharding": lambda r, s, fixed: fsdp_layer(BOTH, reshard=not fixed),
    "reduce-precision": lambda r, s, fixed: fsdp_layer(BOTH, False, reduce_ms=5 if fixed else 10),
    "small-collectives": lambda r, s, fixed: ddp(after=scalars(1 if fixed else 12)),
    "blocking-collectives": lambda r, s, fixed: [
        Compute(10),
        *([Comm("allreduce", 12, BOTH, hidden=True)] if fixed else []),
        Compute(20, BACKWARD),
        Wait if fixed else Comm("allreduce", 12, BOTH),
        UPDATE,
    ],
}


@pytest.mark.parametrize("name", PLANTED)
def test_the_first_cause_is_the_planted_one_and_saves_what_its_fix_does(job_of, name):
    broken, fixed = (
        traces_of(lambda rank, step, on=on: PLANTED[name](rank, step, on), 2, steps=8)
        for on in (False, True)
    )
    cause, saving_ms = next(
        one for one in savings_ms(job_of(broken)).items() if one[0] != "network"
    )
    assert cause == name.split()[0]
    assert saving_ms == pytest.approx(step_ms(broken) - step_ms(fixed), rel=0.02)


def test_a_healthy_job_is_told_so(job_of):
    job = job_of(traces_of(lambda *_: ddp(), 2))
    assert savings_ms(job) == {"network": 3} and "The job looks healthy" in text(job)
    assert "A step takes 38.0 ms. Communication adds 6.00 ms to it (16%), in DP transfers." in text(
        job
    )


def test_a_remedy_says_what_it_costs_everywhere(job_of):
    job = job_of(traces_of(lambda *_: fsdp_layer(BOTH), 2))
    costs = {
        row["cause"]: (row["extra_memory_bytes"], row["changes_numerics"])
        for row in rows(job, "cause")
    }
    assert costs == {
        "network": (0, False),
        "resharding": (4 * 2**20, False),
        "reduce-precision": (0, True),
    }
    found = commbench.diagnose(job)
    assert (
        list(found["kind"])
        == list(savings_ms(job))
        == ["network", "resharding", "reduce-precision"]
    )
    assert "needs 4 MiB more memory per rank" in text(job) and "4 MiB more" in found["remedy"][1]


def test_two_models_are_not_gradient_accumulation(job_of):
    job = job_of(traces_of(lambda *_: [*ddp(), *ddp()], 2))
    assert list(savings_ms(job)) == ["network"]


operations = st.lists(
    st.tuples(
        st.lists(st.integers(1, 9), min_size=4, max_size=4),
        st.integers(1, 12),
        st.sampled_from(["all", "pairs", "across"]),
        st.booleans(),
    ),
    min_size=1,
    max_size=5,
)


@settings(max_examples=30)
@given(operations, st.lists(st.integers(-900, 900), min_size=4, max_size=4))
def test_a_faster_network_is_predicted_exactly_for_any_program(job_of, found, offsets_ms):
    def traces(speed, offsets_ms=()):
        def program(rank, step):
            groups = {
                "all": (0, 1, 2, 3),
                "pairs": (rank & 2, rank | 1),
                "across": (rank & 1, rank | 2),
            }
            for works_ms, call_ms, group, is_hidden in found:
                yield Comm("allreduce", call_ms / speed, groups[group], hidden=is_hidden)
                # Off the grid, so that no call ends just as a kernel does.
                yield from (Compute(works_ms[rank] + 0.13), Wait)
            yield Comm("barrier", 1 / speed, groups["all"])

        return traces_of(program, 4, steps=2, offsets_ms=offsets_ms)

    job = job_of(traces(1, offsets_ms))
    assert step_model(job).error < 1e-6
    assert savings_ms(job)["network"] == pytest.approx(
        step_ms(traces(1)) - step_ms(traces(2)), abs=0.011
    )


def test_one_ranks_trace_gives_only_an_upper_bound(job_of):
    job = job_of(traces_of(lambda rank, step: ddp(Host(10 * rank)), 2)[:1])
    (network,) = rows(job, "cause")
    assert ms(network, "saving", "most_saving") == [None, 8] and "healthy" not in text(job)


def test_calls_in_contradictory_order_give_no_prediction(job_of):
    def program(rank, step):
        return [Compute(90), *(Comm("allreduce", 1, BOTH, elements=n) for n in (10, 20))]

    traces = traces_of(program, 2)
    for args in (one["args"] for one in traces[1]["traceEvents"] if "In msg nelems" in one["args"]):
        args["In msg nelems"] = 30 - args["In msg nelems"]
    job = job_of(traces)
    assert savings_ms(job) == {"network": None} and "cannot reproduce the recorded step" in text(
        job
    )


def test_the_steps_that_were_not_traced_show_a_rare_stall(job_of):
    job = job_of(traces_of(lambda *_: ddp(), 2))
    later_s = tuple(2.038 if step % 20 == 0 else 0.038 for step in range(100))
    assert savings_ms(replace(job, later_s=later_s))["periodic-stall"] == 100


def test_the_profilers_overhead_is_neither_idle_time_nor_the_hosts_fault(job_of):
    job = job_of(traces_of(lambda *_: ddp(after=[Host(12)]), 2))
    job = replace(job, untraced_s=(0.038,) * 4)
    assert ms(rows(job, "rank")[0], "time", "unprofiled", "overhead", "idle") == [50, 38, 12, 0]
    assert list(savings_ms(job)) == ["network"] and "38.0 ms, and 50.0 ms under the" in text(job)


def test_compare_and_report_say_what_changed(job_of, tmp_path):
    base, new = (
        job_of(traces_of(lambda *_, on=on: fsdp_layer(BOTH, on), 2)) for on in (True, False)
    )
    frame = commbench.compare(base, new)
    (role,) = frame[frame["scope"] == "role"].to_dict("records")
    assert (role["role"], role["base_calls_per_step"], role["new_calls_per_step"]) == ("fsdp", 3, 2)
    assert ms(role, "base_transfer", "new_transfer") == [10, 7]
    page = commbench.report([replace(base, run_id="a"), new], tmp_path).read_text()
    assert "side by side" in page and "FSDP all-gathers" in page


def test_the_launches_of_a_profile_are_pooled(job_of):
    def series(name, *extra_ms):
        jobs = (job_of(traces_of(lambda *_, n=n: ddp(after=[Host(n)]), 2)) for n in extra_ms)
        return [replace(one, series=name, source="measured") for one in jobs]

    def verdicts(base, new):
        frame = commbench.compare(base, new).query("scope == 'rank'")
        assert set(frame["base_launches"]) == {3}
        return set(frame["verdict"])

    assert verdicts(series("a", 0, 0.1, 0.2), series("b", 8, 8.1, 8.2)) == {"slower"}
    assert verdicts(series("a", 0, 9, 18), series("b", 8, 17, 26)) == {"unclear"}


def test_a_host_that_runs_ahead_limits_what_a_faster_network_saves(job_of):
    traces = traces_of(lambda *_: [*ddp(), Compute(1)], 2)
    for events in (trace["traceEvents"] for trace in traces):
        for mark in [one for one in events if one["name"].startswith("ProfilerStep")]:
            # The host launches the whole step at once, and then loads data until it is nearly over.
            own = (one for one in events if 0 <= one["ts"] - mark["ts"] < mark["dur"])
            for event in (one for one in own if one["cat"] in ("cpu_op", "cuda_runtime")):
                event["ts"] = mark["ts"] + (event["ts"] - mark["ts"]) // 500
            events.append(mark | {"name": LOADER, "dur": 38_500})
    job = job_of(traces)
    assert savings_ms(job)["network"] == pytest.approx(0.5, abs=0.02)
    assert "The hosts' own work then limits the saving" in text(job)


def test_one_slow_replica_is_no_stage_imbalance(job_of):
    def program(rank, step):
        stage = gpipe(rank % 2, (rank & 2, rank | 1), 8, 60 if rank == 3 else 40)
        return [*stage, Comm("barrier", 0.1, (0, 1, 2, 3))]

    found = savings_ms(job_of(traces_of(program, 4)))
    assert "late-rank" in found and "stage-imbalance" not in found


def test_passes_inside_an_optimizers_closure_are_still_passes(job_of):
    traces = traces_of(lambda *_: [*ddp_pass(), *ddp_pass(), Compute(2, "aten::add_")], 2)
    for events in (trace["traceEvents"] for trace in traces):
        marks = [one for one in events if one["name"].startswith("ProfilerStep")]
        events += [mark | {"name": OPTIMIZER} for mark in marks]
    job = job_of(traces)
    assert savings_ms(job)["accumulation-syncs"] == 6
    assert [row["phase"] for row in rows(job, "collective")] == ["backward"]


def test_gradients_that_are_zeroed_between_passes_are_not_accumulated(job_of):
    zeroing = Host(0.1, "Optimizer.zero_grad#SAM.zero_grad")
    assert list(savings_ms(job_of(traces_of(lambda *_: [*ddp_pass(), zeroing, *ddp()], 2)))) == [
        "network"
    ]


def test_a_call_that_is_dropped_takes_its_copies_with_it(job_of):
    job = job_of(traces_of(lambda rank, step: fsdp_layer(BOTH, reshard=True), 2))
    records = {
        rank: replace(one, calls=tuple(replace(call, packing_s=1e-3) for call in one.calls))
        for rank, one in job.records.items()
    }
    saving_ms = savings_ms(replace(job, records=records))["resharding"]
    assert saving_ms == pytest.approx(savings_ms(job)["resharding"] + 1, abs=0.02)


def test_one_delayed_bucket_is_not_a_high_latency():
    times_s = {2**17: 0.0104, 3 * 2**17: 0.015, 3 * 2**17 + 1: 0.015, 2**19: 0.02}
    calls = [Call(0, time_s, 0, 0, 0, "allreduce", "float32", n) for n, time_s in times_s.items()]
    assert _cost_curve([calls], {}, 1e-4).times_s[0] == pytest.approx(1e-4)


@pytest.mark.parametrize(("small_site", "saved_ms"), [("a.py:1", 12 + 6), ("a.py:2", 12)])
def test_changing_a_blocking_call_also_changes_the_small_calls_of_its_line(
    job_of, small_site, saved_ms
):
    calls = [Comm("allreduce", 12, BOTH), *[Comm("allreduce", 2, BOTH, elements=4)] * 3]
    job = job_of(traces_of(lambda r, s: [Compute(10), Compute(20, BACKWARD), *calls, UPDATE], 2))

    def with_site(call):
        return replace(call, call_site=small_site if call.elements == 4 else "a.py:1")

    records = {
        rank: replace(one, calls=tuple(map(with_site, one.calls)))
        for rank, one in job.records.items()
    }
    found = savings_ms(replace(job, records=records))
    assert found["blocking-collectives"] == pytest.approx(saved_ms, abs=0.3)
