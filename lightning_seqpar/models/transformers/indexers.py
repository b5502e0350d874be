"""Attention modules whose indexer picks each query's keys: DeepSeek's and GLM's DSA, and Qwen4's QSA.

The module's own ``forward`` runs on the shard. Its indexer's scores, its mask and its attention are replaced, since
each of them is length x length.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.layout.tree import Path
from lightning_seqpar.mixing.held import HeldDocuments
from lightning_seqpar.mixing.picking import key_groups, pick_keys
from lightning_seqpar.mixing.sparse import SparseCall, attend_to_picks
from lightning_seqpar.models.arguments import by_name
from lightning_seqpar.models.mixers import Arguments, MixerCall, Tokens
from lightning_seqpar.models.opened import Opened
from lightning_seqpar.models.transformers.attention_interface import OWN_ATTENTION, our_attention
from lightning_seqpar.rng.seeds import draw_seed
from lightning_seqpar.step.deferred import autocast_state
from lightning_seqpar.step.requests import Mixing
from lightning_seqpar.step.scope import Scope, active_scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.verify.readings import Unshardable


def _file_of(module: nn.Module) -> Any:
    return sys.modules[type(module).forward.__module__]


def _spanning(name: str, run: Callable[..., Tensor], *tokens: Tensor) -> Tensor:
    """``run`` takes a shard, its documents, and ``[slots, ...]`` tensors, and returns one."""

    def on_shard(shard: Shard, given: dict[Path, Tensor]) -> Tensor:
        held = HeldDocuments.of(shard.layout, shard.group, shard.device)
        return run(shard, held, *(x.flatten(0, 1) for x in given.values())).unflatten(0, shard.layout.local_shape)

    if len({x.shape[:2] for x in tokens}) > 1:
        raise ValueError(f"The inputs of sparse {name} are for different tokens.")
    scope = active_scope()
    assert scope is not None and scope.region is not None
    return scope.region.mix(Mixing(name, {(at,): x for at, x in enumerate(tokens)}, on_shard))


def _pick_tokens(rotary: str, indexer: Any, given: dict[str, Any]) -> Tensor:
    """DSA: each token has a key, and each query a weight for each of its heads."""
    hidden, size = given["hidden_states"], indexer.qk_rope_head_dim
    q = indexer.wq_b(given["q_resid"]).unflatten(2, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(hidden))[:, :, None]
    rotate = getattr(_file_of(indexer), rotary)
    rotated = rotate(q[..., :size], k[..., :size], *given["position_embeddings"], unsqueeze_dim=2)
    q, k = (torch.cat([front, x[..., size:]], 3) for front, x in zip(rotated, (q, k), strict=True))
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))

    def run(shard: Shard, held: HeldDocuments, q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
        return pick_keys(q, weights, held.route(k), held, indexer.index_topk, 1)

    return _spanning("indexer", run, q, weights, k.squeeze(2))


def _pick_groups(indexer: Any, given: dict[str, Any]) -> Tensor:
    """QSA: a group of neighbouring tokens has the mean of their keys, at the position of the first."""
    rotate, (cos, sin) = _file_of(indexer).apply_rotary_pos_emb, given["position_embeddings"]
    projected = indexer.index_qk_proj(given["hidden_states"]).unflatten(2, (-1, indexer.index_head_dim))
    q, k = projected.split([indexer.index_n_heads, 1], 2)
    q = rotate(indexer.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)

    def run(shard: Shard, held: HeldDocuments, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        groups = key_groups(held, indexer.compress_ratio, q.device)
        keys = indexer.k_layernorm(held.route(k)[groups].float().mean(1).to(k.dtype))
        keys = rotate(keys, cos=held.route(cos)[groups[:, 0]], sin=held.route(sin)[groups[:, 0]], unsqueeze_dim=1)
        weights = q.new_ones(q.shape[:2])
        return pick_keys(q, weights, keys.squeeze(1), held, indexer.token_budget, indexer.compress_ratio)

    return _spanning("indexer", run, q, k, cos, sin)


# By the attention module's class.
_INDEXERS: dict[str, Callable[[Any, dict[str, Any]], Tensor]] = {
    "DeepseekV32Attention": partial(_pick_tokens, "apply_rotary_pos_emb"),
    "GlmMoeDsaAttention": partial(_pick_tokens, "apply_rotary_pos_emb_interleave"),
    **dict.fromkeys(("Qwen4TextAttention", "Qwen4MoeTextAttention", "Qwen4ExpTextAttention"), _pick_groups),
}


def _defining_class(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind))


def is_indexed(module: nn.Module) -> bool:
    kind = _defining_class(module)
    return kind.__module__.startswith("transformers.") and kind.__name__ in _INDEXERS


class Indexed(Opened):
    # GLM's layers hand their picks on to later ones.
    results = (0, 2)
    is_plain_alone = False
    way_out = ""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module, partial(_open, _INDEXERS[_defining_class(module).__name__]))

    def arguments(self, shard: Shard, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        named = by_name(forward, args, kwargs)
        if isinstance(mask := named.get("attention_mask"), Tensor) and mask.ndim == 4:
            raise NotImplementedError(f"{self.name!r} picks its keys itself, and takes no full `attention_mask`.")
        if named.get("output_attentions"):
            raise NotImplementedError(f"{self.name!r} never holds all its weights, so it has no `output_attentions`.")
        return super().arguments(shard, forward, (), named)

    def fall_back(self, cause: Unshardable, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        raise NotImplementedError(f"{self.name!r} is not supported on shards: {cause}.")


def refuse_indexer(kind: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    scope = active_scope()
    if scope is not None and not scope.is_whole:
        raise NotImplementedError(
            f"{kind} picks keys in a way that is not supported on shards. The indexers of DeepSeek-V3.2, GLM's DSA "
            "and Qwen4 are."
        )
    return forward(*args, **kwargs)


def _open(pick: Callable, module: Any, forward: Callable, **given: Any) -> Any:
    picks, file = given.get("prev_topk_indices"), _file_of(module)
    # Older versions of transformers slice the mask, and combine it with what the indexer returns.
    given["attention_mask"] = given["hidden_states"].new_ones(1, 1, 1, 1, dtype=torch.bool)

    @torch.no_grad()
    def index(original: Callable, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal picks
        picks = pick(module.indexer, by_name(original, args, kwargs))
        return picks

    def attend(q: Tensor, k: Tensor, v: Tensor, *, scaling: float, dropout: float, **_: Any) -> Tensor:
        def run(shard: Shard, held: HeldDocuments, q: Tensor, picks: Tensor, *keyed: Tensor) -> Tensor:
            seed = draw_seed("picks", shard.mesh.data_rank, shard.rank) if dropout else 0
            dtype = autocast_state(q.device)[1] or q.dtype
            cast = ([x.to(dtype) for x in each] for each in (keyed, expansions))
            return attend_to_picks(SparseCall(held, picks, scaling, dropout, seed), q.to(dtype), *cast)

        assert picks is not None
        return _spanning(
            "attention", run, q.transpose(1, 2), picks, *(x.transpose(1, 2) for x in (k, v)[: 2 - is_latent])
        )

    is_latent = hasattr(module, "expand_kv")
    expansions = _expansions(module, given["hidden_states"]) if is_latent else ()
    with Swaps() as swaps, our_attention([module.config]):
        if module.indexer is not None:
            swaps.wrap(module.indexer, index)
        if is_latent:
            swaps.set(module, "expand_kv", lambda latent, rotary: (torch.cat([latent, rotary], 3),) * 2)
        if hasattr(file, "build_attention_mask_from_topk"):
            swaps.wrap(file, _no_mask, method="build_attention_mask_from_topk")
        return forward(**given, **{OWN_ATTENTION: attend})


def _no_mask(build: Callable, *args: Any, **kwargs: Any) -> Tensor | None:
    return build(*args, **kwargs) if active_scope() is None else None


def _expansions(module: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices that make k and v of the latent. Those of an identity include any adapter's."""
    projection, rank = module.kv_b_proj, module.kv_lora_rank
    obstacles = {
        "has dropout": any(isinstance(x, nn.Dropout) and x.training and x.p for x in projection.modules()),
        "has a bias": any(name.endswith("bias") for name, _ in projection.named_parameters()),
        "is split by tensor parallelism": any(isinstance(x, DTensor) for x in projection.parameters()),
    }
    if obstacle := next((name for name, applies in obstacles.items() if applies), None):
        raise NotImplementedError(
            f"`kv_b_proj` {obstacle}, so sparse attention cannot apply it to the queries. Leave this layer out of "
            "LoRA's `target_modules` or of the tensor-parallel plan, or set `lora_dropout=0`."
        )
    identity = torch.eye(rank, dtype=like.dtype, device=like.device)[None, None]
    k, v = module.expand_kv(identity, identity.new_zeros(1, 1, rank, module.qk_rope_head_dim))
    return k[0, :, :, : module.qk_nope_head_dim], v[0]
