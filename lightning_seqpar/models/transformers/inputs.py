"""The arguments and results of a transformers model's call, in a step that has asked for shards."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_seqpar.layout.fields import CUMULATIVE_LENGTHS, IGNORE_INDEX, PER_TOKEN, TARGETS
from lightning_seqpar.step.boundary import local_part, row_dim_of, whole_shaped_output
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.scope import Scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, derive, gather

_UNSHARDED = "run it inside `with self.unsharded():` on whole sequences"
CACHES = ("past_key_values", "cache", "cache_params")


def refuse_a_shard(scope: Scope, tokens: Tensor | None, name: str) -> None:
    if any(shard.is_local and shard.layout.size > 1 and shard.holds(tokens) for shard in scope.step.shards):
        raise RuntimeError(
            f"{name} runs unsharded here, but its input is a shard of the batch. Give it whole sequences: "
            "`self.gather_sequence(batch['input_ids'])`, or shard by hand with `batch_spec = 'manual'`."
        )


def find_shard(scope: Scope, tokens: Tensor, inputs: dict[str, Any], name: str) -> Shard | None:
    """The shard that a model is called on, or ``None`` if it is called on whole sequences."""
    if any(tokens is whole for whole in scope.step.whole_inputs):
        return None
    shard = scope.for_inputs([value for value in inputs.values() if isinstance(value, Tensor)]).resolve()
    if shard is None or not shard.is_local:
        return None
    if tokens.shape[:2] != shard.layout.local_shape:
        raise RuntimeError(
            f"{name} was given tokens of shape {tuple(tokens.shape)}, which is not a shard of {shard.layout}. Do not "
            f"slice a shard: labels are shifted for you. For other inputs use `self.shard_batch`, or {_UNSHARDED}."
        )
    for key in (*CACHES, "encoder_hidden_states"):
        if inputs.get(key) is not None:
            raise NotImplementedError(f"{name} was given `{key}`, which does not work on shards: {_UNSHARDED}.")
    keep = inputs.get("logits_to_keep")
    if not shard.layout.keeps_shape and (isinstance(keep, Tensor) or keep):
        raise NotImplementedError("`logits_to_keep` would count within each shard. Logits cost nothing until read.")
    for key in CUMULATIVE_LENGTHS:
        if inputs.get(key) is not None and key not in shard.known:
            raise NotImplementedError(f"`{key}` must be in the batch, because documents are read before sharding.")
    return shard


def whole_inputs(shard: Shard, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs as the loader made them. Embeddings stay sharded in memory."""
    whole = {}
    for key, value in inputs.items():
        is_local = isinstance(value, Tensor) and value.shape[:2] == shard.layout.local_shape
        if shard.is_generated(value):
            continue
        if key == "labels" and is_local:
            value = shard.whole_labels(value)
        elif (original := shard.original(value)) is not None:
            value = original
        elif key == "inputs_embeds" and is_local:
            value = whole_shaped_output(gather(value), shard, 0, 1, with_padding=True)
        elif key in PER_TOKEN and is_local:
            value = shard.gather(value, fill=IGNORE_INDEX if key in TARGETS else 0)
        whole[key] = value
    return whole


def local_result(shard: Shard, x: Tensor) -> Tensor:
    """This rank's part of a per-token result. Logits stay deferred."""
    if x.ndim < 3 or x.shape[:2] != shard.documents.shape:
        shard.has_pooled |= x.ndim > 1
        return gather(x)
    shard.results[local := _local_part(shard, x)] = None
    return local


def _local_part(shard: Shard, x: Tensor) -> Tensor:
    if row_dim_of(x, shard, 1) != 0:
        return shard.shard(gather(x))
    if isinstance(x, ShardedTensor) and x.parts.deferred is not None:
        return derive(x, placement=replace(Placement.local(shard.layout.local_shape), order=x.parts.placement.order))
    return local_part(x, shard, 1)
