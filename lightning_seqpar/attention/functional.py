"""Context-parallel attention as plain functions, usable with ``torch.distributed`` alone."""

from typing import Any

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from lightning_seqpar.attention.groups import Memo, attend_by_groups
from lightning_seqpar.attention.ring import Ring
from lightning_seqpar.distributed.collectives import Group, group_rank, group_size
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.kernels.select import check_kernel_name
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.layout.reach import Reach, Window
from lightning_seqpar.rng.seeds import draw_seed

_FORMATS = {"bhsd": "b h s d", "bshd": "b s h d", "sbhd": "s b h d", "sbh": "s b (h d)", "thd": "(b s) h d"}


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Layout,
    group: Group,
    is_causal: bool = True,
    window: Window = None,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Attention in which each rank is sent the K/V spans that its queries read. See :func:`hybrid_attention`."""
    options |= {"is_causal": is_causal, "window": window, "scale": scale}
    return hybrid_attention(q, k, v, layout=layout, group=group, ulysses_size=1, **options)


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Layout,
    group: Group,
    is_causal: bool = True,
    window: Window = None,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Attention in which each rank takes all tokens of some heads. See :func:`hybrid_attention`."""
    options |= {"is_causal": is_causal, "window": window, "scale": scale}
    return hybrid_attention(q, k, v, layout=layout, group=group, ulysses_size=layout.size, **options)


@torch.compiler.disable
def hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Layout,
    group: Group,
    ulysses_size: int,
    is_causal: bool = True,
    window: Window = None,
    scale: float | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    attn_mask: Tensor | None = None,
    visible: Mask | None = None,
    tensor_format: str = "bhsd",
    num_heads: int | None = None,
    kernel: str = "auto",
    head_groups: int | None = None,
    memo: Memo | None = None,
) -> Tensor:
    """Ulysses among each ``ulysses_size`` neighbouring ranks, and a ring between those groups.

    Documents never see each other. Padding and added slots are never read, and their output is zero.

    Args:
        q: This rank's queries, ``[rows, heads, local, size]``.
        k: Its keys. Their head count must divide the queries'.
        v: Its values. Their head size may differ.
        layout: The layout that the tensors were sharded by.
        group: A process group of ``layout.size`` ranks; ``None`` is the default group, or no group for one rank.
        ulysses_size: 1 for a plain ring, ``layout.size`` for plain Ulysses.
        is_causal: Whether a query sees only itself and earlier keys.
        window: ``(left, right)`` keys around a query, or ``W`` for the last ``W`` keys with the query's own.
        scale: The scores' factor; by default one over the root of the head size.
        chunk_size: Attend only within chunks of this many tokens, counted from each document's start.
        softcap: Scores become ``softcap * tanh(score / softcap)``.
        sinks: ``[heads]`` logits that join each softmax's denominator. Their gradient is this rank's part of the sum.
        dropout_p: Attention dropout, with a mask that differs between ranks.
        attn_mask: A boolean (True is visible) or additive mask over the whole rows, which applies as well:
            ``[S, S]``, ``[rows, S, S]`` or ``[rows, 1 or heads, S, S]``.
        visible: The keys that each query sees, in place of ``is_causal`` and ``window``.
        tensor_format: ``"bhsd"``, ``"bshd"``, ``"sbhd"``, ``"sbh"`` or ``"thd"``, for the inputs and the result.
        num_heads: The number of query heads, which ``"sbh"`` does not show.
        kernel: The kernel's name, or ``"auto"``.
        head_groups: Work through about this many groups of heads in turn, so that sums and transfer buffers exist for
            one group at a time. By default there is one for every 256 MiB of queries.
        memo: Where the strategy's activation checkpointing keeps the result for a recomputation.
    """
    check_kernel_name(kernel)
    if group is None and layout.size > 1 and dist.is_initialized():
        group = dist.group.WORLD
    if group_size(group) != layout.size:
        raise ValueError(f"The layout is for {layout.size} ranks, but the group has {group_size(group)}.")
    if ulysses_size not in divisors(layout.size):
        raise ValueError(
            f"`ulysses_size={ulysses_size}` does not divide the {layout.size} ranks. "
            f"Choose from {divisors(layout.size)}."
        )
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"`dropout_p={dropout_p}` must lie between 0 and 1.")
    for name, value in (("chunk_size", chunk_size), ("softcap", softcap), ("head_groups", head_groups)):
        if value is not None and value <= 0:
            raise ValueError(f"`{name}={value}` must be positive, or None.")

    pattern = _FORMATS.get(tensor_format.lower())
    if pattern is None:
        raise ValueError(f"`tensor_format={tensor_format!r}` is unknown. Choose from {list(_FORMATS)}.")
    q, k, v = _as_slots(q, k, v, pattern, layout, num_heads)
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"`sinks` must hold one logit for each of the {q.shape[1]} heads, not {tuple(sinks.shape)}.")

    seed = draw_seed("attention", dist.get_rank() if dist.is_initialized() else 0) if dropout_p else 0
    ring = Ring(
        layout=layout if chunk_size is None else layout.chunked(chunk_size),
        reach=visible or Reach.of(is_causal, window),
        group=group,
        members=range(layout.size),
        rank=group_rank(group),
        scoring=Scoring(q.shape[2] ** -0.5 if scale is None else scale, softcap, None, dropout_p, seed),
        mask=None if attn_mask is None else _whole_mask(attn_mask, layout, q),
        kernel=kernel,
        kernels_used=kernels_used(layout),
    )
    out = attend_by_groups(ring, ulysses_size, q, k, v, sinks, wanted=head_groups, memo=memo)
    return rearrange(out, f"(b s) h d -> {pattern}", b=layout.local_rows)


