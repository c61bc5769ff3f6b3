"""How a prediction goes beyond the published runs, the most important first."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from commbench.prediction.cluster import Cluster, load_cluster, shipped_clusters
from commbench.prediction.frameworks import LLM_FOUNDRY, NEMO, TORCHTITAN, TORCHTITAN_EAGER
from commbench.prediction.iteration import Iteration
from commbench.prediction.layouts import Layout
from commbench.prediction.options import BF16, FLASH, PLAIN
from commbench.prediction.shapes import SWIGLU
from commbench.text.numbers import format_bytes
from commbench.text.wording import listed

if TYPE_CHECKING:
    from commbench.prediction.measured_network import Use

# What the runs of 2021 and 2022 span.
SEQS, WIDTHS = range(1024, 2048 + 1), range(1024, 25600 + 1)
# The pairs of --recompute and --sequence-parallel that they used.
RECOMPUTED = (("full", False), ("selective", True))
# Those of today's frameworks.
LONGEST_SEQ = 262_144
# A larger step is probably a batch that was given in tokens.
MOST_STEP_TOKENS = 2**28
_NETWORK_KEYS = {"inter_node", "intra_node", "card_rate"}
_shipped_cluster = cache(load_cluster)


def caveats_of(one: Iteration, cluster: Cluster, is_measured: bool) -> Iterator[str]:
    training, layout, framework = one.training, one.layout, one.training.framework
    if training.tokens > MOST_STEP_TOKENS:
        yield f"--global-batch counts sequences, so a step has {training.tokens:,} tokens."
    if training.has_fsdp and layout.pp > 1:
        yield (
            "In a pipeline, FSDP keeps whole weights and gradients until the last microbatch, so "
            f"ZeRO-{training.zero} shards only the optimizer's state."
        )
    if not framework.has_flash and (training.shape.mlp == SWIGLU or training.seq > SEQS[-1]):
        yield (
            "This is Megatron-LM of 2021, whose attention writes out its scores. Today's training "
            "is faster and needs less memory: add --attention flash."
        )
    if one.is_host_bound:
        yield (
            "The GPU waits for the host to launch kernels. Such times depend on "
            "the CPU and the software, and were off by up to a third."
        )
    if not framework.overlaps_gradients and training.zero >= 2 and layout.dp > 1:
        yield (
            "ZeRO's transfers are assumed to get one GPU's share of the network, as in DeepSpeed "
            "in 2021, whose runs still took up to 31% longer. For FSDP, add --attention flash."
        )
    yield from _cluster_caveats(framework.clusters, cluster, is_measured)
    unseen = {
        "tensor parallelism across nodes": layout.has_tp_across(cluster),
        f"more than {framework.most_gpus:,} GPUs": layout.gpus > framework.most_gpus,
        "--heads that do not divide --hidden": training.shape.head_dim % 1 != 0,
        **(_unseen_today(one) if framework.has_flash else _unseen_in_2021(one)),
    }
    yield from (f"No validated run had {what}." for what, holds in unseen.items() if holds)


def _cluster_caveats(names: tuple[str, ...], cluster: Cluster, is_measured: bool) -> Iterator[str]:
    def changes(name: str) -> set[str]:
        known = vars(_shipped_cluster(name))
        return {key for key, value in vars(cluster).items() if value != known[key]}

    name = min(names, key=lambda one: len(changes(one)))
    changed = changes(name) - {"name", "memory_gib"}
    if changed - _NETWORK_KEYS:
        which = f"{listed(names)} cluster{'s have' if len(names) > 1 else ' has'}"
        yield f"Only the {which} been validated with real runs of this framework."
    elif changed or is_measured:
        yield f"The model has been validated only with the {name} cluster's network."


def _unseen_in_2021(one: Iteration) -> dict[str, bool]:
    training, layout, shape = one.training, one.layout, one.training.shape
    recompute = training.recompute, training.sequence_parallel
    sequence = f"{'with' if training.sequence_parallel else 'without'} sequence parallelism"
    return {
        "FlashAttention or FP8": training.attention == FLASH or training.precision != BF16,
        f"a --seq outside {SEQS[0]} to {SEQS[-1]}": training.seq not in SEQS,
        f"a --hidden outside {WIDTHS[0]} to {WIDTHS[-1]}": shape.hidden not in WIDTHS,
        "stages with unequal numbers of layers": shape.layers % layout.pp != 0,
        f"--zero {training.zero}": training.zero in (1, 2),
        "--zero 3 with --tp or --pp": training.zero == 3 and layout.tp * layout.pp > 1,
        f"--recompute {training.recompute} {sequence}": recompute not in RECOMPUTED,
    }


def _unseen_today(one: Iteration) -> dict[str, bool]:
    training, layout, framework = one.training, one.layout, one.training.framework
    is_titan = framework in (TORCHTITAN, TORCHTITAN_EAGER)
    return {
        "plain attention": training.attention == PLAIN,
        "hybrid sharding": layout.shards < layout.replicas,
        f"a --seq above {LONGEST_SEQ:,}": training.seq > LONGEST_SEQ,
        "LLM Foundry with --tp, --pp or --cp": framework == LLM_FOUNDRY and layout.dp < layout.gpus,
        f"{framework.name} with --zero {training.zero}": (
            framework == NEMO and training.zero not in (1, 3)
        )
        or ((is_titan or framework == LLM_FOUNDRY) and training.zero < 2),
        "NeMo with recomputation": framework == NEMO and training.recompute != "none",
    }


def network_caveats(use: Use, layout: Layout, cluster: Cluster) -> Iterator[str]:
    where = "across nodes" if use.spread.crosses_nodes else "within a node"
    if (fit := use.fit) is None:
        yield f"Nothing was measured {where}, so that comes from the cluster's description."
        return
    subject = f"{fit.collective} {where}"
    if fit.collective != use.collective:
        yield f"{use.collective} {where} was not measured, and is derived from {fit.collective}."
    if not fit.sizes[0] <= use.size_bytes <= fit.sizes[-1]:
        span = " to ".join(dict.fromkeys(map(format_bytes, fit.sizes[[0, -1]])))
        yield f"{subject} is needed beyond the sizes measured, {span}."
    nodes = min(use.spread.ranks / use.spread.per_node, layout.gpus / cluster.gpus_per_node)
    if use.spread.crosses_nodes and nodes > (fit.hosts or 0):
        yield f"{subject} is needed on more than the {fit.hosts} nodes measured."
    if use.is_of_part:
        yield (
            f"{subject} was measured with only some of a node's GPUs sending to others; each is "
            "assumed to get as much, up to the cluster's total for a node."
        )
    if fit.row.emulated or fit.row.world.device == "cpu":
        how = f"an emulated {fit.row.case.link} link" if fit.row.emulated else "CPUs"
        yield f"{subject} was measured on {how}, and GPUs may reach other rates."
    elif cluster.name in shipped_clusters():
        device = fit.run.ranks[0].device_model
        if device and cluster.name not in device.lower():
            yield f"{subject} was measured on {device}, and the compute is {cluster.name}'s."
