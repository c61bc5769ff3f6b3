"""The time of one training iteration under a layout, part by part."""

import math
from dataclasses import dataclass

from commbench.prediction.cluster import Cluster
from commbench.prediction.kernels import Kernels
from commbench.prediction.layouts import Layout
from commbench.prediction.links import Links, overlapped_s
from commbench.prediction.memory import fits, held_params, memory_verdict, peak_bytes
from commbench.prediction.network import Network
from commbench.prediction.training import Training

# A backward pass has about twice the kernels of a forward pass.
# The wait for the slowest rank's host hardly grows beyond the runs that it was fitted to.
_MOST_AWAITED_HOSTS = 7
_PASSES_LAUNCHED = {"full": 4.0, "selective": 3.25, "none": 3.0}


@dataclass(frozen=True)
class Iteration:
    training: Training
    layout: Layout
    compute_s: float
    tensor_s: float
    # The part of tensor_s that is for context parallelism.
    context_s: float
    pipeline_s: float
    data_s: float
    # The part of data_s that is spent waiting for stragglers.
    straggler_s: float
    bubble_s: float
    memory_bytes: int
    # The best guess, and what can be said in view of its error.
    fits: bool
    memory_verdict: str
    # Whether the host cannot queue a layer's kernels as fast as the GPU runs them.
    is_host_bound: bool

    @property
    def predicted_s(self) -> float:
        return self.compute_s + self.tensor_s + self.pipeline_s + self.data_s + self.bubble_s

    @property
    def comm_s(self) -> float:
        return self.tensor_s + self.pipeline_s + self.data_s

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.training.tokens / self.predicted_s / self.layout.gpus

    def tflop_s(self, recomputed: bool = True) -> float:
        """Per GPU."""
        return self.training.flop(recomputed) / self.predicted_s / self.layout.gpus / 1e12

    def mfu(self, cluster: Cluster) -> float:
        return self.tflop_s(recomputed=False) / cluster.peak_tflops

    def days(self, tokens: float) -> float:
        return tokens / self.training.tokens * self.predicted_s / 86400

    def gpu_hours(self, tokens: float) -> float:
        return 24 * self.days(tokens) * self.layout.gpus


def predict_iteration(
    training: Training, layout: Layout, cluster: Cluster, network: Network
) -> Iteration:
    tp, pp, chunks = layout.tp, layout.pp, layout.interleave
    count, layers = layout.microbatches(training), layout.stage_layers(training)
    kernels = Kernels(cluster, training, tp, layout.cp, layout.microbatch_size)
    links = Links(training, layout, cluster, network)

    sums = (4 + 2 * training.recomputed_shares[1]) * (tp > 1)
    context_s = links.context_s(kernels.attention_s)
    kernels_s, sums_s = kernels.layer_s, links.layer_sums_s(sums) + context_s
    # A collective is queued only when the slowest of its ranks' hosts gets to it.
    waits = sums * (1 + training.sequence_parallel) * min(tp - 1, _MOST_AWAITED_HOSTS)
    host_us = _PASSES_LAUNCHED[training.recompute] * cluster.layer_launch_us
    host_s = (host_us + waits * cluster.collective_launch_us) / 1e6
    # The host queues kernels while the GPU runs them.
    layer_s = overlapped_s(kernels_s + sums_s, host_s)

    # The last stage also has the output layer, and so is the bottleneck.
    output_s, sends_s = kernels.output_s, links.sends_s(layers * layer_s)
    stage_s = layers * layer_s + sends_s
    ends_s = links.layer_sums_s(1)
    # Where the layers do not fill all stages, the output layer takes a layer's place.
    has_room = training.framework.spare_layers and layers * pp > training.shape.layers
    extra_s = max(output_s - layer_s, 0.0) if has_room else output_s
    passes_s = count * (stage_s + extra_s + ends_s) + (pp - 1) * stage_s / chunks

    params = held_params(training, layout)
    update_s = kernels.optimizer_s(params / (layout.shards if training.zero else 1))
    mean_layers = training.shape.layers / pp
    work_s = count * (mean_layers * (layer_s - sums_s) + output_s / pp)
    tensor_s = count * (mean_layers * sums_s + ends_s)
    straggler_s = _straggling(training, layout, cluster) * passes_s
    memory_bytes = peak_bytes(training, layout)
    return Iteration(
        training,
        layout,
        compute_s=work_s + update_s,
        tensor_s=tensor_s,
        context_s=count * mean_layers * context_s,
        pipeline_s=count * sends_s + links.embeddings_s(),
        data_s=links.replicas_s(params, passes_s, stage_s) + straggler_s,
        straggler_s=straggler_s,
        bubble_s=passes_s - work_s - tensor_s - count * sends_s if pp > 1 else 0.0,
        memory_bytes=round(memory_bytes),
        fits=fits(memory_bytes, cluster),
        memory_verdict=memory_verdict(memory_bytes, cluster),
        is_host_bound=host_s > kernels_s + sums_s,
    )


def _straggling(training: Training, layout: Layout, cluster: Cluster) -> float:
    """Replicas on different nodes differ in speed, and all wait for the slowest."""
    apart = min(layout.replicas, math.ceil(layout.gpus / cluster.gpus_per_node))
    share = cluster.speed_spread * math.sqrt(2 * math.log(apart))
    # Where ranks meet only once per step, their differences average out over the microbatches.
    meet_once = training.framework.overlaps_gradients and not (training.has_fsdp and layout.pp == 1)
    return share / math.sqrt(layout.microbatches(training)) if meet_once else share
