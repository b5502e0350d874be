"""The arguments of a transformers model's call, on shards."""

from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.layout.batch import CUMULATIVE_LENGTHS
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.step.scope import Scope, Step
from lightning_seqpar.step.shard import Shard

_UNSHARDED = "run it inside `with self.unsharded():` on whole sequences"
_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask")


def find_shard(scope: Scope, inputs: dict[str, Any], name: str) -> Shard | None:
    """The shard that a model is called on, or ``None`` if it is called on whole sequences."""
    tokens = next((inputs[key] for key in ("input_ids", "inputs_embeds") if inputs.get(key) is not None), None)
    if scope.is_whole or tokens is None:
        if tokens is not None and any(shard.layout.size > 1 and shard.holds(tokens) for shard in scope.step.shards):
            raise RuntimeError(
                f"{name} runs unsharded here, but its input is a shard of the batch. Give it whole sequences: "
                "`self.gather_sequence(batch['input_ids'])`, or shard by hand with `batch_spec = 'manual'`."
            )
        return None
    if any(tokens is whole for whole in scope.step.whole_inputs):
        return None
    shard = scope.for_inputs([value for value in inputs.values() if isinstance(value, Tensor)]).resolve()
    if shard is None:
        return None
    if tokens.shape[:2] != shard.layout.local_shape:
        raise RuntimeError(
            f"{name} was given tokens of shape {tuple(tokens.shape)}, which is not a shard of {shard.layout}. Do not "
            f"slice a shard: labels are shifted for you. For other inputs use `self.shard_batch`, or {_UNSHARDED}."
        )
    for key in ("past_key_values", "cache", "cache_params", "encoder_hidden_states"):
        if inputs.get(key) is not None:
            raise NotImplementedError(f"{name} was given `{key}`, which does not work on shards: {_UNSHARDED}.")
    keep = inputs.get("logits_to_keep")
    if shard.layout.local_shape != shard.documents.real.shape and (isinstance(keep, Tensor) or keep):
        raise NotImplementedError("`logits_to_keep` would count within each shard. Logits cost nothing until read.")
    for key in CUMULATIVE_LENGTHS:
        if inputs.get(key) is not None and key not in shard.known:
            raise NotImplementedError(f"`{key}` must be in the batch, because documents are read before sharding.")
    return shard


def whole_inputs(shard: Shard, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs as the loader made them, for a model whose backbone will shard them."""
    whole = {}
    for key, value in inputs.items():
        if shard.is_generated(value):
            continue
        if (original := shard.original(value)) is not None:
            value = original
        elif key in _PER_TOKEN and isinstance(value, Tensor) and value.shape[:2] == shard.layout.local_shape:
            value = shard.gather(value)
        whole[key] = value
    known = shard.known
    return whole | {key: known[key] for key in ("attention_mask", "position_ids") if key in known and key not in whole}


def local_inputs(backbone: Any, shard: Shard, inputs: dict[str, Any], step: Step, *, are_whole: bool) -> dict[str, Any]:
    """A backbone's inputs: shards, with global positions, and with no cache."""
    inputs = {key: value for key, value in inputs.items() if key not in CUMULATIVE_LENGTHS}
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
    if are_whole:
        for key, value in inputs.items():
            is_whole = isinstance(value, Tensor) and value.shape[:2] == shard.documents.real.shape
            if is_whole and key not in ("labels", "shift_labels"):
                inputs[key] = shard.shard(value)
        if positions is not None:
            positions = shard.shard(positions, positions.ndim - 1, row_dim=positions.ndim - 2)

    is_ours = "position_ids" in shard.added or "position_ids" not in shard.fields
    if is_ours and (positions is None or positions is shard.positions):
        positions = _positions(backbone, shard, inputs, step)
    inputs["position_ids"] = shard.positions if positions is None and not is_ours else positions

    if mask is None:
        mask = shard.known.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and not step.is_reference:
        _check_padding(shard, mask)
        mask = None
    # Without a mask, transformers would take each jump in a shard's positions for a new document.
    inputs["attention_mask"] = torch.ones_like(shard.valid) if mask is None else mask
    if hasattr(backbone.config, "use_cache"):
        inputs["use_cache"] = False
    return inputs


def _positions(backbone: Any, shard: Shard, inputs: dict[str, Any], step: Step) -> Tensor | None:
    """The positions that the model would give itself on whole sequences."""
    if step.is_reference and not shard.documents.is_packed:
        return None
    embeddings = getattr(backbone, "embeddings", None)
    if embeddings is None or not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return shard.positions
    # RoBERTa and its kin count the tokens that are not padding, from just after the padding index.
    if shard.documents.is_packed or inputs.get("input_ids") is None:
        return shard.positions + embeddings.padding_idx + 1
    whole = shard.whole(inputs["input_ids"], fill=embeddings.padding_idx)
    return shard.shard(embeddings.create_position_ids_from_input_ids(whole, embeddings.padding_idx))


def _check_padding(shard: Shard, mask: Tensor) -> None:
    """Padding was read before sharding, so a mask that hides anything else would be dropped."""
    known = shard.known.get("attention_mask")
    if mask is known or (known is not None and shard.original(mask) is known):
        return
    real = shard.valid if mask.shape == shard.layout.local_shape else to_device(shard.documents.real, mask.device)
    if mask.shape != real.shape or bool((real & (mask == 0)).any()):
        raise NotImplementedError(
            "The model was given an `attention_mask` that hides tokens which the batch does not mark as padding. Put "
            "the mask into the batch as `attention_mask`, where it is read before sharding."
        )
