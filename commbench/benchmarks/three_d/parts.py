"""One pipeline stage's part of a decoder, and how tensor parallelism splits it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from commbench.benchmarks.three_d.spec import ThreeDCase
from commbench.worker.models import loss_of, plans, random_batch
from commbench.worker.models.trainable import Trainable, autocast

SEQUENCE = Shard(1)
_IGNORED_TARGET = -100


class Part(nn.Module, ABC):
    # Whether each tensor-parallel rank has only its part of the logits.
    splits_logits: bool
    # Of the hidden states and of the logits.
    width: int
    vocabulary: int

    def __init__(self, index: int, stages: int, case: ThreeDCase, tp: DeviceMesh) -> None:
        super().__init__()
        self._case, self._tp = case, tp
        self.is_first, self.is_last = index == 0, index == stages - 1

    @staticmethod
    @abstractmethod
    def batch(case: ThreeDCase, whole: Trainable, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A replica's tokens, and the target at each position."""

    @staticmethod
    @abstractmethod
    def microbatch(whole: Trainable, tokens: torch.Tensor, targets: torch.Tensor) -> Trainable:
        """The unsplit model with a part of that batch."""

    @abstractmethod
    def own_layers(self) -> list[nn.Module]: ...

    @abstractmethod
    def split_tensors(self) -> None: ...

    def weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the names that they have in the whole decoder."""
        return self.named_parameters()

    def tied_weight(self) -> nn.Parameter | None:
        """The one of which both the first and the last stage have a copy."""
        return None


class BuiltInPart(Part):
    """As in Megatron-LM."""

    splits_logits = True

    def __init__(self, whole: Any, index: int, stages: int, *more: Any) -> None:
        super().__init__(index, stages, *more)
        self.width, self.vocabulary = whole.shape.width, whole.shape.vocabulary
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

    @staticmethod
    def batch(case: ThreeDCase, whole: Trainable, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        return random_batch(case.model, case.batch, case.seq, seed)

    @staticmethod
    def microbatch(whole: Trainable, tokens: torch.Tensor, targets: torch.Tensor) -> Trainable:
        return replace(whole, args=(tokens,), loss_fn=partial(loss_of, targets=targets))

    def own_layers(self) -> list[nn.Module]:
        return list(self.blocks.children())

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


class _Elsewhere(nn.Module):
    """Takes the place of a module that another stage has."""

    # If set, it is returned in place of the module's input.
    received: torch.Tensor | None = None

    def forward(self, hidden: torch.Tensor, *more: Any, **keywords: Any) -> torch.Tensor:
        received, self.received = self.received, None
        return hidden if received is None else received


class HuggingFacePart(Part):
    """Runs the model's own forward pass, which knows its masks, positions and scales."""

    splits_logits = False

    def __init__(self, whole: Any, index: int, stages: int, *more: Any) -> None:
        super().__init__(index, stages, *more)
        self.width, self.vocabulary = whole.config.hidden_size, whole.config.vocab_size
        before, self._layers_name, after = plans.pipeline_plan(whole)
        self._plan = plans.tensor_plan(whole)
        names = {module: name for name, module in whole.named_modules()}
        self._ends = names[whole.get_input_embeddings()], names[whole.get_output_embeddings()]
        self._is_tied = whole.get_input_embeddings().weight is whole.get_output_embeddings().weight

        self.decoder, base = _shallow_copy(whole), _shallow_copy(whole.base_model)
        setattr(self.decoder, whole.base_model_prefix, base)
        layers = getattr(base, self._layers_name)
        self._own = range(*(len(layers) * edge // stages for edge in (index, index + 1)))
        kept = (
            layer if number in self._own else _Elsewhere() for number, layer in enumerate(layers)
        )
        setattr(base, self._layers_name, nn.ModuleList(kept))
        for name in (*([] if self.is_first else before), *([] if self.is_last else after)):
            setattr(base, name, _Elsewhere())
        if not self.is_last:
            setattr(self.decoder, self._ends[1], _Elsewhere())

    @staticmethod
    def batch(case: ThreeDCase, whole: Trainable, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = whole.kwargs["input_ids"]
        return tokens, nn.functional.pad(tokens[:, 1:], (0, 1), value=_IGNORED_TARGET)

    @staticmethod
    def microbatch(whole: Trainable, tokens: torch.Tensor, targets: torch.Tensor) -> Trainable:
        return replace(whole, kwargs={"input_ids": tokens, "labels": tokens})

    def own_layers(self) -> list[nn.Module]:
        return [self._layers[number] for number in self._own]

    @property
    def _layers(self) -> Any:
        return getattr(self.decoder.base_model, self._layers_name)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": hidden}
        if not self.is_first:
            # Some models scale their embeddings, so the hidden states go in just before its layers.
            inputs = {"inputs_embeds": hidden.detach()}
            self._layers[self._own.start - 1].received = hidden
        with autocast(hidden.device.type, self._case.precision):
            if self.is_last:
                return torch.as_tensor(self.decoder(**inputs).logits.float())
            return torch.as_tensor(self.decoder.base_model(**inputs).last_hidden_state)

    def split_tensors(self) -> None:
        styles: dict[str, Any] = {
            plans.COLUMNS: ColwiseParallel,
            plans.GATHERED_COLUMNS: partial(ColwiseParallel, output_layouts=Replicate()),
            plans.ROWS: RowwiseParallel,
            plans.SPLITTING_ROWS: partial(RowwiseParallel, input_layouts=Replicate()),
            plans.EMBEDDING: partial(RowwiseParallel, input_layouts=Replicate()),
            # Each rank's norm sees only its own heads, so its gradient is a partial sum.
            plans.PER_HEAD: partial(SequenceParallel, sequence_dim=2, use_local_output=True),
        }
        plan = dict(self._plan)
        if self._is_tied:
            plan |= dict(zip(self._ends, (plans.EMBEDDING, plans.GATHERED_COLUMNS), strict=True))
        for name, module in list(self.decoder.named_modules()):
            if name in plan and not isinstance(module, _Elsewhere):
                parallelize_module(module, self._tp, styles[plan[name]]())
        if self._is_tied and self.is_first and self.is_last:
            embedding, output = map(self.decoder.get_submodule, self._ends)
            output.weight = embedding.weight

    def weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        first, last = (f"{name}.weight" for name in self._ends)
        for name, weight in self.decoder.named_parameters():
            yield first if self._is_tied and name == last else name, weight

    def tied_weight(self) -> nn.Parameter | None:
        if not self._is_tied or self.is_first == self.is_last:
            return None
        return dict(self.weights())[f"{self._ends[0]}.weight"]


def _shallow_copy(module: Any) -> Any:
    """It shares its children with `module`, until they are replaced."""
    made = copy.copy(module)
    vars(made).update({key: one.copy() for key, one in vars(made).items() if isinstance(one, dict)})
    return made
