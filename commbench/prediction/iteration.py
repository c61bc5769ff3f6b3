"""The time of one training iteration under a layout, part by part."""

import math
from dataclasses import dataclass

from commbench.core.units import GIB
from commbench.prediction.cluster import Cluster
from commbench.prediction.kernels import Kernels
from commbench.prediction.layouts import Layout, Training
from commbench.prediction.memory import USABLE_SHARE, activation_bytes, held_params, state_bytes
from commbench.prediction.network import Network, Spread

VALUE_BYTES = 2
# A backward pass has about twice the kernels of a forward pass.
_PASSES_LAUNCHED = {"full": 4.0, "selective": 3.25, "none": 3.0}


@dataclass(frozen=True)
class Iteration:
    training: Training
    layout: Layout
    compute_s: float
    tensor_s: float
    pipeline_s: float
    data_s: float
    # The part of data_s that is spent waiting for stragglers.
    straggler_s: float
    bubble_s: float
    memory_bytes: int
    fits: bool
    # Whether the host cannot queue a layer's kernels as fast as the GPU runs them.
    is_host_bound: bool

    @property
    def predicted_s(self) -> float:
        return self.compute_s + self.tensor_s + self.pipeline_s + self.data_s + self.bubble_s

    def tflop_s(self, recomputed: bool = True) -> float:
        """Per GPU."""
        return self.training.flop(recomputed) / self.predicted_s / self.layout.gpus / 1e12


def predict_iteration(
    training: Training, layout: Layout, cluster: Cluster, network: Network
) -> Iteration:
    """Ranks are ordered as in Megatron-LM: tensor-parallel, then data-parallel, then pipeline."""
    tp, pp, chunks = layout.tp, layout.pp, layout.interleave
    count, layers = layout.microbatches(training), layout.stage_layers(training)
    kernels = Kernels(cluster, training, tp, layout.microbatch_size)
    links = _Links(training, layout, cluster, network)

    sums = (6 if training.recompute == "full" else 4) * (tp > 1)
    kernels_s, sums_s = kernels.layer_s(), links.layer_sums_s(sums)
    # A collective is queued only when the slowest of its ranks' hosts gets to it.
    waits = sums * (1 + training.sequence_parallel) * (tp - 1)
    host_us = _PASSES_LAUNCHED[training.recompute] * cluster.layer_launch_us
    host_s = (host_us + waits * cluster.collective_launch_us) / 1e6
    # The host queues kernels while the GPU runs them.
    layer_s = _overlapped_s(kernels_s + sums_s, host_s)

    # The last stage also has the output layer, and so is the bottleneck.
    output_s, sends_s = kernels.output_s(), 2 * chunks * links.send_s()
    stage_s = layers * layer_s + sends_s
    ends_s = links.layer_sums_s(1)
    passes_s = count * (stage_s + output_s + ends_s) + (pp - 1) * stage_s / chunks

    params = held_params(training, layout)
    update_s = kernels.optimizer_s(params / (layout.dp if training.zero else 1))
    mean_layers = training.layers / pp
    work_s = count * (mean_layers * (layer_s - sums_s) + output_s / pp)
    tensor_s = count * (mean_layers * sums_s + ends_s)
    # Replicas on different nodes differ in speed, and all wait for the slowest.
    apart = min(layout.dp, math.ceil(layout.gpus / cluster.gpus_per_node))
    straggling = cluster.speed_spread * math.sqrt(2 * math.log(apart))
    memory_bytes = state_bytes(training, layout) + activation_bytes(training, layout)
    return Iteration(
        training,
        layout,
        compute_s=work_s + update_s,
        tensor_s=tensor_s,
        pipeline_s=count * sends_s + links.embeddings_s(),
        data_s=links.replicas_s(params, passes_s) + straggling * passes_s,
        straggler_s=straggling * passes_s,
        bubble_s=passes_s - work_s - tensor_s - count * sends_s if pp > 1 else 0.0,
        memory_bytes=round(memory_bytes),
        fits=memory_bytes <= USABLE_SHARE * cluster.memory_gib * GIB,
        is_host_bound=host_s > kernels_s + sums_s,
    )


def _overlapped_s(one_s: float, other_s: float) -> float:
    """A smooth maximum of two concurrent times: up to 19% more if they are close."""
    return float((one_s**4 + other_s**4) ** 0.25)


class _Links:
    def __init__(
        self, training: Training, layout: Layout, cluster: Cluster, network: Network
    ) -> None:
        self._training, self._layout, self._time_s = training, layout, network.time_s
        self._tensor = Spread.of(layout.tp, 1, layout.gpus, cluster.gpus_per_node)
        self._data = Spread.of(layout.dp, layout.tp, layout.gpus, cluster.gpus_per_node)
        # Of stages that share a node, only those at its edge send to another.
        busy = min(layout.tp * layout.dp / cluster.gpus_per_node, 1)
        self._stages = Spread(2, 1 if layout.gpus > cluster.gpus_per_node else 2, busy)
        self._hidden_bytes = VALUE_BYTES * layout.microbatch_size * training.seq * training.hidden

    def layer_sums_s(self, sums: int) -> float:
        if not self._training.sequence_parallel:
            return sums * self._time_s("allreduce", self._hidden_bytes, self._tensor)
        return sums * self._scatter_and_gather_s(self._hidden_bytes, self._tensor)

    def send_s(self) -> float:
        """Each GPU sends its part of a microbatch, and the next stage gathers the parts."""
        if self._layout.pp == 1:
            return 0.0
        send_s = self._time_s("sendrecv", self._hidden_bytes / self._layout.tp, self._stages)
        if self._training.sequence_parallel:
            return send_s
        return send_s + self._time_s("allgather", self._hidden_bytes, self._tensor)

    def embeddings_s(self) -> float:
        """The first and the last stage sum the gradients of the weights that they share."""
        size_bytes = VALUE_BYTES * self._training.vocab * self._training.hidden / self._layout.tp
        return self._time_s("allreduce", size_bytes, self._stages) if self._layout.pp > 1 else 0.0

    def replicas_s(self, params: float, passes_s: float) -> float:
        """What data parallelism adds to the passes."""
        training, size_bytes = self._training, VALUE_BYTES * params
        if training.zero == 0:
            return self._time_s("allreduce", size_bytes, self._data)
        if training.zero == 1:
            return self._scatter_and_gather_s(size_bytes, self._data)
        # Per layer and microbatch, overlapped with compute. Shards this small use only each GPU's
        # own share of the network.
        layers, alone = self._layout.stage_layers(training), self._data
        if alone.crosses_nodes:
            alone = Spread(alone.ranks, 1)
        each_s = self._time_s("reduce-scatter", size_bytes / layers, alone)
        if training.zero == 3:
            each_s += 2 * self._time_s("allgather", size_bytes / layers, alone)
        total_s = self._layout.microbatches(training) * layers * each_s
        after_s = self._time_s("allgather", size_bytes, self._data) if training.zero == 2 else 0.0
        # The first layer's all-gather and the last layer's reduce-scatter cannot be overlapped.
        return max(_overlapped_s(total_s, passes_s) - passes_s, each_s) + after_s

    def _scatter_and_gather_s(self, size_bytes: float, spread: Spread) -> float:
        return sum(self._time_s(one, size_bytes, spread) for one in ("reduce-scatter", "allgather"))
