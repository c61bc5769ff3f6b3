"""The transformer under tensor, pipeline and data parallelism, as in Megatron-LM."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from commbench.benchmarks.strategies.strategy import EndPhase, Losses, Strategy, device_mesh
from commbench.benchmarks.strategies.workload import run_strategy
from commbench.benchmarks.three_d.spec import INTERLEAVED, ThreeDCase
from commbench.worker.models import loss_of, random_batch
from commbench.worker.models.decoder import Decoder
from commbench.worker.models.layers import recompute
from commbench.worker.models.trainable import Trainable, autocast
from commbench.worker.peers import Peers

SEQUENCE = Shard(1)


class Part(nn.Module):
    """One stage's layers, under the names that they have in the whole decoder."""

    def __init__(
        self, whole: Decoder, index: int, stages: int, case: ThreeDCase, tp: DeviceMesh
    ) -> None:
        super().__init__()
        self._case, self._tp = case, tp
        self.is_first, self.is_last = index == 0, index == stages - 1
        if self.is_first:
            self.tokens, self.positions = whole.tokens, whole.positions
        layers = len(whole.blocks)
        start, end = (layers * edge // stages for edge in (index, index + 1))
        if stages > layers:
            # The embeddings get their own stage, and if necessary so does the output layer.
            start, end = max(index - 1, 0), index
        self.blocks = whole.blocks[start:end]
        if self.is_last:
            self.norm, self.output = whole.norm, whole.output

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        with autocast(hidden.device.type, self._case.precision):
            if self.is_first:
                places = torch.arange(hidden.shape[1], device=hidden.device)
                hidden = self.tokens(hidden) + self.positions(places)
                if self._case.sequence_parallel:
                    everywhere = DTensor.from_local(hidden, self._tp, [Replicate()])
                    hidden = everywhere.redistribute(placements=[SEQUENCE]).to_local()
            result: torch.Tensor = self.blocks(hidden)
            if self.is_last:
                result = self.output(self.norm(result)).float()
        return result

    def split_tensors(self) -> None:
        """Each pair of matrices is split by columns, then by rows: one all-reduce per pair."""
        between = SEQUENCE if self._case.sequence_parallel else Replicate()
        plan: dict[str, Any] = {
            "blocks.*.qkv": ColwiseParallel(input_layouts=between),
            "blocks.*.attention_out": RowwiseParallel(output_layouts=between),
            "blocks.*.mlp_in": ColwiseParallel(input_layouts=between),
            "blocks.*.mlp_out": RowwiseParallel(output_layouts=between),
        }
        if self.is_first:
            plan["tokens"] = RowwiseParallel(input_layouts=Replicate())
        if self.is_last:
            plan["output"] = ColwiseParallel(input_layouts=between)
        if self._case.sequence_parallel:
            norms = ["blocks.*.attention_norm", "blocks.*.mlp_norm", *["norm"] * self.is_last]
            plan |= {name: SequenceParallel(use_local_output=True) for name in norms}
        present = {key: way for key, way in plan.items() if self.blocks or "*" not in key}
        parallelize_module(self, self._tp, present)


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
        whole = self.load_unsharded(case, peers).model
        assert isinstance(whole, Decoder)
        count = pp * (case.interleave or 1)
        self._stages: list[_MarkedStage] = []
        weights: dict[str, nn.Parameter] = {}
        for index in range(mesh.get_local_rank("pp"), count, pp):
            part = Part(whole, index, count, case, self._tp)
            examples = self._examples(whole, part)
            if tp > 1:
                part.split_tensors()
            if case.recompute == "full":
                recompute(part.blocks.children())
            if dp > 1:
                # Gathering again for each microbatch would cost more than a stage's weights.
                for module in (*part.blocks.children(), part):
                    fully_shard(module, mesh=mesh["dp"], reshard_after_forward=False)
            weights |= dict(part.named_parameters())
            # With example tensors, the stages need not exchange their shapes as pickles.
            self._stages.append(
                _MarkedStage(
                    part, index, count, peers.device, *examples, group=mesh.get_group("pp")
                )
            )
        self.train(weights)
        self._schedule = self._scheduled()
        replica = self.replica_of(case, peers)
        batch = random_batch(case.model, case.batch, case.seq, replica)
        self._inputs, self._targets = (tensor.to(peers.device) for tensor in batch)

    @classmethod
    def replica_of(cls, case: ThreeDCase, peers: Peers) -> int:
        return peers.rank // case.tp % case.replicas(peers.size)

    @classmethod
    def plain_losses(cls, case: ThreeDCase, peers: Peers, whole: Trainable) -> Losses:
        """A pipeline's whole batch need not fit on one device."""
        batch = random_batch(case.model, case.batch, case.seq, cls.replica_of(case, peers))
        parts = (tensor.to(peers.device).chunk(case.microbatches) for tensor in batch)
        for inputs, targets in zip(*parts, strict=True):
            part = replace(whole, args=(inputs,), loss_fn=partial(loss_of, targets=targets))
            yield part.loss(whole.model, case.precision) / case.microbatches

    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor | None:
        for stage in self._stages:
            stage.end_phase = end_phase
        losses: list[torch.Tensor] = []
        inputs = (self._inputs,) if self._stages[0].is_first else ()
        targets = self._targets if self._stages[-1].is_last else None
        with loss_parallel() if self._tp.size() > 1 else nullcontext():
            self._schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
        if self.case.sequence_parallel:
            self._sum_partial_gradients()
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
        if self._tp.size() > 1:
            # Each rank has a part of the vocabulary, and the logits are never gathered.
            logits = DTensor.from_local(logits, self._tp, [Shard(-1)])
        loss = loss_of(logits, targets)
        loss = loss.to_local() if isinstance(loss, DTensor) else loss
        self._stages[-1].end_phase("forward")
        return loss

    def _sum_partial_gradients(self) -> None:
        """Each rank's norms saw a part of the sequence. FSDP sums them itself, where it runs."""
        for weight in self._weights.values():
            if isinstance(weight, DTensor) and isinstance(weight.grad, DTensor):
                weight.grad = weight.grad.redistribute(placements=weight.placements)

    def _examples(self, whole: Decoder, part: Part) -> tuple[torch.Tensor, torch.Tensor]:
        """A microbatch as it enters the part, and as it leaves."""
        case, tp, device = self.case, self._tp.size(), self.peers.device
        samples, seq = case.batch // case.microbatches, case.seq or 1
        held = seq // tp if case.sequence_parallel else seq
        vocabulary, width = whole.shape.vocabulary, whole.shape.width

        def example(*shape: int) -> torch.Tensor:
            return torch.empty(samples, *shape, device=device, requires_grad=True)

        tokens = torch.zeros(samples, seq, dtype=torch.int64, device=device)
        return (
            tokens if part.is_first else example(held, width),
            example(seq, vocabulary // tp) if part.is_last else example(held, width),
        )


run = partial(run_strategy, ThreeD)
