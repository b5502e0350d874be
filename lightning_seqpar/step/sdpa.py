"""Answering a model's call of attention, wherever in a step it is made."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.step.boundary import local_part, meet, whole_shaped_output
from lightning_seqpar.step.region import attend_on_shard
from lightning_seqpar.step.requests import Attention, Request
from lightning_seqpar.step.scope import Scope, active_scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, gather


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
    """torch's function of this name, over whole sequences wherever their tokens are held.

    ``layout`` says which batch the tensors are from, in a step that has several.
    """
    scope, attn_mask = active_scope(), gather(attn_mask)
    if scope is None and layout is not None and not layout.is_plain:
        raise RuntimeError("`layout` was given outside a step. There, call `ring_attention` with a process group.")

    def run_locally() -> Tensor:
        q, k, v = (gather(x, "attention") for x in (query, key, value))
        # torch's function is itself overridden inside a step.
        with torch._C.DisableTorchFunction():
            return F.scaled_dot_product_attention(
                q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )

    if scope is None or scope.is_whole or query.ndim < 3 or query.is_nested or key.shape[:-3] != query.shape[:-3]:
        return run_locally()
    if layout is not None and scope.region is None:
        scope = replace(scope, shard=scope.step.shard_for(layout))
    four_dims = partial(_four_dims, scope, query)
    request = Request(
        four_dims(query),
        four_dims(key),
        four_dims(value),
        visible=Reach.of(is_causal, None),
        mask=None if attn_mask is None else four_dims(attn_mask[(None,) * (query.ndim - attn_mask.ndim)], is_mask=True),
        options={"dropout_p": dropout_p, "scale": scale},
        run_locally=lambda: four_dims(run_locally()),
    )
    out = attend(scope, request)
    return out if query.ndim == 4 else out.reshape(*query.shape[:-1], value.shape[-1])


def _four_dims(scope: Scope, query: Tensor, x: Tensor, *, is_mask: bool = False) -> Tensor:
    """Code may fold the heads into the rows, or give them several dimensions."""
    if x.ndim == 4:
        return x
    if is_mask and math.prod(x.shape[:-2]) == 1:
        return x.reshape(1, 1, *x.shape[-2:])
    x = x.expand(*query.shape[:-2], *x.shape[-2:]) if is_mask else x
    rows = scope.region.shard.valid.shape[0] if scope.region is not None and x.ndim == 3 else len(x)
    return x.reshape(rows if len(x) % rows == 0 else len(x), -1, *x.shape[-2:])


def attend(scope: Scope, request: Request) -> Tensor:
    request = request if scope.declared is None else replace(request, declared=scope.declared)
    if scope.region is not None:
        return scope.region.attend(scope.step, request)
    if request.declared.kv == "replicated" or request.q.shape[2] != request.k.shape[2]:
        return _on_context(scope, request)
    shard = scope.resolve() if scope.is_local else None
    return _on_whole(scope, request) if shard is None else _on_step_shard(scope, shard, request)


def _on_context(scope: Scope, request: Request) -> Tensor:
    shard = scope.resolve() if scope.is_local else None
    if shard is not None:
        shard.attention_calls += 1
        if (
            request.declared.kv != "replicated"
            and request.k.shape[2] == shard.layout.local_length != shard.global_length
        ):
            raise NotImplementedError(
                f"{request.q.shape[2]} queries that are not a shard attend to a shard of {request.k.shape[2]} keys. "
                "Gather the keys' source with `gather_sequence` first, or declare `Attention(kv='replicated')` if they "
                "are a context."
            )
    return request.run_locally()


def _on_step_shard(scope: Scope, shard: Shard, request: Request) -> Tensor:
    """The step itself attends, outside any model that the check could look at."""
    local, mask = shard.layout.local_length, request.mask
    if request.k.shape[2] != local:
        return request.run_locally()
    is_unclear = shard.layout.size > 1 and any(local in x.shape[1:-1] for x in scope.step.whole_inputs)
    if is_unclear and request.declared.kv == "auto":
        raise RuntimeError(
            f"These {local} keys may be a shard, or come from a whole batch field that is as long. Say which in "
            "`context_parallel_plan()`, with `Attention(kv='sharded')` or `Attention(kv='replicated')`."
        )
    if mask is None or mask.shape[3] != local or shard.layout.keeps_shape:
        return attend_on_shard(scope.step, shard, request)
    return attend_on_shard(scope.step, shard, request, "keys" if mask.shape[2] == 1 else "local")


def _on_whole(scope: Scope, request: Request) -> Tensor:
    """Shard this one call. The activations around it stay whole."""
    step, q, mask = scope.step, request.q, request.mask
    source = q.parts.placement.shard if isinstance(q, ShardedTensor) else None
    is_sharded = source is not None and source.documents.shape == (len(q), q.shape[2])
    documents = source.documents if source is not None and is_sharded else scope.documents_of((len(q), q.shape[2]))
    is_unusual = request.refusal is not None or (mask is not None and (mask.requires_grad or mask.shape[3] == 1))
    is_as_it_is = documents.is_plain and request.declared == Attention() and scope.text is None
    if (is_as_it_is and step.mesh.context is None) or (is_unusual and not documents.is_packed and scope.text is None):
        step.obstacles += [request.refusal or "Its mask is a learned bias."] * is_unusual
        return request.run_locally()
    shard = source if source is not None and is_sharded else step.inner_shard(documents, q.device, is_row_free=False)
    # A text model's results are told about its padding once, at the end.
    if shard.group is None and not is_sharded and (scope.text is not None or documents.real.all()):
        return attend_on_shard(step, shard, request.mapped(gather))
    step.attended_whole = max(step.attended_whole, 0 if is_sharded else q.shape[2])
    meet(shard, "attention")
    local = request.mapped(lambda x: local_part(x, shard, 2))
    out = whole_shaped_output(attend_on_shard(step, shard, local), shard, 0, 2)
    return out if is_sharded else gather(out, "attention")
