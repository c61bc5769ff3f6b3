"""How long a GPU computes on one microbatch, from the matrix products and the bytes that move.

The kernels are those of Megatron-LM in 2021 and 2022, in 16 bits: attention writes its scores out.
"""

from dataclasses import dataclass

from commbench.prediction.cluster import Cluster
from commbench.prediction.layouts import Training

# Bytes read and written for each value, in the forward and in the backward pass.
# Scores: softmax and dropout, with its mask.
_SCORE_BYTES = 9, 11
# Hidden values that tensor parallelism replicates: two norms, two dropouts, two residual sums.
_WHOLE_BYTES = 22, 46
# Those that it splits: GELU on four times as many, the biases' sums, and the heads' reshaping.
_SPLIT_BYTES = 20, 54
# Logits, both passes together: a copy to 32 bits, then maximum, exponent, sum and division.
_LOGIT_BYTES = 58
# Per parameter: accumulating a microbatch's gradient, and an Adam step with copies and clipping.
_ACCUMULATE_BYTES, _OPTIMIZER_BYTES = 6, 56


@dataclass(frozen=True)
class Kernels:
    cluster: Cluster
    training: Training
    tp: int
    microbatch_size: int

    def layer_s(self) -> float:
        """Forward, backward, and what is recomputed."""
        training, tp, width = self.training, self.tp, self.training.hidden
        tokens, seq = self.microbatch_size * training.seq, training.seq
        heads, head_width = self.microbatch_size * training.heads / tp, width / training.heads
        weights = (
            (width, 3 * width / tp),
            (width / tp, width),
            (width, 4 * width / tp),
            (4 * width / tp, width),
        )
        dense = [self._product_s(tokens, inner, outer) for inner, outer in weights]
        attention = [
            self._product_s(seq, head_width, seq, heads),
            self._product_s(seq, seq, head_width, heads),
        ]
        whole = tokens * width / (tp if training.sequence_parallel else 1)
        attention_s, rest_s = [], []
        for way in (0, 1):
            scores_s = self._moving_s(_SCORE_BYTES[way] * heads * seq**2)
            attention_s.append(scores_s + sum(one[way] for one in attention))
            moved = _WHOLE_BYTES[way] * whole + _SPLIT_BYTES[way] * tokens * width / tp
            rest_s.append(self._moving_s(moved) + sum(one[way] for one in dense))
        again_s = {"full": attention_s[0] + rest_s[0], "selective": attention_s[0], "none": 0.0}
        accumulate_s = self._moving_s(_ACCUMULATE_BYTES * training.layer_params / tp)
        return sum(attention_s) + sum(rest_s) + again_s[training.recompute] + accumulate_s

    def output_s(self) -> float:
        """The output layer and the loss."""
        tokens, width = self.microbatch_size * self.training.seq, self.training.hidden
        words = self.training.vocab / self.tp
        moved = words * (_LOGIT_BYTES * tokens + _ACCUMULATE_BYTES * width)
        return sum(self._product_s(tokens, width, words)) + self._moving_s(moved)

    def optimizer_s(self, params: float) -> float:
        return self._moving_s(_OPTIMIZER_BYTES * params)

    def _product_s(
        self, rows: float, inner: float, columns: float, count: float = 1
    ) -> tuple[float, float]:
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
