"""A GPT-style decoder: learned positions, pre-norm blocks, an untied output layer, no dropout."""

import torch
from torch import nn

from commbench.core.models import Transformer


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, 3, self.head_width))
        query, key, value = heads.transpose(1, 2).unbind(3)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        expanded = nn.functional.gelu(self.mlp_in(self.mlp_norm(hidden)))
        output: torch.Tensor = hidden + self.mlp_out(expanded)
        return output


class Decoder(nn.Module):
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.blocks = nn.Sequential(*(Block(shape.width, shape.heads) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        self.output = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.blocks(self.tokens(tokens) + self.positions(places))
        logits: torch.Tensor = self.output(self.norm(hidden))
        return logits
