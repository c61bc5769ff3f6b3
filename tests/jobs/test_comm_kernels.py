"""Which kernels count as communication."""

import random

import pytest

from commbench import UsageError
from job_rows import late_ranks, ms, rows, text
from made_up_programs import Comm, Compute, Host, traces_of

BOTH = (0, 1)


def with_kernel(name, ranks=2, under=(), late_ms=0):
    def program(rank, step):
        call = Comm("", 5, tuple(range(ranks)), under, kernel=name, is_described=False)
        return [Compute(10 + late_ms * (rank == 1)), call]

    return traces_of(program, ranks)


@pytest.mark.parametrize(
    ("name", "collective", "also_computes"),
    [
        ("void deep_ep::intranode::dispatch<8, 512>(int4*)", "alltoall", False),
        ("void dpsk::ep::internode::notify_dispatch<true>(int*)", "alltoall", False),
        ("void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(X*)", "allreduce", False),
        (
            "void (anonymous namespace)::one_shot_all_reduce_kernel<float>(float*)",
            "allreduce",
            False,
        ),
        (
            "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel<1>(P)",
            "allreduce",
            True,
        ),
        ("void userbuffers_fp16_sum_inplace_gpu_mc_rs<8>(int)", "reduce-scatter", False),
        ("on_device_all_to_all_v_kernel", "alltoall", False),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", "allgather", False),
        ("ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", "unknown", False),
    ],
)
def test_a_known_name_counts(job_of, name, collective, also_computes):
    job = job_of(with_kernel(name))
    assert ms(rows(job, "rank")[0], "compute", "comm", "exposed") == [10, 5, 5]
    assert [row["collective"] for row in rows(job, "collective")] == [collective]
    assert [row["also_computes"] for row in rows(job, "kernel")] == [also_computes]


@pytest.mark.parametrize(
    "name",
    [
        "triton_poi_fused_all_reduce_add_3",
        "void at::native::vectorized_gather_kernel<16, long>(char*)",
        "void cub::DeviceReduceKernel<AllReduceOp>(int)",
        "moe_combine_local_kernel",
    ],
)
def test_a_misleading_name_does_not_count_and_nothing_is_concluded(job_of, name):
    job = job_of(with_kernel(name))
    assert ms(rows(job, "rank")[0], "compute", "comm", "exposed") == [15, None, None]
    assert "recognized no communication" in text(job) and "healthy" not in text(job)
    assert "negligible" not in text(job)


def test_the_operator_that_launches_a_kernel_gives_its_size(job_of):
    job = job_of(with_kernel("lamport_v2", under=("mylib::all_reduce",))[:1])
    (call,), (kernel,) = rows(job, "collective"), rows(job, "kernel")
    assert (call["collective"], call["size_bytes"]) == ("allreduce", 4 * 2**20)
    assert kernel["evidence"] == "mylib::all_reduce launches it"


@pytest.mark.parametrize("ranks", [2, 4])
def test_an_unknown_kernel_that_ends_together_counts_and_shows_the_straggler(job_of, ranks):
    job = job_of(with_kernel("exchange_v9", ranks, late_ms=4))
    assert ms(rows(job, "rank")[0], "compute", "comm", "wait") == [10, 9, 4]
    assert "ends together" in rows(job, "kernel")[0]["evidence"]
    assert late_ranks(job) == {1: "compute"}


@pytest.mark.parametrize("slowdown", [1.0, 1.3])
@pytest.mark.parametrize("seed", range(3))
def test_unknown_compute_of_varying_length_does_not_count(job_of, slowdown, seed):
    lengths = random.Random(seed)

    def program(rank, step):
        experts = lengths.uniform(2, 6) if seed else 4
        return [
            Compute(experts * slowdown**rank, kernel="my_experts"),
            Comm("allreduce", 1, BOTH),
        ] * 3

    job = job_of(traces_of(program, 2, offsets_ms=(0, 7)))
    assert [row["kernel"] for row in rows(job, "kernel")] == ["ncclDevKernel_Generic"]


def test_a_user_can_name_a_kernel(job_of):
    traces = with_kernel("void acme::zip<4>(float*)")[:1]
    assert "The most costly unknown ones are acme::zip" in text(job_of(traces))
    assert ms(rows(job_of(traces, comm_kernels="acme::z"), "rank")[0], "comm") == [5]
    with pytest.raises(UsageError, match=r"--comm-kernels: .* is not a regular expression"):
        job_of(traces, comm_kernels="acme(")


def test_a_copy_to_another_gpu_counts(job_of):
    traces = with_kernel("Memcpy PtoP (Device -> Device)")
    for event in (one for trace in traces for one in trace["traceEvents"] if "PtoP" in one["name"]):
        event["cat"] = "gpu_memcpy"
    assert ms(rows(job_of(traces), "rank")[0], "compute", "comm") == [10, 5]


def test_gloo_calls_of_a_gpu_job_are_shown_apart(job_of):
    traces = traces_of(
        lambda rank, step: [Comm("allreduce", 1, BOTH), Compute(9), Host(5, "gloo:broadcast")], 2
    )
    job = job_of(traces)
    assert ms(rows(job, "rank")[0], "comm", "idle", "host_comm") == [1, 5, 5]
    assert [(row["on_host"], *ms(row, "comm")) for row in rows(job, "role")] == [
        (False, 1),
        (True, 5),
    ]


def test_a_costly_unknown_kernel_is_named_beside_known_communication(job_of):
    name = "std::enable_if<!(false), void>::type acme::exchange<a<b>, 2>(int)"
    job = job_of(
        traces_of(lambda *_: [Compute(8), Compute(1, kernel=name), Comm("allreduce", 1, BOTH)], 2)
    )
    assert "count as compute: acme::exchange (10%)" in text(job) and "healthy" not in text(job)
