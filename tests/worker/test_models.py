import pytest
import torch

from commbench.core.models import MODELS
from commbench.worker.models import build_model, loss_of, random_batch

PARAMS = {
    "60m": 59_876_352,
    "resnet152": 60_192_808,
    "resnet50": 25_557_032,
    "alexnet": 61_100_840,
    "tiny": 263_936,
}


@pytest.mark.parametrize("name", MODELS)
def test_size_gradients_and_memory_estimate(name):
    model = build_model(name, seed=0)
    assert sum(p.numel() for p in model.parameters()) == MODELS[name].params == PARAMS[name]

    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    kept = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    inputs, targets = random_batch(name, 1, 32, seed=0)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = loss_of(model(inputs), targets)
    loss.backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert 1 <= MODELS[name].activation_bytes(32) / sum(kept.values()) <= 2.5


def test_the_decoder_does_not_look_ahead():
    model = build_model("tiny", seed=0)
    tokens, _ = random_batch("tiny", 1, 8, seed=0)
    changed = tokens.clone()
    changed[0, 5] = (changed[0, 5] + 1) % 256
    difference = (model(tokens) - model(changed)).abs().amax(dim=(0, 2))
    assert (difference > 1e-6).tolist() == [False] * 5 + [True] * 3
