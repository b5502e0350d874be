"""``scaled_dot_product_attention`` on shards."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.distributed.collectives import raw_all_gather
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.reach import Reach, Window
from lightning_seqpar.step.scope import Scope, active_scope
from lightning_seqpar.step.shard import Shard


@dataclass(frozen=True)
class Attention:
    """What shapes cannot tell about the attention inside a module. An entry of ``context_parallel_plan()``.

    Args:
        is_causal: Declares the mask. The one that the module builds for its local length is then not used.
        window: The sliding window of that mask, as in :func:`ring_attention`.
        softcap: A cap on the scores.
        kv: ``"sharded"`` like the queries, or ``"replicated"`` for a context that every rank holds whole.
        kv_repeats: How often the module has repeated each K/V head. Only one copy then travels.
    """

    is_causal: bool | None = None
    window: Window = None
    softcap: float | None = None
    kv: Literal["auto", "sharded", "replicated"] = "auto"
    kv_repeats: int = 1

    def __post_init__(self) -> None:
        Reach.of(True, self.window)
        if self.kv not in ("auto", "sharded", "replicated"):
            raise ValueError(f"`kv={self.kv!r}` is unknown. Choose 'auto', 'sharded' or 'replicated'.")
        if self.window is not None and self.is_causal is None:
            raise ValueError("An `Attention` with a window must say `is_causal=True` or `is_causal=False`.")


def local_mask_error(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} is built for this rank's tokens only, so it cannot say what they see on other ranks. Declare the mask "
        "in `context_parallel_plan()`, as in `{'*.attn': Attention(is_causal=True, window=None)}`. Padding belongs in "
        "the batch's `attention_mask`."
    )


@torch.compiler.disable
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    layout: Layout | None = None,
) -> Tensor:
    """torch's function of this name, over whole sequences when the tensors are shards of them.

    ``layout`` says which batch they are from, in a step that has sharded several.
    """
    scope = active_scope()
    shard = None
    if scope is not None:
        shard = scope.resolve() if layout is None else scope.step.shard_for(layout)
    elif layout is not None and not layout.is_plain:
        raise RuntimeError("`layout` was given outside a step. There, call `ring_attention` with a process group.")
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale}
    # torch's function is itself overridden inside a step.
    with torch._C.DisableTorchFunction():
        if scope is None or shard is None or not reads_shards(scope, shard, query, key, value):
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, enable_gqa=enable_gqa, **options
            )
        if query.ndim == 3:
            mask = attn_mask[:, None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
            return _attend(scope, shard, query[:, None], key[:, None], value[:, None], mask, is_causal, options)[:, 0]
        mask = attn_mask[None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
        return _attend(scope, shard, query, key, value, mask, is_causal, options)


def reads_shards(scope: Scope, shard: Shard, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the keys are a shard of the sequence. Otherwise they are a context, and attention stays local."""
    step, local = scope.step, shard.layout.local_length
    kv = (scope.declared or Attention()).kv
    if kv != "auto":
        return kv == "sharded"
    if key.shape[-2] != local:
        step.context_lengths.add(key.shape[-2])
        shard.attention_calls += query.shape[-2] == local
        return False
    if shard.layout.size == 1:
        return query.shape[-2] == local
    if local in step.context_lengths or any(local in x.shape[1:-1] for x in step.whole_inputs):
        # A context has had this very length, so look at the values: a context's are the same on every rank.
        samples = torch.stack([key.detach().float().sum(-1), value.detach().float().sum(-1)])
        gathered = raw_all_gather(samples[None], 0, shard.group)
        if torch.allclose(gathered, gathered[:1].expand_as(gathered), rtol=1e-4, atol=0) and gathered.any():
            return False
    if query.shape[-2] != local:
        raise NotImplementedError(
            f"{query.shape[-2]} queries that are not a shard attend to a shard of {local} keys. Gather the keys' "
            "source with `gather_sequence` first, or declare `Attention(kv='replicated')` if they are a context."
        )
    return True


def _attend(
    scope: Scope, shard: Shard, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, options: dict
) -> Tensor:
    declared: Attention = scope.declared or Attention()
    if scope.step.probe is not None:
        options["dropout_p"] = 0.0
    if scope.step.is_reference and declared.softcap is None and (mask is not None or declared.is_causal is None):
        return _dense(shard, q, k, v, mask, is_causal, options)
    if declared.is_causal is not None:
        mask, is_causal = None, declared.is_causal
    elif mask is not None and mask.shape[-1] == shard.layout.local_length:
        if is_padding_mask(shard, mask):
            mask = None
        elif shard.layout.local_shape != shard.documents.real.shape:
            raise local_mask_error(f"An `attn_mask` of shape {tuple(mask.shape)}")
    k, v = k[:, :: declared.kv_repeats], v[:, :: declared.kv_repeats]
    extra = {"window": declared.window, "softcap": declared.softcap, "attn_mask": mask}
    return shard.attend(q, k, v, is_causal=is_causal, **extra, **options)


def is_padding_mask(shard: Shard, mask: Tensor) -> bool:
    """Whether a ``[rows, 1, 1, local]`` mask hides only slots that attention skips anyway."""
    if mask.shape != (shard.layout.local_rows, 1, 1, shard.layout.local_length):
        return False
    visible = mask if mask.dtype == torch.bool else mask == 0
    return bool((visible[:, 0, 0] | ~shard.valid).all())


def _dense(
    shard: Shard, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, options: dict
) -> Tensor:
    """torch's own attention with the module's own mask, with documents kept apart."""
    shard.attention_calls += 1
    visible = shard.same_document()[:, None]
    visible = visible.tril() if is_causal else visible
    if mask is not None:
        visible = mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=q.shape[1] != k.shape[1], **options)
