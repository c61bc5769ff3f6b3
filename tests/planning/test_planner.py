import shlex
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from commbench.core.collective import DTYPES, FLOAT8_TYPES
from commbench.core.collectives import COLLECTIVES
from commbench.core.errors import UsageError
from commbench.host.machine import Machine
from commbench.planning.planner import make_plan
from commbench.planning.requests import Request

M = 2**20
LINUX = Machine(
    cores=2, memory_bytes=2**34, gpus=0, torch_has_gpu=False, can_pace=True, can_pin=True
)
MAC = replace(LINUX, can_pace=False, can_pin=False)
ONE_GPU = replace(LINUX, cores=16, gpus=1, torch_has_gpu=True)
EIGHT_GPUS = replace(ONE_GPU, gpus=8)


def plan(benchmark="allreduce", machine=LINUX, **options):
    return make_plan(Request(benchmark, options), machine, inspect=None)


def links(made):
    return list(dict.fromkeys(case.link for case in made.cases))


def test_default_is_every_size_whole_then_chunks_of_the_largest():
    cases = plan(sizes="1M..256M").cases
    assert [c.size_bytes for c in cases if c.chunking == "none"] == [M << n for n in range(9)]
    chunked = [(c.size_bytes, c.chunk_bytes) for c in cases if c.chunking == "fixed"]
    assert chunked == [(256 * M, chunk) for chunk in (M // 4, M, 4 * M, 16 * M, 64 * M)]


def test_given_chunks_meet_every_size_they_fit():
    made = plan(sizes="1M..8M", chunks="2M,8M")
    assert [(c.size_bytes // M, c.chunk_bytes // M) for c in made.cases] == [
        *((2, 2), (4, 2), (8, 2), (8, 8))
    ]
    assert "1 MiB or less" in made.notes[0]


@given(
    st.sampled_from(list(COLLECTIVES)),
    st.sampled_from([name for name in DTYPES if name not in FLOAT8_TYPES]),
    st.integers(1, 9),
    st.lists(st.integers(1, 50_000), min_size=1, max_size=4),
    st.none() | st.integers(1, 5000),
)
def test_real_sizes_hold_whole_elements_and_lie_next_to_the_request(
    name, dtype, ranks, sizes, chunk
):
    assume(ranks > 1 or name != "sendrecv")
    parts = ranks if COLLECTIVES[name].sharded else 1
    unit = DTYPES[dtype].size_bytes * parts
    chunks = chunk and [chunk, "none"]
    cases = plan(name, dtype=dtype, ranks=ranks, sizes=sizes, chunks=chunks).cases
    assert len(set(cases)) == len(cases)
    for case in cases:
        assert case.size_bytes % unit == case.nominal_chunk_bytes % unit == 0
        assert 0 < case.nominal_chunk_bytes <= case.size_bytes
        assert case.requested_bytes in sizes
        assert abs(case.size_bytes - case.requested_bytes) < unit


@pytest.mark.parametrize("model", ["60m", "resnet152", "resnet50", "alexnet", "tiny"])
def test_default_caps_span_per_tensor_to_single_on_each_link(model):
    made = plan("ddp-step", replace(LINUX, cores=8), model=model)
    assert links(made) == ["native", "2.5gbit"]
    for group in made.groups:
        caps = [case.chunk_bytes for case in group.cases]
        assert 0 in caps and None in caps
        assert max(filter(None, caps)) > group.cases[0].size_bytes


def test_native_link_gets_all_caps_when_cores_are_spare():
    counts = [
        [len(group.cases) for group in plan("ddp-step", machine).groups]
        for machine in (LINUX, replace(LINUX, cores=8))
    ]
    assert counts == [[1, 6], [6, 6]]


def test_only_overlap_on_linux_cpus_defaults_to_an_emulated_link():
    assert links(plan(overlap=True)) == ["native", "2.5gbit"]
    for made in (
        plan(),
        plan("ddp-step", MAC),
        plan("ddp-step", EIGHT_GPUS),
        plan("ddp-step", ranks=1),
    ):
        assert links(made) == ["native"]


@pytest.mark.parametrize(("machine", "cause"), [(MAC, "Linux"), (EIGHT_GPUS, "NCCL")])
def test_a_link_that_cannot_be_paced_is_refused(machine, cause):
    with pytest.raises(UsageError, match=cause):
        plan(machine=machine, link="1gbit")


@pytest.mark.parametrize(
    ("machine", "options", "world"),
    [
        (LINUX, {}, ("gloo", "cpu", 2, True)),
        (MAC, {}, ("gloo", "cpu", 2, False)),
        (ONE_GPU, {}, ("gloo", "cpu", 2, True)),
        (ONE_GPU, {"ranks": 1}, ("nccl", "cuda", 1, False)),
        (ONE_GPU, {"device": "cuda"}, ("gloo", "cuda", 2, False)),
        (EIGHT_GPUS, {}, ("nccl", "cuda", 8, False)),
        (EIGHT_GPUS, {"device": "cpu"}, ("gloo", "cpu", 2, True)),
        (EIGHT_GPUS, {"backend": "gloo"}, ("gloo", "cpu", 2, True)),
        (replace(EIGHT_GPUS, torch_has_gpu=False), {}, ("gloo", "cpu", 2, True)),
    ],
)
def test_world_follows_the_machine(machine, options, world):
    made = plan(machine=machine, **options)
    assert (made.world.backend, made.world.device, made.world.world_size, made.world.pin) == world
    hinted = any("present but unused" in note for note in made.notes)
    assert hinted == (machine.gpus > 0 and made.world.device == "cpu")


def test_two_nccl_ranks_on_one_gpu_are_refused():
    with pytest.raises(UsageError, match="--ranks 1"):
        plan(machine=ONE_GPU, backend="nccl")


def test_a_cap_without_a_unit_gets_a_note():
    assert "write 25M" in plan("ddp-step", chunks="25").notes[0]


def test_the_recorded_command_repeats_the_options():
    command = plan(sizes=["1M", "2M"], pin=False, overlap=True, label="a b").command
    assert shlex.split(command) == [
        *("commbench", "allreduce", "--sizes", "1M,2M", "--no-pin", "--overlap", "--label", "a b")
    ]
