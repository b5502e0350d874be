"""Dense fp64 attention, written without any of the library's code."""

import torch


def visibility(rows, length, *, before=None, is_causal=True, window=None, chunk_size=None):
    """[rows, length, length]: True where a query sees a key."""
    visible = torch.zeros(len(rows), length, length, dtype=torch.bool)
    if isinstance(window, int):
        window = (window - 1, window - 1)
    for number, documents in enumerate(rows):
        start = before[number] if before else 0
        for size in documents:
            query, key = torch.arange(size)[:, None], torch.arange(size)
            seen = key <= query if is_causal else torch.ones(size, size, dtype=torch.bool)
            if window:
                seen &= (key >= query - window[0]) & (key <= query + window[1])
            if chunk_size:
                seen &= key // chunk_size == query // chunk_size
            visible[number, start : start + size, start : start + size] = seen
            start += size
    return visible


def attention(q, k, v, visible, *, scale=None, softcap=None, sinks=None, attn_mask=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = visible[:, None]
    if attn_mask is not None:
        attn_mask = attn_mask[:, None] if attn_mask.ndim == 3 else attn_mask
        if attn_mask.dtype == torch.bool:
            visible = visible & attn_mask
        else:
            scores = scores + attn_mask
    scores = scores.masked_fill(~visible, -1e30)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] * visible) @ v
