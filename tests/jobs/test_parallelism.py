"""Roles, phases, and the difference between a transfer, a wait and a pipeline's bubble."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commbench
from job_rows import late_ranks, ms, rows, text
from made_up_programs import BACKWARD, Comm, Compute, Host, Wait, fsdp_layer, gpipe, traces_of

BOTH = (0, 1)


def tp_and_dp(late=None, late_steps=range(4)):
    def program(rank, step):
        tp, dp = (rank & 2, rank | 1), (rank & 1, rank | 2)
        return [
            Host(6 if rank == late and step in late_steps else 0),
            Compute(10),
            Comm("allreduce", 1, tp),
            Compute(20, BACKWARD),
            Comm("allreduce", 1, tp, (BACKWARD,)),
            Comm("allreduce", 4, dp, (BACKWARD,), elements=2**24),
        ]

    return program


def test_roles_follow_from_the_pattern_of_calls(job_of):
    found = rows(job_of(traces_of(tp_and_dp(), 4)), "role")
    assert {
        row["role"]: (row["calls_per_step"], *ms(row, "transfer", "wait")) for row in found
    } == {
        "dp": (1, 4, 0),
        "tp": (2, 2, 0),
    }
    assert found[0]["busbw_gb_s"] == pytest.approx(4 * 2**24 / 4e-3 / 1e9)


@pytest.mark.parametrize(
    ("description", "role"),
    [
        ("mesh_tp", "tp"),
        ("mesh_dp_shard_cp", "fsdp"),
        ("mesh_dp_replicate", "dp"),
        ("mesh_cp", "cp"),
        ("TENSOR_MODEL_PARALLEL_GROUP", "tp"),
        ("DATA_PARALLEL_GROUP_WITH_CP", "dp"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "ep"),
        ("EXPERT_DATA_PARALLEL_GROUP", "dp"),
        ("TENSOR_AND_DATA_PARALLEL_GROUP", None),
        ("default_pg", None),
    ],
)
def test_a_description_gives_the_role(job_of, description, role):
    traces = traces_of(
        lambda *_: [Compute(9), Comm("allreduce", 1, BOTH)], 2, descriptions={BOTH: description}
    )
    assert [row["role"] for row in rows(job_of(traces), "collective")] == [role]


def test_fsdps_calls_have_their_phase_and_module(job_of):
    found = rows(job_of(traces_of(lambda *_: fsdp_layer(BOTH), 2)), "collective")
    assert {(row["collective"], row["phase"], row["role"], row["modules"]) for row in found} == {
        ("allgather", "forward", "fsdp", ("layers.0",)),
        ("allgather", "backward", "fsdp", ("layers.0",)),
        ("reduce-scatter", "backward", "fsdp", ("layers.0",)),
    }


@settings(max_examples=12)
@given(
    late=st.integers(0, 3),
    on_time=st.sampled_from([None, 0, 1, 2, 3]),
    offsets_ms=st.lists(st.integers(-1500, 1500), min_size=4, max_size=4),
)
def test_a_wait_is_followed_across_groups(job_of, late, on_time, offsets_ms):
    program = tp_and_dp(late, {*range(4)} - {on_time})
    assert late_ranks(job_of(traces_of(program, 4, offsets_ms=offsets_ms))) == {late: "host"}


@settings(max_examples=12)
@given(stages=st.integers(2, 4), microbatches=st.sampled_from([1, 2, 4]), names_peers=st.booleans())
def test_a_bubble_is_no_communication(job_of, stages, microbatches, names_peers):
    ranks = tuple(range(stages))

    def program(rank, step):
        return [*gpipe(rank, ranks, microbatches, 40), Comm("allreduce", 0.1, ranks, elements=1)]

    traces = traces_of(program, stages, offsets_ms=range(0, 400, 100))
    for event in (one for trace in traces for one in trace["traceEvents"] if not names_peers):
        event["args"] |= {"Src Rank": None, "Dst Rank": None}
    job = job_of(traces)
    first = rows(job, "rank")[0]
    assert ms(first, "comm", "wait") == [round(0.1 + 0.2 * microbatches, 2), 0]
    assert ms(first, "bubble")[0] == pytest.approx(120 * (stages - 1) / microbatches, rel=0.06)
    assert not late_ranks(job)


def test_a_batched_send_gets_its_size_from_the_records_before_it(job_of):
    traces = traces_of(lambda rank, step: gpipe(rank, BOTH, 2, 40), 2)
    for events in (trace["traceEvents"] for trace in traces):
        launches = {
            one["args"].get("correlation"): one for one in events if "Launch" in one["name"]
        }
        for kernel in [one for one in events if "Collective name" in one["args"]]:
            number = kernel["args"].pop("correlation")
            record = {"cat": "cpu_op", "name": "record_param_comms", "args": kernel["args"]}
            events.append(launches[number] | record | {"ts": launches[number]["ts"] - 3})
            kernel["args"] = {"correlation": number}
    (call,) = rows(job_of(traces), "collective")
    assert (call["role"], call["size_bytes"], ms(call, "transfer")) == ("pp", 4 * 2**20, [0.1])


def test_one_stages_trace_cannot_show_the_bubble(job_of):
    job = job_of(traces_of(lambda rank, step: gpipe(rank, BOTH, 2, 40), 2)[:1])
    assert rows(job, "rank")[0]["bubble_s"] is None
    assert "That includes the pipeline's bubble" in text(job)


def test_a_slow_replica_of_a_stage_is_a_straggler(job_of):
    def program(rank, step):
        stage = gpipe(rank % 2, (rank & 2, rank | 1), 4, 52 if rank == 3 else 40)
        return [*stage, Comm("allreduce", 1, (rank & 1, rank | 2))]

    assert late_ranks(job_of(traces_of(program, 4))) == {3: "compute"}


def test_a_ring_exchange_is_no_pipeline(job_of):
    def program(rank, step):
        peers = {"send": (rank + 1) % 3, "recv": (rank - 1) % 3}
        calls = [Comm(name, 2, (0, 1, 2), peer=peer, hidden=True) for name, peer in peers.items()]
        return [*calls, Compute(1), Wait] * 2

    job = job_of(traces_of(program, 3))
    assert rows(job, "rank")[0]["bubble_s"] is rows(job, "role")[0]["role"] is None
    assert ms(rows(job, "rank")[0], "comm", "exposed") == [4, 2]


def test_the_timeline_names_roles_and_phases_and_shows_any_step(job_of, tmp_path):
    job = job_of(traces_of(lambda rank, step: [Host(9 * (step == 2)), *fsdp_layer(BOTH)], 2))

    def drawn(step):
        return commbench.plot(job, tmp_path, "svg", step=step)[-1].read_text()

    assert all(one in drawn("slowest") for one in ("Step 2, the slowest", "FSDP AG", ">backward<"))
    assert "Step 3" in drawn(3)
    with pytest.raises(commbench.UsageError, match="has steps 0 to 3, not 9"):
        drawn(9)


def test_a_gloo_receive_that_is_awaited_late_is_no_long_transfer(job_of):
    """Rank 1 posts its second receive at once, and computes for 30 ms before it waits for it."""
    spans = {
        0: [("aten::mm", 0, 5), ("send", 5, 40), ("send", 7, 40), ("aten::mm", 7, 8)],
        1: [("recv", 0, 6), ("recv", 6, 37), ("aten::mm", 7, 37)],
    }

    def trace(rank):
        named = (
            (f"gloo:{name}" if "::" not in name else name, *times) for name, *times in spans[rank]
        )
        events = [
            {
                "ph": "X",
                "cat": "cpu_op",
                "name": name,
                "ts": 1e3 * start,
                "dur": 1e3 * (end - start),
            }
            for name, start, end in (("ProfilerStep#1", 0, 40), *named)
        ]
        about = {"rank": rank, "world_size": 2, "pg_config": [{"pg_name": "0", "ranks": BOTH}]}
        return {"distributedInfo": about, "host_name": "a", "traceEvents": events}

    (call,) = rows(job_of([trace(0), trace(1)]), "collective")
    assert ms(call, "transfer") == [1]


@pytest.mark.parametrize(
    ("name", "ranks", "link", "is_said"),
    [
        ("all_to_all", 4, "1gbit", True),
        ("all_to_all", 2, "1gbit", False),
        ("allreduce", 4, "1gbit", False),
        ("all_to_all", 4, "native", False),
    ],
)
def test_a_job_that_can_exceed_its_emulated_link_says_so(job_of, name, ranks, link, is_said):
    traces = traces_of(lambda rank, step: [Compute(5), Comm(name, 2, tuple(range(ranks)))], ranks)
    assert ("can exceed the rate" in text(replace(job_of(traces), link=link))) == is_said
