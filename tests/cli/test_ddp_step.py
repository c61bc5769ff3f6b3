import re

import pytest
import torch

import commbench as api
import own_models
from commbench.worker.models import build_model, loss_of, random_batch
from driving import QUICK, commbench, flat, in_ranks, needs_pacing, rows_of, suite_of

TINY = ("ddp-step", "--model", "tiny", "--seq", 16)
TABLE = {"name": "ddp-step", "model": "tiny", "seq": 16, "link": "native"}


def own(function):
    return {"name": "ddp-step", "model": f"{own_models.__file__}:{function}", "link": "native"}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return commbench(*TINY, "--iters", 6, "--out", folder), folder


@needs_pacing
def test_it_ends_with_a_sentence_for_each_link(sweep):
    done, _ = sweep
    first, second = flat(done.stdout).split("On the ")[1:]
    assert first.startswith("native link") and second.startswith("emulated 2.5gbit link")
    assert "the step takes" in second
    assert "bucket_cap_mb=" in second or "Nothing is measurably faster than the default" in second
    assert done.stdout.count("\nlink ") == 2 and done.stdout.count("Note:") <= 2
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


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    """After each step, every rank saves the learning rates so far and its weights."""
    folder = tmp_path_factory.mktemp("three")
    watch = """
        from torch.optim.optimizer import register_optimizer_step_post_hook
        rates = {0: [], 0.9: []}
        def save(optimizer, *rest):
            (group,) = optimizer.param_groups
            rates[momentum := group["momentum"]].append(group["lr"])
            state = rates[momentum], [p.detach() for p in group["params"]]
            torch.save(state, folder / f"{momentum:g}-{dist.get_rank()}.pt")
        register_optimizer_step_post_hook(save)
    """
    other = {"accumulate": 2, "bucket_view": True, "static_graph": True, "optimizer": "momentum"}
    tables = TABLE | {"global_batch": 6}, TABLE | {"global_batch": 12} | other
    suite = suite_of(folder, *tables, ranks=3, chunks="0,default")
    commbench("run", suite, *QUICK, "--out", folder / "out", env=in_ranks(folder, watch))
    return folder / "plant"


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_replicas_equal_one_process_on_the_joined_batch(on_three_ranks, momentum):
    saved = [torch.load(on_three_ranks / f"{momentum}-{n}.pt", weights_only=True) for n in range(3)]
    batches = [random_batch("tiny", 2, 16, seed=rank) for rank in range(3)]
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    model = build_model("tiny", seed=0)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    rates, _ = saved[0]
    assert 0 in rates
    optimizer = torch.optim.SGD(model.parameters(), lr=max(rates), momentum=momentum)
    for _ in filter(None, rates):
        loss_of(model(inputs), targets).backward()
        optimizer.step()
        model.zero_grad()
    alone = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    for _, weights in saved:
        replica = torch.nn.utils.parameters_to_vector(weights)
        # Relative to the size of the update, because the parameters themselves hardly change.
        assert (replica - alone).norm() < 1e-3 * (alone - start).norm()


@pytest.mark.shared(
    TABLE
    | {"chunks": "16K/256K", "accumulate": 3}
    | {"compress": "none,fp16,bf16,powersgd", "optimizer": "sgd,adamw"}
)
def test_compressions_optimizers_and_accumulation_are_axes_of_one_sweep(outcome):
    rows = {(row["compress"], row["optimizer"]): row for row in outcome.rows}
    verdicts = flat(outcome.stderr).count("On the native link (gradient accumulation 3")
    assert len(rows) == verdicts == 8
    for (compress, _), row in rows.items():
        assert (row["status"], row["chunking"]) == ("ok", "uneven") and row["buckets"] > 2
        assert row["samples_per_s"] == pytest.approx(3 * 2 / row["time_s"])
        share = row["wire_bytes"] / row["size_bytes"]
        assert share == {"none": 1, "fp16": 0.5, "bf16": 0.5}.get(compress, min(share, 0.05))
        assert (row["timeline_overlap"] is None) == (compress == "powersgd")
    (run,) = outcome.runs
    for result in run.results:
        first = [span.name for span in result.timelines[0] if span.step == 0]
        assert first.count("backward") == 3
        assert first.count("transfer") == len(result.facts.bucket_bytes)


@pytest.mark.shared(
    TABLE | {"chunks": "0,default"},
    plant="""
        import commbench.worker.models as models
        @around(models, "build_model")
        def _(real, name, seed):
            return torch.nn.Sequential(real(name, seed), torch.nn.BatchNorm1d(16))
        @around(torch.nn.parallel.DistributedDataParallel, "forward")
        def _(real, self, *inputs):
            with (folder / "log").open("a") as log:
                log.write(f"{self.require_backward_grad_sync} {self.will_sync_module_buffers()}\\n")
            return real(self, *inputs)
    """,
)
def test_buffers_are_sent_only_in_the_full_step_and_may_differ(outcome):
    assert {row["status"] for row in outcome.rows} == {"ok"}
    assert set((outcome.folder / "log").read_text().splitlines()) == {"True True", "False False"}


