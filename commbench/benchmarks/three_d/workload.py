"""A decoder under tensor, pipeline and data parallelism, as in Megatron-LM."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from commbench.benchmarks.strategies.strategy import EndPhase, Losses, Strategy, device_mesh
from commbench.benchmarks.strategies.workload import run_strategy
from commbench.benchmarks.three_d.parts import BuiltInPart, HuggingFacePart, Part
from commbench.benchmarks.three_d.spec import INTERLEAVED, ThreeDCase
from commbench.core.models import known_shape
from commbench.worker.models import loss_of
from commbench.worker.models.layers import recompute
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers


class _MarkedStage(pipelining.PipelineStage):
    """Ends a phase around each microbatch's work. The time between is idle."""

    end_phase: EndPhase

    def forward_one_chunk(self, microbatch: int, *more: Any, **keywords: Any) -> Any:  # type: ignore[override]
        self.end_phase("idle")
        output = super().forward_one_chunk(microbatch, *more, **keywords)
        self.end_phase(f"forward {microbatch} {self.stage_index}")
        return output

    def backward_one_chunk(self, microbatch: int, *more: Any, **keywords: Any) -> None:  # type: ignore[override]
        self.end_phase("idle")
        super().backward_one_chunk(microbatch, *more, **keywords)
        self.end_phase(f"backward {microbatch} {self.stage_index}")


class ThreeD(Strategy[ThreeDCase]):
    def __init__(self, case: ThreeDCase, peers: Peers) -> None:
        super().__init__(case, peers)
        tp, pp, dp = case.tp, case.pp, case.replicas(peers.size)
        # Tensor parallelism uses adjacent ranks, which share a host; the pipeline, the farthest.
        mesh = device_mesh(peers, pp=pp, dp=dp, tp=tp)
        self._tp, self.has_timeline = mesh["tp"], case.is_pipelined
        whole, kind = self.load_unsharded(case, peers), _kind_of(case)
        self._splits_logits = kind.splits_logits and tp > 1
        hidden_dtype = next(whole.model.parameters()).dtype
        self._tied: nn.Parameter | None = None
        count = pp * (case.interleave or 1)
        self._stages: list[_MarkedStage] = []
        weights: dict[str, nn.Parameter] = {}
        for index in range(mesh.get_local_rank("pp"), count, pp):
            part = kind(whole.model, index, count, case, self._tp)
            examples = self._examples(part, hidden_dtype)
            if tp > 1:
                part.split_tensors()
            if case.recompute == "full":
                recompute(part.own_layers())
            if dp > 1:
                # Gathering again for each microbatch would cost more than a stage's weights.
                for module in (*part.own_layers(), part):
                    fully_shard(module, mesh=mesh["dp"], reshard_after_forward=False)
            weights |= dict(part.weights())
            if (tied := part.tied_weight()) is not None and tied.requires_grad:
                self._tied = tied
            # With example tensors, the stages need not exchange their shapes as pickles.
            self._stages.append(
                _MarkedStage(
                    part, index, count, peers.device, *examples, group=mesh.get_group("pp")
                )
            )
        self.train(weights)
        self._schedule = self._scheduled()
        if any(peers.all_gather(self._tied is not None)):
            stages = torch.arange(peers.size).view(pp, -1)
            alone = stages[1:-1].reshape(-1, 1).tolist()
            self._end_stages = peers.new_group([*stages[[0, -1]].T.tolist(), *alone]).handle
        batch = kind.batch(case, whole, self.replica_of(case, peers))
        self._inputs, self._targets = (tensor.to(peers.device) for tensor in batch)

    @classmethod
    def replica_of(cls, case: ThreeDCase, peers: Peers) -> int:
        return peers.rank // case.tp % case.replicas(peers.size)

    @classmethod
    def load_unsharded(cls, case: ThreeDCase, peers: Peers) -> Trainable:
        whole = super().load_unsharded(case, peers)
        # A split model would drop other values than the whole one, so dropout is off.
        whole.model.eval()
        return whole

    @classmethod
    def plain_losses(cls, case: ThreeDCase, peers: Peers, whole: Trainable) -> Losses:
        """A pipeline's whole batch need not fit on one device."""
        batch = _kind_of(case).batch(case, whole, cls.replica_of(case, peers))
        parts = (tensor.to(peers.device).chunk(case.microbatches) for tensor in batch)
        for inputs, targets in zip(*parts, strict=True):
            part = _kind_of(case).microbatch(whole, inputs, targets)
            yield part.loss(whole.model, case.precision) / case.microbatches

    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor | None:
        for stage in self._stages:
            stage.end_phase = end_phase
        losses: list[torch.Tensor] = []
        inputs = (self._inputs,) if self._stages[0].is_first else ()
        targets = self._targets if self._stages[-1].is_last else None
        with loss_parallel() if self._splits_logits else nullcontext():
            self._schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
        if self._tp.size() > 1:
            self._sum_partial_gradients()
        if self._tied is not None:
            gradient = self._tied.grad
            own = gradient.to_local() if isinstance(gradient, DTensor) else gradient
            dist.all_reduce(own, group=self._end_stages)
        end_phase("reduce")
        return torch.stack(losses).detach().mean() if losses else None

    def _scheduled(self) -> Any:
        schedule: Callable[..., Any] = pipelining.ScheduleInterleaved1F1B
        stages: Any = self._stages
        if self.case.schedule != INTERLEAVED:
            is_gpipe = self.case.schedule == "gpipe"
            schedule = pipelining.ScheduleGPipe if is_gpipe else pipelining.Schedule1F1B
            (stages,) = self._stages
        return schedule(stages, self.case.microbatches, loss_fn=self._loss)

    def _loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self._splits_logits:
            # Each rank has a part of the vocabulary, and the logits are never gathered.
            logits = DTensor.from_local(logits, self._tp, [Shard(-1)])
        loss = loss_of(logits, targets)
        loss = loss.to_local() if isinstance(loss, DTensor) else loss
        self._stages[-1].end_phase("forward")
        return loss

    def _sum_partial_gradients(self) -> None:
        """Each rank's norms may have seen only some tokens or heads. FSDP sums those itself."""
        for weight in self._weights.values():
            if (
                isinstance(weight, DTensor)
                and isinstance(gradient := weight.grad, DTensor)
                and gradient.placements != weight.placements
            ):
                weight.grad = gradient.redistribute(placements=weight.placements)

    def _examples(self, part: Part, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """A microbatch as it enters the part, and as it leaves."""
        case, tp, device = self.case, self._tp.size(), self.peers.device
        samples, seq = case.batch // case.microbatches, case.seq or 1
        held = seq // tp if case.sequence_parallel else seq
        words = part.vocabulary // tp if self._splits_logits else part.vocabulary
        example = partial(torch.empty, samples, device=device, requires_grad=True)
        tokens = torch.zeros(samples, seq, dtype=torch.int64, device=device)
        return (
            tokens if part.is_first else example(held, part.width, dtype=dtype),
            example(seq, words) if part.is_last else example(held, part.width, dtype=dtype),
        )


def _kind_of(case: ThreeDCase) -> type[BuiltInPart | HuggingFacePart]:
    return BuiltInPart if known_shape(case.model) else HuggingFacePart


run = partial(run_strategy, ThreeD)
