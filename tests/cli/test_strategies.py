import json

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils import parameters_to_vector

import commbench as api
from commbench.benchmarks.embedding.model import Dlrm, random_samples
from commbench.benchmarks.embedding.spec import Recommender
from commbench.core.models import MODELS
from commbench.worker.models import build_model, loss_of, random_batch
from driving import WATCH_STRATEGY, commbench, flat, in_ranks, needs_pacing, rows_of, suite_of

RANKS, SEQ, RATE = 8, 8, 0.05
TINY = MODELS["tiny"]
RECOMMENDER = Recommender(tables=11, rows=50, dim=8)
LAYOUTS = {
    "zero-3": {"name": "fsdp-step", "layers_per_group": 1},
    "zero-2": {"name": "fsdp-step", "layers_per_group": 2, "zero": 2, "offload": True},
    "hybrid": {"name": "fsdp-step", "layers_per_group": 1, "shard_size": 2, "recompute": True},
    **{
        schedule: {"name": "3d-step", "tp": 2, "pp": 2, "schedule": schedule}
        for schedule in ("gpipe", "1f1b", "interleaved")
    },
    "sequence": {
        "name": "3d-step",
        "tp": 4,
        "pp": 2,
        "schedule": "1f1b",
        "sequence_parallel": True,
    },
    "servers": {"name": "ps-step", "servers": 3, "chunks": "100K"},
    "host-sum": {"name": "ps-step", "host_sum": True, "chunks": "none"},
    **{
        sharding: {"name": "embedding-step", "sharding": sharding, **vars(RECOMMENDER)}
        for sharding in ("table", "row")
    },
}


@pytest.fixture(scope="module")
def on_eight_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    shared = {"model": "tiny", "seq": SEQ, "batch": 2, "optimizer": "momentum", "link": "native"}
    suite = suite_of(folder, *LAYOUTS.values(), **shared, ranks=RANKS, iters=1, warmup=0)
    env = in_ranks(folder, WATCH_STRATEGY.format(rate=RATE, folder=folder))
    rows = rows_of("run", suite, "--out", folder / "out", env=env)
    assert [row["status"] for row in rows] == ["ok"] * len(LAYOUTS)
    return {
        name: (row, [torch.load(folder / f"{number}-{rank}.pt") for rank in range(RANKS)])
        for number, (name, row) in enumerate(zip(LAYOUTS, rows, strict=True))
    }


def one_process(row):
    """The plain model, its loss on all the replicas' batches, and the optimizer's momentum."""
    if row["model"] == "tiny":
        batches = [random_batch("tiny", 2, SEQ, seed) for seed in range(row["dp"])]
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        model = build_model("tiny", 0)
        return model, lambda: loss_of(model(inputs), targets), 0.9
    batches = [random_samples(RECOMMENDER, 2, 2, seed) for seed in range(RANKS)]
    features, ids, clicks = map(torch.cat, zip(*batches, strict=True))
    torch.manual_seed(0)
    model = Dlrm(RECOMMENDER)
    return model, lambda: binary_cross_entropy_with_logits(model(features, ids), clicks), 0


def joined(row, saved, model):
    """The ranks' weights as one vector, in the plain model's order."""
    weights = {name: weight for _, held, _ in saved for name, weight in held.items()}
    named = dict(model.named_parameters())
    if row["servers"]:
        order = weights.pop("order")
        chunks = [weights[name] for name in sorted(weights, key=lambda name: int(name.split()[1]))]
        parts = torch.cat(chunks).split([named[name].numel() for name in order])
        weights = dict(zip(order, parts, strict=True))
    if row["sharding"]:
        parts = [weights[f"rank {rank}'s part of the tables"] for rank in range(RANKS)]
        weights["tables"] = torch.cat(parts).view_as(model.tables)
        for rank, part in enumerate(parts if row["sharding"] == "row" else ()):
            weights["tables"][:, rank::RANKS] = part.view(RECOMMENDER.tables, -1, RECOMMENDER.dim)
    return parameters_to_vector(weights[name] for name in named)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_and_parameters_equal_one_process(on_eight_ranks, layout):
    row, saved = on_eight_ranks[layout]
    model, loss, momentum = one_process(row)
    start, first_loss = parameters_to_vector(model.parameters()).detach(), loss().item()
    learned = saved[0][0]
    assert sum(learned) >= 3 and False in learned
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=momentum)
    for _ in range(sum(learned)):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    alone = parameters_to_vector(model.parameters()).detach()
    assert (joined(row, saved, model) - alone).norm() < 1e-4 * (alone - start).norm()
    losses = [float(one) for *_, one in saved if one is not None]
    assert abs(sum(losses) / len(losses) - loss().item()) < 1e-3 * (first_loss - loss().item())


