"""The arithmetic behind the stand-ins for CUDA's and Ascend's operators, for one sequence of [tokens, heads, size]."""

import math

import torch


def band(queries, keys, diagonal, left=None, right=None):
    """[queries, keys], True where a key is at most `left` before and `right` after key `query + diagonal`."""
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - diagonal
    return (distance >= (-math.inf if left is None else -left)) & (distance <= (math.inf if right is None else right))


def _widen(q, *others):
    return [x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, *others)]


def _scores(q, k, visible, scale):
    return (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -math.inf)


def _kept(weights, dropout):
    """Each weight's factor. `dropout` is the probability and a generator for a call's sequences in turn."""
    p, generator = dropout or (0, None)
    return (torch.rand(weights.shape, generator=generator) >= p).double() / (1 - p) if p else 1.0


def seeded_dropout(p, seed):
    return (p, torch.Generator().manual_seed(int(seed))) if p else None


def attend(q, k, v, visible, scale, dropout=None):
    """The output, and each [heads, queries] row's top score and sum of exponentials below it. Empty rows are NaN."""
    wide_q, k, v = _widen(q, k, v)
    scores = _scores(wide_q, k, visible, scale)
    top = scores.amax(-1)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * _kept(scores, dropout), v)
    return out.to(q.dtype), top.float(), (scores - top[..., None]).exp().sum(-1).float()


def differentiate(q, k, v, visible, scale, out, lse, dout, dropout=None):
    """Like the real operators, this believes the `out` and the [heads, queries] `lse` that it is given."""
    dtype, kv_heads = q.dtype, k.shape[1]
    q, k, v, out, dout = _widen(q, k, v, out, dout)
    weights = (_scores(q, k, visible, scale) - lse[..., None]).exp()
    kept = _kept(weights, dropout)
    dscores = weights * (torch.einsum("qhd,khd->hqk", dout, v) * kept - (dout * out).sum(-1).T[..., None]) * scale
    dq = torch.einsum("hqk,khd->qhd", dscores, k)
    dk, dv = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((dscores, q), (weights * kept, dout)))
    return dq.to(dtype), *(x.unflatten(1, (kv_heads, -1)).sum(2).to(dtype) for x in (dk, dv))


def joined(results):
    """Concatenate each of the sequences' results along its first dimension."""
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
