import json

import pytest
import torch

import commbench as api
import own_models
from commbench.worker.models import build_model, loss_of, random_batch
from driving import QUICK, commbench, flat, in_ranks, needs_pacing, rows_of

TINY = ("ddp-step", "--model", "tiny", "--seq", 16)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return commbench(*TINY, "--iters", 6, "--out", folder), folder


@needs_pacing
def test_it_ends_with_a_sentence_for_each_link(sweep):
    done, _ = sweep
    first, second = flat(done.stdout.split("\n\n")[-1]).split(". On the ")
    assert first.startswith("On the native link") and second.startswith("emulated 2.5gbit link")
    for sentence in (first, second):
        assert "bucket_cap_mb=" in sentence or "nothing measurably beats the default" in sentence
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "warn" not in done.stderr.lower()


def test_every_cap_reports_its_figures_and_real_buckets(sweep):
    rows = rows_of("show", sweep[1])
    tensors = len(list(build_model("tiny", 0).parameters()))
    for row in rows:
        assert row["status"] == "ok" and row["params"] == 263_936
        assert sum(row["bucket_bytes"]) == row["size_bytes"] == 4 * row["params"]
        assert row["samples_per_s"] == pytest.approx(2 / row["time_s"])
        assert row["overlap_lo"] <= row["overlap"] <= row["overlap_hi"]
        assert all(
            row[key] > 0 for key in ("forward_s", "backward_s", "optimizer_s", "broadcast_s")
        )
        assert 0 <= row["timeline_overlap"] <= 1
        if row["chunk_bytes"] == 0:
            assert row["buckets"] == tensors
        if row["buckets"] == 1:
            assert row["timeline_overlap"] == 0
    assert {1, tensors} <= {row["buckets"] for row in rows}
    assert "default" in {row["chunking"] for row in rows}


def test_phases_fill_the_step_and_the_hook_sees_the_reported_buckets(sweep):
    (run,) = api.load(sweep[1])
    for result in run.results:
        phases = sum(result.samples[f"{name}_s"] for name in ("forward", "backward", "optimizer"))
        assert (phases <= result.samples["time_s"]).all()
        sent = [span for span in result.timelines[1] if span.name == "transfer" and span.step == 0]
        assert len(sent) == len(result.facts.bucket_bytes)


def test_plot_draws_the_overlap_figure(sweep):
    drawn = commbench("plot", sweep[1]).stdout.split()
    assert drawn == [str(sweep[1] / "plots" / f"{name}.png") for name in ("overlap", "timeline")]


@pytest.mark.parametrize(
    ("knobs", "momentum"),
    [
        ("--global-batch 6", 0),
        ("--global-batch 12 --accumulate 2 --bucket-view --static-graph --optimizer momentum", 0.9),
    ],
)
def test_replicas_equal_one_process_on_the_joined_batch(tmp_path, knobs, momentum):
    watch = f"""
        from torch.optim.optimizer import register_optimizer_step_post_hook
        rates = []
        def save(optimizer, *rest):
            (group,) = optimizer.param_groups
            rates.append(group["lr"])
            state = rates, [p.detach() for p in group["params"]]
            torch.save(state, {str(tmp_path)!r} + f"/rank{{dist.get_rank()}}.pt")
        register_optimizer_step_post_hook(save)
    """
    words = (*TINY, "--ranks", 3, *knobs.split(), "--link", "native", "--chunks", "0,default")
    commbench(*words, *QUICK, "--out", tmp_path / "out", env=in_ranks(tmp_path, watch))

    batches = [random_batch("tiny", 2, 16, seed=rank) for rank in range(3)]
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    model = build_model("tiny", seed=0)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    rates, _ = torch.load(tmp_path / "rank0.pt", weights_only=True)
    assert 0 in rates
    optimizer = torch.optim.SGD(model.parameters(), lr=max(rates), momentum=momentum)
    for _ in filter(None, rates):
        loss_of(model(inputs), targets).backward()
        optimizer.step()
        model.zero_grad()
    alone = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    for rank in range(3):
        _, saved = torch.load(tmp_path / f"rank{rank}.pt", weights_only=True)
        replica = torch.nn.utils.parameters_to_vector(saved)
        # Against the distance travelled, since the parameters themselves hardly move.
        assert (replica - alone).norm() < 1e-3 * (alone - start).norm()