@pytest.mark.shared(
    TABLE | {"chunks": "16K..512K,default,none", "precision": "bf16"},
    plant="""
        import weakref
        from commbench.worker.device import Device
        around(Device, "free_bytes")(lambda real, self, placement: 9 * 2**20)
        alive = weakref.WeakSet()
        @around(torch.nn.parallel.DistributedDataParallel, "__init__")
        def _(real, self, *arguments, **more):
            alive.add(self)
            (folder / f"alive-{len(alive)}").touch()
            real(self, *arguments, **more)
    """,
)
def test_caps_that_do_not_fit_together_run_in_parts_and_each_part_is_freed(outcome):
    rows = outcome.rows
    assert max(path.name for path in outcome.folder.glob("alive-*")) == "alive-4"
    assert len(rows) == 8 and sum(row["best"] for row in rows) == 1
    assert [row["buckets"] for row in rows if row["chunking"] == "none"] == [1]
    assert {(row["precision"], row["dtype"]) for row in rows} == {("bfloat16", "float32")}
    assert "chosen by exposed time" in flat(outcome.stderr)


@pytest.mark.shared({"name": "ddp-step", "batch": 10**6, "link": "native"})
def test_a_batch_too_large_for_memory_is_skipped(outcome):
    assert len(outcome.rows) == 6
    assert all(row["status"] == "skipped" and "memory" in row["reason"] for row in outcome.rows)


@pytest.mark.shared({"name": "tune", "model": "gpt:layers=9000,hidden=8192", "link": "native"})
def test_tune_skips_a_model_too_large_for_memory_and_recommends_nothing(outcome):
    (row,) = outcome.rows
    assert (row["status"], row["recommended"]) == ("skipped", False)


@pytest.mark.shared(
    # The hardest case: a model whose function gives every rank the same weights and batch.
    own("seeded") | {"chunks": "default"},
    code=1,
    plant="""
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
        DDP = torch.nn.parallel.DistributedDataParallel
        @around(DDP, "__init__")
        def _(real, self, *arguments, **more):
            real(self, *arguments, **more)
            self.register_comm_hook(None, noop_hook)
    """,
)
def test_the_check_fires_when_gradients_are_not_averaged(outcome):
    (row,) = outcome.rows
    assert row["status"] == "wrong" and "replicas differ" in row["reason"]


@pytest.mark.shared(
    own("build")
    | {"batch": 4, "chunks": "0,default"}
    | {"static_graph": "off,on", "bucket_view": "off,on", "accumulate": "1,2"}
)
def test_an_awkward_model_trains_in_step_with_and_without_a_static_graph(outcome):
    assert len(outcome.rows) == 16
    for row in outcome.rows:
        assert (row["status"], row["batch"], row["dtype"]) == ("ok", 4, "bfloat16+float32")
        assert row["params"] == own_models.AWKWARD_PARAMS
        assert row["size_bytes"] == sum(row["bucket_bytes"]) == own_models.AWKWARD_GRADIENT_BYTES
        assert row["buckets"] == (7 if row["chunk_bytes"] == 0 else 2)
        assert row["find_unused"] != row["static_graph"]
    assert "leaves 2 parameter tensors unused" in flat(outcome.stderr)


@pytest.mark.shared(own("skips_layers") | {"bucket_view": "off,on", "iters": 12})
def test_a_model_that_skips_layers_at_random_is_noticed_and_trains_in_step(outcome):
    assert {(row["status"], row["find_unused"]) for row in outcome.rows} == {("ok", True)}


@pytest.mark.shared(
    own("build") | {"name": "tune", "compress": "bf16", "iters": 9, "batch": 4},
    # Steps with the default's buckets lose far more time than any noise could.
    plant="""
        @around(torch.nn.parallel.DistributedDataParallel, "forward")
        def _(real, self, *inputs, **named):
            time.sleep(0.2 * self.bucket_bytes_cap_default)
            return real(self, *inputs, **named)
    """,
)
def test_tune_beats_a_slow_default_and_the_line_to_paste_builds_those_buckets(outcome):
    (row,) = (row for row in outcome.rows if row["recommended"])
    assert row["gain_lo"] > 0
    (line,) = re.findall(r"^    (DistributedDataParallel\(.*)$", outcome.stderr, re.MULTILINE)
    arguments = eval(line, {"model": None, "DistributedDataParallel": lambda model, **named: named})
    key = "bucket_cap_mb_list" if row["chunking"] == "uneven" else "bucket_cap_mb"
    switches = {"gradient_as_bucket_view": row["bucket_view"], "static_graph": row["static_graph"]}
    expected = {key: row["bucket_cap_mb"], "find_unused_parameters": True} | switches
    assert arguments == {name: value for name, value in expected.items() if value is not False}
    assert f"{row['gain']:.1%} less time than" in flat(outcome.stderr)


@needs_pacing
@pytest.mark.shared(
    TABLE | {"chunks": "0,default", "bucket_view": "off,on", "link": "native,5gbit", "iters": 3},
    plant="""
        DDP = torch.nn.parallel.DistributedDataParallel
        def log(name, text):
            if dist.get_rank() == 0:
                with (folder / name).open("a") as file:
                    file.write(text)
        @around(DDP, "__init__")
        def _(real, self, *arguments, **more):
            log("wrappers", "w")
            real(self, *arguments, **more)
        @around(DDP, "forward")
        def _(real, self, *inputs):
            log("steps", str(int(self.gradient_as_bucket_view)))
            return real(self, *inputs)
    """,
)
def test_listed_settings_take_turns_and_links_share_their_wrappers(outcome):
    assert {(row["samples"], row["passes"]) for row in outcome.rows} == {(3, 3)}
    assert (outcome.folder / "wrappers").read_text() == "wwww"
    # On each link: three passes, and the timelines.
    assert (outcome.folder / "steps").read_text().count("01") >= 2 * 4
