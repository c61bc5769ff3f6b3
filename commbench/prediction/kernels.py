"""How long a GPU computes on one microbatch, from the matrix products and the bytes that move."""

from dataclasses import dataclass
from functools import cached_property

from commbench.prediction.cluster import Cluster
from commbench.prediction.options import BF16, FLASH
from commbench.prediction.training import Training

# Bytes that Megatron-LM of 2021 reads and writes for each value, forward and backward.
# Scores: softmax and dropout, with its mask.
_SCORE_BYTES = 9, 11
# Hidden values that tensor parallelism replicates: two norms, two dropouts, two residual sums.
_WHOLE_BYTES = 22, 46
# For every four values of the MLP's first product: the activation, biases and the heads' reshaping.
_SPLIT_BYTES = 20, 54
# Over both passes of the loss, the bytes that move for each byte of logits that is held.
_LOGIT_PASSES = 5.8
# Per parameter: accumulating a microbatch's gradient, and an Adam step with copies and clipping.
_ACCUMULATE_BYTES, _OPTIMIZER_BYTES = 6, 56
# FlashAttention's backward pass computes the scores again, so it has five products and not four.
_FLASH_PRODUCTS = 2, 5
# It computes whole blocks, also those that the causal mask cuts.
_FLASH_BLOCK = 256
Passes = tuple[float, float]


@dataclass(frozen=True)
class Kernels:
    cluster: Cluster
    training: Training
    tp: int
    cp: int
    microbatch_size: int

    @property
    def _tokens(self) -> int:
        return self.microbatch_size * self.training.seq // self.cp

    @cached_property
    def attention_s(self) -> float:
        """Of one layer: forward, backward, and what is recomputed."""
        forward_s, backward_s = (
            self._flash_s() if self.training.attention == FLASH else self._plain_s()
        )
        return (1 + self.training.recomputed_shares[0]) * forward_s + backward_s

    @cached_property
    def layer_s(self) -> float:
        training, shape, tp, tokens = self.training, self.training.shape, self.tp, self._tokens
        weights = (
            (shape.hidden, shape.qkv_width / tp),
            (shape.query_width / tp, shape.hidden),
            (shape.hidden, shape.up_width / tp),
            (shape.ffn / tp, shape.hidden),
        )
        dense = [self._linear_s(inner, outer) for inner, outer in weights]
        whole = tokens * shape.hidden / (tp if training.sequence_parallel else 1)
        forward_s, backward_s = (
            self._moving_s(training.framework.traffic * moved) + sum(one[way] for one in dense)
            for way in (0, 1)
            for moved in [
                _WHOLE_BYTES[way] * whole + _SPLIT_BYTES[way] * tokens * shape.up_width / 4 / tp
            ]
        )
        rest_s = (1 + training.recomputed_shares[1]) * forward_s + backward_s
        accumulate_s = self._moving_s(_ACCUMULATE_BYTES * shape.layer_params / tp)
        return self.attention_s + rest_s + accumulate_s

    @cached_property
    def output_s(self) -> float:
        """The output layer and the loss."""
        shape, tokens = self.training.shape, self._tokens
        words, logit_bytes = shape.vocab / self.tp, self.training.framework.logit_bytes
        moved = words * (_LOGIT_PASSES * logit_bytes * tokens + _ACCUMULATE_BYTES * shape.hidden)
        return sum(self._product_s(tokens, shape.hidden, words)) + self._moving_s(moved)

    def optimizer_s(self, params: float) -> float:
        return self._moving_s(_OPTIMIZER_BYTES * params)

    def _plain_s(self) -> Passes:
        seq, width = self.training.seq, self.training.shape.head_dim
        heads = self.microbatch_size * self.training.shape.heads / self.tp
        products = self._product_s(seq, width, seq, heads), self._product_s(seq, seq, width, heads)
        forward_s, backward_s = (
            self._moving_s(_SCORE_BYTES[way] * heads * seq**2) + sum(one[way] for one in products)
            for way in (0, 1)
        )
        return forward_s, backward_s

    def _flash_s(self) -> Passes:
        training, cluster, framework = self.training, self.cluster, self.training.framework
        keys = (training.seq + min(_FLASH_BLOCK, training.seq)) / 2
        # Without load balancing, the rank with the end of the sequence has up to twice the mean.
        keys *= 1 + framework.cp_imbalance * (self.cp - 1) / self.cp
        efficiency = min(
            cluster.flash_efficiency * framework.attention_speed, cluster.matmul_efficiency
        )
        flop = 2 * self._tokens * keys * training.shape.query_width / self.tp
        product_s = flop / (1e12 * cluster.peak_tflops * efficiency)
        return _FLASH_PRODUCTS[0] * product_s, _FLASH_PRODUCTS[1] * product_s

    def _linear_s(self, inner: float, outer: float) -> Passes:
        forward_s, backward_s = self._product_s(self._tokens, inner, outer)
        if (precision := self.training.precision) == BF16:
            return forward_s, backward_s
        speedup = self.cluster.speedup(precision)
        # The forward pass casts its input, and the backward pass the gradient of its output.
        cast_s = self._moving_s(self.training.framework.cast_bytes * self._tokens)
        return forward_s / speedup + cast_s * inner, backward_s / speedup + cast_s * outer

    def _product_s(self, rows: float, inner: float, columns: float, count: float = 1) -> Passes:
        """A product's time in the forward pass, and that of the two for its gradients."""
        forward_s = self._matmul_s(rows, inner, columns, count)
        backward = ((rows, columns, inner), (inner, rows, columns))
        return forward_s, sum(self._matmul_s(*shape, count) for shape in backward)

    def _matmul_s(self, rows: float, inner: float, columns: float, count: float) -> float:
        cluster = self.cluster
        # The last wave of tiles leaves part of the GPU idle.
        flop = 2 * inner * (count * rows * columns + cluster.idle_outputs)
        moved = 2 * count * (rows * inner + inner * columns + rows * columns)
        rate = 1e12 * cluster.peak_tflops * cluster.matmul_efficiency
        return max(flop / rate, self._moving_s(moved))

    def _moving_s(self, size_bytes: float) -> float:
        return size_bytes / (self.cluster.memory_rate * self.cluster.memory_efficiency)
