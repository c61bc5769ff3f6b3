"""Hugging Face decoders, adapters, compilation, and models that are built in shards."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from commbench.core.models import Adaptation
from commbench.worker.models import load_trainable
from driving import WATCH_STRATEGY, commbench, flat, in_ranks, suite_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft")

RANKS, SEQ, BATCH, RATE = 4, 8, 2, 0.05
WIDTH, LAYERS, WORDS = 32, 4, 64
SHAPE = {
    **{"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": LAYERS},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": WORDS},
}
ARCHITECTURES = {
    "Llama": {"dtype": "bfloat16"},
    # Norms within its heads, and tied embeddings.
    "Qwen3": {"tie_word_embeddings": True},
    # It scales its embeddings and its logits.
    "Granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
}
BOTH = {"name": "3d-step", "tp": 2, "pp": 2}
FSDP = {"name": "fsdp-step", "layers_per_group": 1}
LAYOUTS = {
    "llama": ("Llama", BOTH | {"schedule": "1f1b"}),
    "tied-tp": ("Qwen3", {"name": "3d-step", "tp": 2}),
    "tied-pp": ("Qwen3", {"name": "3d-step", "pp": 2, "schedule": "interleaved"}),
    "tied-both": ("Qwen3", BOTH | {"schedule": "gpipe"}),
    "scaled": ("Granite", {"name": "3d-step", "pp": 2, "schedule": "1f1b"}),
    "adapters": ("Llama", FSDP | {"lora": 4, "accumulate": 2}),
    "half-base": ("Llama", FSDP | {"lora": 4, "param_dtype": "auto"}),
}
GPT2 = f"hf:{Path(__file__).parent / 'tiny-gpt2'}"


def decoder(folder, name):
    (folder / name).mkdir(exist_ok=True)
    kind = {"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"]}
    (folder / name / "config.json").write_text(json.dumps(SHAPE | kind | ARCHITECTURES[name]))
    return f"hf:{folder / name}"


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    tables = [table | {"model": decoder(folder, name)} for name, table in LAYOUTS.values()]
    tables.append({"name": "ddp-step", "model": GPT2, "chunks": "default"})
    unfit = [{"name": "3d-step", "tp": 4, "model": one} for one in ("resnet50", tables[0]["model"])]
    shared = {"seq": SEQ, "batch": BATCH, "optimizer": "momentum", "link": "native"}
    suite = suite_of(folder, *tables, *unfit, **shared, ranks=RANKS, iters=1, warmup=0)
    env = in_ranks(folder, WATCH_STRATEGY.format(rate=RATE, folder=folder))
    (folder / "plant" / "imports").write_text("peft transformers.models.llama.modeling_llama")
    done = commbench("run", suite, "--out", folder / "out", "--format", "json", env=env)
    rows = dict(zip([*LAYOUTS, "gpt2"], json.loads(done.stdout), strict=True))
    return rows, folder, flat(done.stderr)


@pytest.mark.parametrize("layout", list(LAYOUTS)[:-1])
def test_loss_and_parameters_equal_one_process(launched, layout, tmp_path_factory):
    rows, folder, _ = launched
    row, number = rows[layout], list(LAYOUTS).index(layout)
    saved = [torch.load(folder / f"{number}-{rank}.pt") for rank in range(RANKS)]
    assert (row["status"], row["checked_against"]) == ("ok", "one-process")
    # Results do not have the temporary folder's path.
    name = f"hf:{tmp_path_factory.getbasetemp() / 'decoders0' / Path(row['model']).name}"
    shape, how = (name, BATCH, SEQ), Adaptation(lora=row["lora"])
    made = [load_trainable(*shape, seed, torch.device("cpu"), how) for seed in range(row["dp"])]
    model, tokens = made[0].model, torch.cat([one.kwargs["input_ids"] for one in made])
    start = parameters_to_vector(model.parameters()).detach()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9), []
    for _ in range(sum(saved[0][0])):
        losses.append(model(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: weight for _, held, _ in saved for name, weight in held.items()}
    joined = parameters_to_vector(weights[name] for name, _ in model.named_parameters())
    alone = parameters_to_vector(model.parameters()).detach()
    assert len(losses) >= 3 and (joined - alone).norm() < 1e-3 * (alone - start).norm()
    last = model(input_ids=tokens, labels=tokens).loss.item()
    found = [float(one) for *_, one in saved if one is not None]
    assert abs(sum(found) / len(found) - last) < 1e-2 * (losses[0].item() - last)


def test_counted_bytes_match_each_formula(launched):
    sent = {name: row["sent_by_collective"] for name, row in launched[0].items()}
    hidden, logits = 4 * BATCH * SEQ * WIDTH, 4 * BATCH * SEQ * WORDS
    # Per layer: two sums forward, and one backward for each of five matrices split by columns.
    assert sent["llama"] == {
        "allreduce": (7 * LAYERS / 2 + 1) * hidden,
        "allgather": logits / 2,
        "send": hidden,
    }
    # The tied embeddings' gradient is summed between the first and the last stage.
    assert sent["tied-pp"]["allreduce"] == 4 * WORDS * WIDTH / 2
    row = launched[0]["adapters"]
    assert sent["adapters"]["reduce-scatter"] == 2 * row["size_bytes"] * 3 / 4
    assert row["global_batch"] == 2 * BATCH * RANKS
    assert row["tokens_per_s"] == pytest.approx(row["global_batch"] * SEQ / row["time_s"])


def test_a_frozen_half_precision_base_runs_with_float32_adapters(launched):
    row, full = launched[0]["half-base"], launched[0]["adapters"]
    assert (row["status"], row["dtype"]) == ("ok", "float32") and row["compute_s"]
    assert row["sent_by_collective"]["allgather"] < 0.35 * full["sent_by_collective"]["allgather"]


def test_ddp_sends_tied_embeddings_once(launched):
    row = launched[0]["gpt2"]
    assert (row["status"], row["seq"], row["find_unused"]) == ("ok", SEQ, False)
    params = (100 + 8 + 2) * 16 + 12 * 16**2 + 13 * 16
    assert sum(row["bucket_bytes"]) == 4 * row["params"] == 4 * params


def test_a_suite_skips_what_does_not_apply_and_ends_with_one_verdict(launched):
    rows, folder, stderr = launched
    assert "Skipped" in stderr and "not resnet50" in stderr and "key-value heads" in stderr
    tied = [row for row in rows.values() if "Qwen3" in row["model"]]
    fastest = max(tied, key=lambda row: row["tokens_per_s"])
    for text in (stderr, flat(commbench("show", folder / "out").stdout)):
        verdict = text.partition("Strategies for")[2].partition("The fastest is")[2][:40]
        assert "Their batches differ" in text
        assert ("TP=2" in verdict, "PP=2" in verdict) == (fastest["tp"] > 1, fastest["pp"] > 1)


@pytest.mark.shared(
    FSDP | {"model": "tiny", "seq": SEQ, "zero": "3,2", "link": "native"},
    code=1,
    plant="""
        from commbench.benchmarks.fsdp.workload import FullySharded
        from commbench.worker.rank_runner import RankRunner
        around(RankRunner, "has_room")(lambda *_: False)
        @around(FullySharded, "forward_backward")
        def _(real, self, end_phase):
            if self.case.zero == 2:
                self._trainable.model.blocks[0].set_gradient_divide_factor(1.0)
                self._trainable.model.blocks[0].set_force_sum_reduction_for_comms(True)
            return real(self, end_phase)
    """,
)
def test_a_model_that_is_built_in_shards_is_still_checked(outcome):
    good, bad = outcome.rows
    assert (good["status"], good["checked_against"], bad["status"]) == ("ok", "shards", "wrong")
    assert "differs by 100% from the mean of the ranks' own" in bad["reason"]
    assert "built in shards" in flat(outcome.stderr)


@pytest.mark.shared(
    {"name": "ddp-step", "model": "gpt:layers=2,hidden=256,heads=2,vocab=64,positions=8"}
    | {"compile": "off,on", "chunks": "64K,1M,none", "link": "native"},
    # Generating and building kernels would take minutes, so the graphs run as they are.
    plant="""
        @around(torch._TorchCompileInductorWrapper, "__call__")
        def _(real, self, graph, inputs, **more):
            with (folder / f"graphs-{dist.get_rank()}").open("a") as file:
                print(len(graph.graph.nodes), file=file)
            return graph
    """,
)
def test_each_cap_gets_graphs_of_its_own(outcome):
    assert [(row["compile"], bool(row["compile_s"]), row["status"]) for row in outcome.rows] == [
        *[(False, False, "ok")] * 3,
        *[(True, True, "ok")] * 2,
    ]
    # The single bucket comes last. Its graph is split only after the first MiB.
    *small, one, other = map(int, (outcome.folder / "graphs-0").read_text().split())
    assert len(small) > 3 and max(one, other) > 2 * max(small)


def test_experts_that_only_some_ranks_use_are_refused(tmp_path):
    (tmp_path / "experts.py").write_text(
        """
import torch
class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pick = torch.initial_seed() % 2
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
    def forward(self, given):
        return self.experts[self.pick](given)
def build():
    return torch.nn.Sequential(Layer(), Layer()), torch.randn(1, 4)
"""
    )
    done = commbench("fsdp-step", "--model", "experts.py", cwd=tmp_path, code=2)
    assert "as in a mixture of experts" in flat(done.stderr)


@pytest.mark.parametrize(
    ("text", "cause"), [("def make(): ...", "no function build"), ("def build(:", "line 1")]
)
def test_a_mistake_in_a_models_file_needs_no_torch(tmp_path, text, cause):
    (tmp_path / "mine.py").write_text(f"{text}\nraise SystemExit('it was run')")
    done = commbench("ddp-step", "--model", "mine.py", cwd=tmp_path, code=2)
    assert cause in done.stderr and "Building" not in done.stderr
    assert ("docs/models.md" in done.stderr) == ("function" in cause)
