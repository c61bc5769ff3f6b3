"""The simulated buckets against those of a real DistributedDataParallel."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import made_up
from commbench.benchmarks.ddp import training
from commbench.benchmarks.ddp.hooks import reduction
from commbench.benchmarks.ddp.spec import torch_has_uneven_caps
from commbench.benchmarks.ddp.workload import Wrapped
from commbench.tuning.buckets import bucket_layout, wire_messages
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers

MIB = 2**20
CASE = made_up.case("tune", 2**40, "", model="made up", precision="float32")


@pytest.fixture(scope="module")
def trainer_of():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        def make(model, case):
            made = Trainable(model, (torch.ones(1),), {}, lambda loss: loss, 1, None)
            patch.setattr(training, "load_trainable", lambda *arguments: made)
            return training.Trainer(case, Peers(0, 1, torch.device("cpu"), "gloo", None))

        yield make
        dist.destroy_process_group()


class Chain(torch.nn.Module):
    def __init__(self, weights, uses):
        super().__init__()
        self.weights, self.uses = torch.nn.ParameterList(weights), uses

    def forward(self, value):
        for index in self.uses:
            value = value + self.weights[index].flatten()[0].float()
        return value.sum()


@st.composite
def chains(draw, unit):
    """Tensors of mixed types, used in any order: some twice, some never, and some frozen."""
    lengths = draw(st.lists(st.integers(1, 40), min_size=1, max_size=12, unique=True))
    dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])
    kinds = st.sampled_from(draw(st.lists(dtypes, min_size=1, max_size=4)))
    weights = [
        torch.nn.Parameter(
            torch.zeros(length, unit, dtype=draw(kinds)),
            requires_grad=index == 0 or draw(st.integers(0, 5)) > 0,
        )
        for index, length in enumerate(lengths)
    ]
    extra = draw(st.lists(st.integers(0, len(weights) - 1), max_size=3))
    used = [index for index in range(len(weights)) if index == 0 or draw(st.integers(0, 9)) > 0]
    return Chain(weights, draw(st.permutations(used + extra)))


def caps(most):
    size = st.integers(0, most) | st.integers(0, most // 8).map(lambda eighths: 8 * eighths)
    uneven = st.lists(size, min_size=2, max_size=5).map(tuple)
    return size | st.just("none") | (uneven if torch_has_uneven_caps() else st.nothing())


def check_layout(trainer_of, model, cap, static_graph, find_unused):
    unused = any(w.requires_grad and n not in model.uses for n, w in enumerate(model.weights))
    find_unused = find_unused or (unused and not static_graph)
    case = replace(CASE, static_graph=static_graph, find_unused=find_unused)
    trainer = trainer_of(model, case)
    order = [one for (one,) in Wrapped(trainer, case.chunked(0), None, learn=False).buckets()]
    simulated = [
        [order[n] for n in bucket] for bucket in bucket_layout(order, cap, case.bucket_rule)
    ]
    assert simulated == Wrapped(trainer, case.chunked(cap), None, learn=False).buckets()


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=150)
@given(model=chains(unit=1), cap=caps(400), static_graph=st.booleans(), find_unused=st.booleans())
def test_any_cap_gives_pytorchs_buckets(trainer_of, model, cap, static_graph, find_unused):
    check_layout(trainer_of, model, cap, static_graph, find_unused)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=15)
@given(model=chains(unit=2**16), static_graph=st.booleans(), find_unused=st.booleans())
def test_the_default_gives_pytorchs_buckets(trainer_of, model, static_graph, find_unused):
    check_layout(trainer_of, model, "default", static_graph, find_unused)


@pytest.mark.parametrize("compress", ["fp16", "bf16", "powersgd", "powersgd:3"])
def test_the_messages_timed_alone_are_those_that_the_hook_sends(trainer_of, monkeypatch, compress):
    shapes = [(64, 32), (64,), (4, 4), (8, 3, 5, 5), (2, 90), (30, 30)]
    model = Chain([torch.nn.Parameter(torch.ones(shape)) for shape in shapes], range(len(shapes)))
    case = replace(CASE, compress=compress).chunked(3000)
    trainer = trainer_of(model, case)
    wrapped = Wrapped(trainer, case, reduction(compress, "gloo"), learn=False)
    sent, all_reduce = [], dist.all_reduce

    def watched(tensor, *arguments, **more):
        sent.append((tensor.numel(), str(tensor.dtype)))
        return all_reduce(tensor, *arguments, **more)

    monkeypatch.setattr(dist, "all_reduce", watched)
    trainer.step(wrapped.ddp)
    messages = [one for bucket in wrapped.buckets() for one in wire_messages(bucket, compress)]
    assert sent == [(one.elements, f"torch.{one.dtype}") for one in messages]


def test_each_caps_gradients_are_views_of_its_own_buckets_when_it_is_timed(trainer_of):
    case = replace(CASE, bucket_view=True)
    trainer = trainer_of(Chain([torch.nn.Parameter(torch.ones(n)) for n in (2, 3)], [0, 1]), case)
    both = [Wrapped(trainer, case.chunked(cap), None, learn=True) for cap in (0, "none")]
    for wrapped, buffers in zip(both, (2, 1), strict=True):
        action = wrapped.step()
        action.prepare()
        before = [weight.grad.untyped_storage().data_ptr() for weight in trainer.trained]
        action.run(None)
        assert [weight.grad.untyped_storage().data_ptr() for weight in trainer.trained] == before
        assert len(set(before)) == buffers