def test_compressions_optimizers_and_accumulation_are_axes_of_one_sweep(tmp_path):
    knobs = ("--compress", "none,fp16,bf16,powersgd", "--optimizer", "sgd,adamw")
    words = (*TINY, "--link", "native", "--chunks", "16K/256K", "--accumulate", 3, *knobs)
    done = commbench(*words, *QUICK, "--out", tmp_path, "--format", "json")
    rows = {(row["compress"], row["optimizer"]): row for row in json.loads(done.stdout)}
    assert len(rows) == flat(done.stderr).count("On the native link (gradient accumulation 3") == 8
    for (compress, _), row in rows.items():
        assert (row["status"], row["chunking"]) == ("ok", "uneven") and row["buckets"] > 2
        assert row["samples_per_s"] == pytest.approx(3 * 2 / row["time_s"])
        share = row["wire_bytes"] / row["size_bytes"]
        assert share == {"none": 1, "fp16": 0.5, "bf16": 0.5}.get(compress, min(share, 0.05))
        assert (row["timeline_overlap"] is None) == (compress == "powersgd")
    (run,) = api.load(tmp_path)
    for result in run.results:
        first = [span.name for span in result.timelines[0] if span.step == 0]
        assert first.count("backward") == 3
        assert first.count("transfer") == len(result.facts.bucket_bytes)


def test_the_check_fires_when_gradients_are_not_averaged(tmp_path):
    fault = """
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
        DDP = torch.nn.parallel.DistributedDataParallel
        build, register = DDP.__init__, DDP.register_comm_hook
        def without_averaging(self, *arguments, **more):
            build(self, *arguments, **more)
            register(self, None, noop_hook)
        DDP.__init__, DDP.register_comm_hook = without_averaging, lambda *arguments: None
    """
    # The hardest case: a model whose function gives every rank the same weights and batch.
    model = ("ddp-step", "--model", f"{own_models.__file__}:seeded")
    words = (*model, "--link", "native", "--chunks", "default", *QUICK, "--out", tmp_path / "out")
    (row,) = rows_of(*words, env=in_ranks(tmp_path, fault), code=1)
    assert row["status"] == "wrong" and "replicas differ" in row["reason"]


def test_buffers_travel_in_the_full_step_alone_and_may_differ(tmp_path):
    watch = f"""
        import commbench.worker.models as models
        plain = models.build_model
        def with_buffers(name, seed):
            return torch.nn.Sequential(plain(name, seed), torch.nn.BatchNorm1d(16))
        models.build_model = with_buffers
        DDP = torch.nn.parallel.DistributedDataParallel
        forward = DDP.forward
        def watched(self, *inputs):
            with open({str(tmp_path / "log")!r}, "a") as log:
                print(self.require_backward_grad_sync, self.will_sync_module_buffers(), file=log)
            return forward(self, *inputs)
        DDP.forward = watched
    """
    words = (*TINY, "--link", "native", "--chunks", "0,default", *QUICK, "--out", tmp_path / "out")
    rows = rows_of(*words, env=in_ranks(tmp_path, watch))
    assert {row["status"] for row in rows} == {"ok"}
    assert set((tmp_path / "log").read_text().splitlines()) == {"True True", "False False"}


def test_caps_that_do_not_fit_together_run_in_parts_and_each_part_is_freed(tmp_path):
    watch = """
        import weakref
        from commbench.worker.device import Device
        Device.free_bytes = lambda self, placement: 9 * 2**20
        DDP, alive = torch.nn.parallel.DistributedDataParallel, weakref.WeakSet()
        build = DDP.__init__
        def counted(self, *arguments, **more):
            alive.add(self)
            assert len(alive) <= 4, "wrappers of an earlier part are still held"
            build(self, *arguments, **more)
        DDP.__init__ = counted
    """
    words = (*TINY, "--link", "native", "--chunks", "16K..512K,default,none", "--precision", "bf16")
    more = (*QUICK, "--out", tmp_path / "out", "--format", "json")
    done = commbench(*words, *more, env=in_ranks(tmp_path, watch))
    rows = json.loads(done.stdout)
    assert len(rows) == 8 and sum(row["best"] for row in rows) == 1
    assert [row["buckets"] for row in rows if row["chunking"] == "none"] == [1]
    assert {(row["precision"], row["dtype"]) for row in rows} == {("bfloat16", "float32")}
    assert "chosen by exposed time" in flat(done.stderr)


def test_a_batch_too_large_for_memory_is_skipped(tmp_path):
    rows = rows_of("ddp-step", "--batch", 10**6, "--link", "native", "--out", tmp_path)
    assert len(rows) == 6
    assert all(row["status"] == "skipped" and "memory" in row["reason"] for row in rows)