def test_counted_bytes_match_each_formula(on_eight_ranks):
    sent = {name: row["sent_by_collective"] for name, (row, _) in on_eight_ranks.items()}
    weights, layers, others = 4 * TINY.params, 4 * TINY.layers_params, (RANKS - 1) / RANKS
    assert sent["zero-3"] == {
        "allgather": others * (weights + layers),
        "reduce-scatter": others * weights,
    }
    assert sent["zero-2"] == {"allgather": others * weights, "reduce-scatter": others * weights}
    assert sent["hybrid"] == {
        "allgather": (weights + layers) / 2,
        "reduce-scatter": weights / 2,
        "allreduce": 2 * (3 / 4) * weights / 2,
    }
    # The first stage sends most: a block, half the tokens' table, and all the positions.
    width, activations = TINY.width, 4 * 2 * SEQ * TINY.width
    block = (12 * width**2 + 7 * width) / 2 + 6 * width
    stage = 4 * (block + (TINY.vocabulary / 2 + TINY.positions) * width)
    assert (
        sent["gpipe"]
        == sent["1f1b"]
        == {
            "allreduce": (4 + 1) * activations,
            "send": activations,
            "allgather": stage / 2,
            "reduce-scatter": stage / 2,
        }
    )
    assert sent["interleaved"]["send"] == 3 * activations
    assert sent["sequence"]["send"] == activations / 4
    assert sent["sequence"]["reduce-scatter"] == 4 * (3 / 4) * activations
    # Of 11 chunks, the first server has four whole ones, and sends them to five workers.
    assert sent["servers"] == {"send": 5 * 4 * 100 * 1024}
    assert sent["host-sum"] == {"send": weights, "broadcast": weights, "reduce": 0}
    vector, dense = 4 * 2 * RECOMMENDER.dim, 2 * others * 4 * RECOMMENDER.dense_params
    # A rank with two of the 11 tables sends them to seven others, and gradients for the other nine.
    assert sent["table"] == {
        "alltoall": (7 * 2 + 9) * vector,
        "allreduce": pytest.approx(dense, abs=2),
    }
    assert sent["row"]["reduce-scatter"] == sent["row"]["allgather"] == 7 * 11 * vector


def test_throughput_counts_each_sample_once(on_eight_ranks):
    replicas = {"zero-3": 8, "gpipe": 2, "sequence": 1, "servers": 5, "row": 8}
    for name, count in replicas.items():
        row, _ = on_eight_ranks[name]
        assert row["global_batch"] == 2 * count
        assert row["samples_per_s"] == pytest.approx(2 * count / row["time_s"])


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory):
    """Each strategy on an emulated link, and then each with a fault that bfloat16 sets off."""
    folder = tmp_path_factory.mktemp("two")
    fault = """
        from commbench.benchmarks.strategies import workload as benchmark
        send = dist.isend
        def own_part(output, input, *more, **keywords):
            output.copy_(input.chunk(2)[dist.get_rank()])
        @around(benchmark.StrategyWorkloads, "connect")
        def _(connect, self, progress):
            if self._cases[0].precision == "bfloat16":
                dist.reduce_scatter_single = dist.reduce_scatter_tensor = own_part
                dist.isend = lambda tensor, *more: send(tensor.roll(1), *more)
            connect(self, progress)
    """
    steps = [{"name": name} for name in ("fsdp-step", "3d-step", "ps-step")]
    small = {"name": "embedding-step", "rows": 100, "forward_only": "off,on"}
    faulty = {"name": ["fsdp-step", "3d-step", "ps-step", "embedding-step"], "precision": "bf16"}
    faulty |= {"pp": 1, "sharding": "row", "rows": 100, "iters": 1, "chunks": "none"}
    suite = suite_of(
        folder,
        *({"name": "ddp-step", "chunks": "default"}, *steps, small, faulty),
        **{"model": "tiny", "seq": 16, "global_batch": 4, "optimizer": "adam", "link": "2.5gbit"},
        **{"iters": 6, "warmup": 0},
    )
    out = folder / "out"
    words = ("run", suite, "--out", out, "--format", "json", "--trace")
    done = commbench(*words, env=in_ranks(folder, fault), code=1)
    return json.loads(done.stdout), done.stderr, out