def kernels_used(layout: Layout) -> set[str]:
    """The names of the kernels that have run attention on this layout, on this rank."""
    return layout.derived("kernels used", set)


def _as_slots(q: Tensor, k: Tensor, v: Tensor, pattern: str, layout: Layout, num_heads: int | None) -> list[Tensor]:
    """q, k and v as ``[slots, heads, size]``, in the dtype that attention runs in."""
    shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
    sizes: list[dict[str, int]] = [{}, {}, {}]
    if "(h d)" in pattern:
        if num_heads is None:
            raise ValueError("`tensor_format='sbh'` does not show the heads. Pass `num_heads`.")
        kv_heads = k.shape[-1] * num_heads // q.shape[-1]
        sizes = [{"h": num_heads}, {"h": kv_heads}, {"h": kv_heads}]
    try:
        q, k, v = (
            rearrange(x, f"{pattern} -> (b s) h d", b=layout.local_rows, s=layout.local_length, **size)
            for x, size in zip((q, k, v), sizes, strict=True)
        )
    except RuntimeError:
        raise ValueError(
            f"q, k and v must be shards of the form [{pattern}] with b={layout.local_rows} rows and "
            f"s={layout.local_length} tokens, as the layout says, but their shapes are {shapes}."
        ) from None
    if q.shape[2] != k.shape[2] or k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(
            "q and k must have one head size, and k and v one head count that divides q's, but their shapes are "
            f"{shapes}."
        )
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        return [x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v)]
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    return [q, k, v]


def _whole_mask(mask: Tensor, layout: Layout, q: Tensor) -> Tensor:
    if mask.requires_grad:
        raise NotImplementedError("An `attn_mask` that needs a gradient, such as a learned bias, is not supported.")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"`attn_mask` must be boolean or floating-point, not {mask.dtype}.")
    shaped = mask[None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    allowed = ((1, layout.rows), (1, q.shape[1]), (1, layout.length), (layout.length,))
    if shaped.ndim != 4 or any(size not in sizes for size, sizes in zip(shaped.shape, allowed, strict=True)):
        raise ValueError(
            f"`attn_mask` has shape {tuple(mask.shape)}, but must cover the whole rows: [S, S], [B, S, S] or "
            f"[B, 1 or H, S, S] with B={layout.rows}, H={q.shape[1]} and S={layout.length}."
        )
    return shaped.to(q.device).expand(layout.rows, -1, layout.length, layout.length)
