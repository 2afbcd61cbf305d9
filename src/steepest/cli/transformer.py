"""A small transformer that predicts the next character."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional

from steepest.cli.text import Batch


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        # A bias on the keys would get only rounding error for a gradient, which Adam scales up to full steps.
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        packed = self.query_key_value(self.attention_norm(hidden))
        query, key, value = packed.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        output: torch.Tensor = hidden + self.mlp(hidden)
        return output


class Transformer(nn.Module):
    """Maps tokens shaped (batch, time), with time up to `context`, to logits for the token after each."""

    def __init__(self, vocabulary: int, context: int, width: int = 256, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        logits: torch.Tensor = self.head(self.norm(self.blocks(hidden)))
        return logits

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Cross-entropy, in nats a character."""
        return functional.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def mean_loss(self, batches: Iterable[Batch]) -> float:
        return torch.stack([self.loss(*batch) for batch in batches]).mean().item()
