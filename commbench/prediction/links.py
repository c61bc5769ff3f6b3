"""The transfers of a layout, and how much of their time compute does not hide."""

from commbench.prediction.cluster import Cluster
from commbench.prediction.layouts import Layout
from commbench.prediction.network import Network, Spread
from commbench.prediction.training import Training

VALUE_BYTES = 2


def overlapped_s(one_s: float, other_s: float) -> float:
    """A smooth maximum of two concurrent times: up to 19% more if they are close."""
    return float((one_s**4 + other_s**4) ** 0.25)


class Links:
    """Ranks are ordered as in Megatron-LM: tensor, context, data, then pipeline parallel."""

    def __init__(
        self, training: Training, layout: Layout, cluster: Cluster, network: Network
    ) -> None:
        self._training, self._layout, self._cluster = training, layout, cluster
        self._time_s, self._domain_gpus = network.time_s, cluster.domain_gpus(layout.gpus)
        self._tensor = self._spread(layout.tp, 1)
        self._data = self._spread(layout.replicas, layout.tp)
        # Of stages that share a node, only those at its edge send to another.
        busy = min(layout.tp * layout.replicas / self._domain_gpus, 1)
        self._stages = Spread(2, 1 if layout.gpus > self._domain_gpus else 2, busy)
        self._hidden_bytes = VALUE_BYTES * layout.tokens(training) * training.shape.hidden

    def layer_sums_s(self, sums: float) -> float:
        training = self._training
        if not training.sequence_parallel:
            return sums * self._time_s("allreduce", self._hidden_bytes, self._tensor)
        # The overlap copies over NVLink.
        overlaps = training.tp_overlap and not self._tensor.crosses_nodes
        exposed = 1 - training.framework.tp_hidden * overlaps
        return exposed * sums * self._scatter_and_gather_s(self._hidden_bytes, self._tensor)

    def context_s(self, attention_s: float) -> float:
        """In each pass of a layer, all keys and values go around. Their gradients come back."""
        training, layout = self._training, self._layout
        if layout.cp == 1:
            return 0.0
        values = 2 * layout.microbatch_size * training.seq * training.shape.kv_width / layout.tp
        size_bytes, spread = VALUE_BYTES * values, self._spread(layout.cp, layout.tp)
        gathers_s = (2 + training.recomputed_shares[0]) * self._time_s(
            "allgather", size_bytes, spread
        )
        total_s = gathers_s + self._time_s("reduce-scatter", size_bytes, spread)
        return self._exposed_s(total_s, attention_s, 0.0)

    def sends_s(self, stage_s: float) -> float:
        """What a stage's sends add to a microbatch. Interleaving can hide them."""
        chunks = self._layout.interleave
        total_s = 2 * chunks * self._send_s()
        is_hidden = chunks > 1 and self._training.framework.overlaps_sends
        return self._exposed_s(total_s, stage_s, 0.0) if is_hidden else total_s

    def _send_s(self) -> float:
        """Each GPU sends its part of a microbatch, and the next stage gathers the parts."""
        if self._layout.pp == 1:
            return 0.0
        send_s = self._time_s("sendrecv", self._hidden_bytes / self._layout.tp, self._stages)
        if self._training.sequence_parallel:
            return send_s
        return send_s + self._time_s("allgather", self._hidden_bytes, self._tensor)

    def embeddings_s(self) -> float:
        """The first and the last stage sum the gradients of the weights that they share."""
        shape, layout = self._training.shape, self._layout
        if layout.pp == 1 or not shape.tie_embeddings:
            return 0.0
        size_bytes = VALUE_BYTES * shape.vocab * shape.hidden / layout.tp
        return self._time_s("allreduce", size_bytes, self._stages)

    def replicas_s(self, params: float, passes_s: float, microbatch_s: float) -> float:
        """What data parallelism adds to the passes."""
        training, size_bytes = self._training, VALUE_BYTES * params
        if training.has_fsdp:
            return self._fsdp_s(params, passes_s, microbatch_s)
        if training.zero >= 2:
            return self._deepspeed_s(size_bytes, passes_s)
        if training.zero == 1:
            total_s = self._scatter_and_gather_s(size_bytes, self._data)
        else:
            total_s = self._time_s("allreduce", size_bytes, self._data)
        if not training.framework.overlaps_gradients:
            return total_s
        # Gradients go during the last backward pass, and weights during the first forward pass.
        hiding_s = microbatch_s * (1 if training.zero else 2 / 3)
        return self._exposed_s(total_s, hiding_s, total_s / self._layout.stage_layers(training))

    def _fsdp_s(self, params: float, passes_s: float, microbatch_s: float) -> float:
        """Layer by layer, and prefetched during the layer before."""
        training, layout = self._training, self._layout
        layers, shards = layout.stage_layers(training), self._spread(layout.shards, layout.tp)
        gradient_bytes = training.framework.gradient_bytes * params / layers
        gathers = 2 if training.zero == 3 and layout.pp == 1 else 1
        each_s = gathers * self._time_s("allgather", VALUE_BYTES * params / layers, shards)
        each_s += self._time_s("reduce-scatter", gradient_bytes, shards)
        copies = self._spread(layout.replicas // layout.shards, layout.shards * layout.tp)
        between_s = self._time_s("allreduce", gradient_bytes / layout.shards, copies)
        # A pipeline gathers and scatters once per step.
        count = layout.microbatches(training) if layout.pp == 1 else 1
        hiding_s = passes_s / count if layout.pp == 1 else microbatch_s
        last_s = self._exposed_s(layers * (each_s + between_s), hiding_s, each_s + between_s)
        return (count - 1) * self._exposed_s(layers * each_s, hiding_s, each_s) + last_s

    def _deepspeed_s(self, size_bytes: float, passes_s: float) -> float:
        """As in 2021: shards this small use only each GPU's own share of the network."""
        training = self._training
        layers, alone = self._layout.stage_layers(training), self._data
        if alone.crosses_nodes:
            alone = Spread(alone.ranks, 1)
        each_s = self._time_s("reduce-scatter", size_bytes / layers, alone)
        if training.zero == 3:
            each_s += 2 * self._time_s("allgather", size_bytes / layers, alone)
        total_s = self._layout.microbatches(training) * layers * each_s
        after_s = self._time_s("allgather", size_bytes, self._data) if training.zero == 2 else 0.0
        # The first layer's all-gather and the last layer's reduce-scatter cannot be overlapped.
        return max(overlapped_s(total_s, passes_s) - passes_s, each_s) + after_s

    def _exposed_s(self, transfer_s: float, compute_s: float, least_s: float) -> float:
        """A transfer slows the kernels beside it, because NCCL takes some of the GPU's cores."""
        slowed_s = self._cluster.overlap_slowdown * min(transfer_s, compute_s)
        return max(overlapped_s(transfer_s, compute_s) - compute_s, least_s, slowed_s)

    def _spread(self, ranks: int, stride: int) -> Spread:
        return Spread.of(ranks, stride, self._layout.gpus, self._domain_gpus)

    def _scatter_and_gather_s(self, size_bytes: float, spread: Spread) -> float:
        return sum(self._time_s(one, size_bytes, spread) for one in ("reduce-scatter", "allgather"))