@needs_pacing
def test_a_wrong_gradient_is_found_in_each_strategy(side_by_side):
    rows = [row for row in side_by_side[0] if row["precision"] == "bfloat16"]
    assert len({row["benchmark"] for row in rows}) == 4
    for row in rows:
        assert (row["status"], row["time_s"]) == ("wrong", None)
        assert "on one device" in row["reason"] or "replicas differ" in row["reason"]


@needs_pacing
def test_each_figure_is_there_or_absent_with_its_reason(side_by_side):
    rows, text, _ = side_by_side
    rows = [row for row in rows if row["precision"] == "float32"]
    for row in rows:
        assert row["global_batch"] == 4 and row["sent_bytes"] > 0 and row["peak_memory_bytes"] > 0
        for key in ("compute_s", "exposed_s", "comm_s", "overlap", "forward_s", "timeline_overlap"):
            assert (row[key] is None) == (key in (row["absent"] or {})), (row["benchmark"], key)
    assert {row["schedule"]: row["bubble_theory"] for row in rows if row["bubble"]} == {
        "gpipe": 0.25,
        "1f1b": 0.25,
        "interleaved": 0.125,
    }
    inference = [row["sent_by_collective"] for row in rows if row["forward_only"]]
    assert list(map(list, inference)) == [["alltoall"], ["reduce-scatter"]]
    shown = commbench("show", side_by_side[2], "--verbose").stdout
    assert "Overlap is not reported: a pipeline's stages send in turn" in flat(shown)
    assert max(len(line) for line in text.splitlines() if "/" not in line[:12]) <= 80


@needs_pacing
def test_peak_memory_holds_what_each_strategy_must_keep(side_by_side):
    # In units of the weights: themselves, gradients, Adam's two states, and DDP's buckets.
    least = {"ddp-step": 5, "fsdp-step": 2, "ps-step": 4}
    for row in side_by_side[0]:
        if row["status"] == "ok" and row["benchmark"] in least:
            copies = row["peak_memory_bytes"] / row["size_bytes"]
            assert least[row["benchmark"]] <= copies < least[row["benchmark"]] + 2.5


@needs_pacing
def test_a_pipelines_timeline_follows_its_schedule_and_is_drawn(side_by_side):
    out = side_by_side[2]
    results = {one.case.settings["schedule"]: one for run in api.load(out) for one in run.results}

    def order(schedule, rank):
        names = (span.name.split() for span in results[schedule].timelines[rank] if not span.step)
        return " ".join(name[0][0] + name[1] for name in names if len(name) == 3)

    assert order("gpipe", 0) == "f0 f1 f2 f3 b0 b1 b2 b3"
    assert order("1f1b", 1) == "f0 b0 f1 b1 f2 b2 f3 b3"
    (trace,) = (out / "traces").glob("3d-step*")
    assert "backward, microbatch 3, stage 2" in trace.read_text()
    commbench("plot", out, "--image", "svg")
    strategies, pipeline = (
        (out / "plots" / f"{name}.svg").read_text() for name in ("strategies", "timeline-2")
    )
    assert all(f">{name}" in strategies for name in ("ddp-step", "fsdp-step", "3d-step", "ps-step"))
    assert pipeline.count(">rank 1<") == 3
