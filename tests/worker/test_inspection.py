"""What is made of a model before any rank starts. tests/cli has the same through the command."""

import sys

import pytest
import torch

from commbench.core.errors import UsageError
from commbench.core.plan import Inspection
from commbench.worker.crashes import explain
from commbench.worker.inspection import inspect_model
from commbench.worker.peers import Peers
from driving import skip_without_hub


def profile(name, batch=None, seq=None):
    events = []
    peers = Peers(0, 1, torch.device("cpu"), "gloo", None)
    inspect_model(Inspection(None, None, name, batch, seq, "float32"), peers, events.append)
    return events[-1].model


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(result, arguments="", stem=None):
        path = tmp_path / f"{stem or tmp_path.name}.py"
        head = "import torch\nfrom torch import nn\nnet, x = nn.Linear(3, 2), torch.ones(5, 3)\n"
        path.write_text(f"{head}def build({arguments}):\n    return {result}\n")
        return f"{path}:build"

    return write


@pytest.mark.parametrize(
    "result",
    [
        "net, x",
        "net, (x,)",
        "[net, [x], None]",
        "net, {'input': x}",
        "net, x, torch.sum",
        "nn.LazyLinear(2), x",
        "nn.Bilinear(3, 1, 2), (x, x[:, :1])",
    ],
)
def test_the_forms_that_build_may_return(written, result):
    found = profile(written(result))
    assert (found.gradient_bytes, found.batch, found.unused_tensors) == (32, 5, 0)


def test_an_outputs_own_loss_comes_before_its_other_tensors(written):
    wrap = "type('M', (nn.ModuleList,), dict(forward=lambda s, x: {%r: s[0](x), 'b': s[1](x)}))"
    built = f"{wrap}([net, nn.Linear(3, 1)]), x"
    assert profile(written(built % "loss", stem="with_loss")).unused_tensors == 2
    assert profile(written(built % "a", stem="without_loss")).unused_tensors == 0


def test_batch_seq_and_device_go_to_a_function_that_takes_them(written):
    name = written("net, torch.ones(seq, batch, 3, device=device)", "device, batch=2, seq=9")
    assert [(one.batch, one.seq) for one in (profile(name), profile(name, 4, 7))] == [
        (2, 9),
        (4, 7),
    ]


@pytest.mark.parametrize(
    ("result", "arguments", "note"),
    [
        ("net, x", "", "assume a batch of 5, the first input's"),
        ("net, x", "batch=4", "fits no input's shape"),
        ("net, x, lambda out, head=nn.Linear(2, 1): head(out).sum()", "batch=5", "12 B of train"),
    ],
)
def test_what_may_mislead_gets_a_note(written, result, arguments, note):
    (found,) = profile(written(result, arguments)).notes
    assert note in found


def test_an_output_that_hides_its_tensors_from_ddp_rules_out_a_static_graph(written):
    boxed = "type('M', (nn.ModuleList,), dict(forward=lambda s, x: slice(s[0](x))))([net])"
    hidden = written(f"{boxed}, x, lambda box: box.stop.sum()", stem="boxed")
    assert "no tensor in a slice" in profile(hidden).static_graph_obstacle
    assert profile(written("net, x")).static_graph_obstacle is None


def test_a_file_with_a_librarys_name_leaves_the_library_alone(written):
    assert profile(written("net, x", stem="random")).batch == 5
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize(
    ("result", "flags", "cause"),
    [
        ("net", {}, "not Linear"),
        ("net, x, None, None", {}, "not 4 values"),
        ("x, net", {}, "must be a torch.nn.Module"),
        ("net, x, x", {}, "the third value is a Tensor"),
        ("net, x, nn.MSELoss()", {}, "gets the output alone"),
        ("net, x, lambda out: out", {}, r"not shape \(5, 2\)"),
        ("net, x, lambda out: out.sum().item()", {}, "one element"),
        ("net, x, lambda out: out.sum().detach()", {}, "no gradient"),
        ("net, x * torch.nan", {}, "first loss is nan"),
        ("net.requires_grad_(False), x", {}, "no parameter that needs a gradient"),
        ("nn.Embedding(3, 2, sparse=True), x.long()", {}, "sparse"),
        ("net, x", {"batch": 2}, "a batch of 5, not 2"),
        ("net, x", {"seq": 2}, "a seq argument"),
    ],
)
def test_a_model_that_cannot_be_timed_is_refused_with_the_cause(written, result, flags, cause):
    with pytest.raises(UsageError, match=cause):
        profile(written(result), **flags)


def test_a_missing_function_or_module_is_named(written):
    with pytest.raises(UsageError, match="has no function make"):
        profile(written("net, x").replace(":build", ":make"))
    with pytest.raises(UsageError, match="no module nowhere"):
        profile("nowhere.near:build")


@pytest.mark.parametrize(
    ("result", "ending"),
    [("net, x.T", "cannot be multiplied"), ("net, (", "SyntaxError"), ("exit(4)", "SystemExit: 4")],
)
def test_a_traceback_has_none_of_our_frames(written, result, ending):
    with pytest.raises((Exception, SystemExit)) as caught:
        profile(written(result))
    details = explain(caught.value, only_model_ran=True).traceback
    assert ending in details.splitlines()[-1]
    assert "/commbench/worker/" not in details and "importlib" not in details


def test_bert_is_built_from_its_config():
    skip_without_hub("google-bert/bert-base-uncased")
    found = profile("hf:google-bert/bert-base-uncased", seq=4)
    assert (found.gradient_bytes, found.batch, found.unused_tensors) == (4 * 109_514_298, 1, 0)


def test_without_the_extra_the_error_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install"):
        profile("hf:any")
