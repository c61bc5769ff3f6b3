"""The collectives' code on tensors that claim to be on a GPU, and so do not mix with others."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import commbench
from commbench.benchmarks.collectives.workload import CollectiveWorkloads
from commbench.worker.peers import Peers

H100_FLOP_S, H100_TRANSFER_S = 5e13, 2.8e-4


class WithoutDeviceGuards(TorchFunctionMode):
    """These methods first select the tensor's device, which a CPU build of torch cannot do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__ and isinstance(part := args[1], slice):
            return torch.ops.aten.slice(args[0], 0, part.start, part.stop, part.step or 1)
        if func is torch.Tensor.__getitem__ and isinstance(args[1], int):
            return torch.ops.aten.select(args[0], 0, args[1])
        return (torch.ops.aten.copy_ if func is torch.Tensor.copy_ else func)(*args, **kwargs or {})


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    with FakeTensorMode(allow_non_fake_inputs=True), WithoutDeviceGuards():
        yield Peers(1, 4, torch.device("cuda", 0), "nccl", None)
    dist.destroy_process_group()


def cases_of(benchmark, **options):
    return commbench.plan(benchmark, ranks=4, link="native", **options).cases


@pytest.mark.skipif(
    not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Meta"),
    reason="needs a torch whose collectives take fake tensors",
)
@pytest.mark.parametrize(
    "benchmark", ["allreduce", "broadcast", "allgather", "reduce-scatter", "reduce", "alltoall"]
)
def test_every_buffer_is_on_the_gpu(peers, benchmark):
    cases = cases_of(benchmark, sizes="1M", chunks="256K,none", overlap=True, compute="3gflop")
    for workload in CollectiveWorkloads(cases, peers).build(lambda action: 1.0):
        with FlopCounterMode(display=False) as counter:
            workload.full.run(None)
        assert counter.get_total_flops() == workload.facts.compute_flop == pytest.approx(3e9, 1e-3)


def test_each_of_many_chunks_gets_compute(peers, monkeypatch):
    work = f"{H100_FLOP_S * H100_TRANSFER_S / 1e9:g}gflop"
    cases = cases_of("allreduce", sizes="64M", chunks="64K", overlap=True, compute=work)
    (workload,) = CollectiveWorkloads(cases, peers).build(lambda action: 1.0)
    rows = []
    monkeypatch.setattr(torch, "mm", lambda left, right, out: rows.append(len(left)))
    workload.compute_only.run(None)
    assert len(rows) == 1024 and set(rows) == {6, 7}
