"""Models in the styles that people write by hand. None of them knows of the library."""

import torch
import torch.nn.functional as F
from torch import nn

from tests import tiny

WIDTH, HEADS = 32, 4


def attend(q, k, v, **options):
    q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(3 * q, k, v, **options).transpose(1, 2).flatten(2)


class SmallBlock(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH), nn.Dropout(dropout))

    def forward(self, x):
        x = x + self.out(attend(*self.qkv(self.norm(x)).chunk(3, 2), is_causal=True))
        return x + self.mlp(x)


class SmallGPT(nn.Module):
    """As nanoGPT is built: its parts in a dict, learned positions, a tied head, and the loss inside."""

    def __init__(self, block=SmallBlock, vocabulary=tiny.VOCABULARY, length=64):
        super().__init__()
        parts = {"tokens": nn.Embedding(vocabulary, WIDTH), "places": nn.Embedding(length, WIDTH)}
        parts |= {"blocks": nn.ModuleList([SmallBlock(), block()]), "norm": nn.LayerNorm(WIDTH)}
        self.body, self.head = nn.ModuleDict(parts), nn.Linear(WIDTH, vocabulary, bias=False)
        self.body.tokens.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.body.tokens(ids) + self.body.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.body.blocks:
            x = block(x)
        x = self.body.norm(x)
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class RotaryBlock(nn.Module):
    """It is given a table that is longer than the sequence, and takes the rows that it needs."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, turns):
        rows, length, _ = x.shape
        q, k, v = (layer(self.norm(x)).view(rows, length, -1, WIDTH // HEADS) for layer in (self.q, self.k, self.v))
        turns = turns[:length].view(1, length, 1, -1)
        q, k = (torch.view_as_real(torch.view_as_complex(y.unflatten(3, (-1, 2))) * turns).flatten(3) for y in (q, k))
        out = F.scaled_dot_product_attention(
            3 * q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        return x + self.out(out.transpose(1, 2).reshape(rows, length, -1))


class SmallLlama(nn.Module):
    """As the Llama 3 of Lightning's tensor-parallel example is built: blocks in a dict, and complex RoPE."""

    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(tiny.VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.layers = nn.ModuleDict({str(number): RotaryBlock() for number in range(2)})
        self.head = nn.Linear(WIDTH, tiny.VOCABULARY, bias=False)
        angles = torch.arange(128)[:, None] * 100 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, ids):
        x = self.tokens(ids)
        for layer in self.layers.values():
            x = layer(x, self.turns)
        return self.head(self.norm(x)).float()
