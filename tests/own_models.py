"""Models as a user would write them."""

import torch
from torch import nn


class Awkward(nn.Module):
    """Tied, frozen and unused parameters, buffers, and two types."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(500, 32)
        self.frozen = nn.Linear(32, 32).requires_grad_(False)
        self.norm = nn.BatchNorm1d(32)
        self.unused = nn.Linear(32, 7)
        self.narrow = nn.Linear(32, 32).to(torch.bfloat16)
        self.head = nn.Linear(32, 500, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, scale):
        hidden = self.norm(self.frozen(self.tokens(tokens))) * scale
        return {"logits": self.head(self.narrow(hidden.bfloat16()).float())}


AWKWARD_PARAMS = 500 * 32 + 2 * 33 * 32 + 64 + 33 * 7
AWKWARD_GRADIENT_BYTES = 4 * (500 * 32 + 64 + 33 * 7) + 2 * 33 * 32


def build(batch=6):
    targets = torch.randint(500, (batch,))
    inputs = {"tokens": torch.randint(500, (batch,)), "scale": 0.5}
    return Awkward(), inputs, lambda output: nn.functional.cross_entropy(output["logits"], targets)


def plain():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2)), torch.randn(5, 8)


def fails_on_one_rank():
    if torch.distributed.get_rank() == 1:
        raise KeyError("no shard for this rank")
    return plain()


class Skipping(nn.ModuleList):
    def forward(self, hidden):
        for index, layer in enumerate(self):
            if index == 0 or torch.rand(()) < 0.6:
                hidden = layer(hidden)
        return hidden


def skips_layers():
    return Skipping(nn.Linear(8, 8) for _ in range(5)), torch.randn(5, 8)


def seeded():
    torch.manual_seed(0)
    return plain()


def fussy():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(), nn.Conv2d(4, 2, 3))
    model[3].unused = nn.Linear(2, 2)
    return model, torch.randn(4, 3, 8, 8)
