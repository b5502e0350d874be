"""transformers' text models: their documents, their masks as ranges, their loss, and sharding from the ids on."""

import inspect
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from lightning_seqpar.layout.batch import read_documents
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.fields import DESCRIBING, PACKING, TOKENS
from lightning_seqpar.layout.host import to_device
from lightning_seqpar.layout.tree import map_tensors
from lightning_seqpar.models.arguments import by_name
from lightning_seqpar.models.blocks import possible_blocks
from lightning_seqpar.models.shard_choice import with_pool
from lightning_seqpar.models.transformers import positions
from lightning_seqpar.models.transformers.anatomy import backbones, submodels
from lightning_seqpar.models.transformers.attention_interface import our_attention, run_attention_module
from lightning_seqpar.models.transformers.causal_loss import causal_loss
from lightning_seqpar.models.transformers.inputs import CACHES, find_shard, local_result, refuse_a_shard, whole_inputs
from lightning_seqpar.models.transformers.mixer_kinds import adapt_mixers
from lightning_seqpar.step.boundary import local_part, meet, whole_shaped_output
from lightning_seqpar.step.losses import loss_over
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.step.scope import WHOLE, Override, Scope, active_scope, entered, overriding, run_with
from lightning_seqpar.step.scores import LossSettings
from lightning_seqpar.step.shard import Shard, WholeRows
from lightning_seqpar.step.sharing import embed
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import ShardedTensor, gather
from lightning_seqpar.step.wrappers import unwrapped


def adapt_models(models: list[Any], loss: LossSettings, planned_mixers: Container[nn.Module], swaps: Swaps) -> None:
    for model in models:
        texts = backbones(model)
        for part in submodels(model):
            for module in filter(_is_attention, _own_modules(part)) if part._can_set_attn_implementation() else ():
                swaps.wrap(module, run_attention_module, module.config)
            inside = [each for each in texts if each in submodels(part)]
            if part in texts:
                _adapt_layers(part, planned_mixers, swaps)
                swaps.wrap(part, Backbone(part).run)
            if inside:
                swaps.wrap(part, TextModel(part, inside, loss).run)
            elif texts:
                # A vision or audio tower.
                swaps.wrap(part, run_with, WHOLE)
            elif "use_cache" in inspect.signature(part.forward).parameters:
                swaps.wrap(part, _without_cache)


def _without_cache(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """Unless asked for one, a decoder should fill no cache, for which its blocks would have to stay whole."""
    scope, inputs = active_scope(), by_name(forward, args, kwargs)
    if scope is None or scope.is_whole or inputs.get("use_cache") or any(inputs.get(key) is not None for key in CACHES):
        return forward(*args, **kwargs)
    return forward(**{**inputs, "use_cache": False})


def _own_modules(model: Any) -> list[nn.Module]:
    inner = {module for part in submodels(model)[1:] for module in part.modules()}
    return [module for module in model.modules() if module not in inner and module is not model]


def _is_attention(module: nn.Module) -> bool:
    has_config = hasattr(vars(module).get("config"), "_attn_implementation")
    return has_config and (hasattr(module, "is_causal") or "att" in type(module).__name__.lower())


def _own_layers(model: Any) -> Iterator[nn.Module]:
    return (unwrapped(block) for _, block, _ in possible_blocks(model, {}))


def _adapt_layers(backbone: Any, planned_mixers: Container[nn.Module], swaps: Swaps) -> None:
    for name, layer, _ in possible_blocks(backbone, {}):
        adapt_mixers(backbone, name, layer, planned_mixers, swaps)
    for module in backbone.modules():
        if hasattr(module, "rope_type") and list(inspect.signature(module.forward).parameters)[:2] == [
            "x",
            "position_ids",
        ]:
            swaps.wrap(module, positions.run_rotary, module)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            swaps.wrap(module, positions.run_with_temperature, module)


def _tokens(inputs: dict[str, Any]) -> Tensor | None:
    tokens = next((inputs[key] for key in TOKENS if inputs.get(key) is not None), None)
    return tokens if tokens is not None and tokens.ndim == 2 + tokens.is_floating_point() else None


@dataclass(eq=False)
class TextModel:
    """A model that reads text, or that holds one which does. Only the outermost one of a call acts."""

    model: Any
    texts: list[Any]
    loss: LossSettings

    def __post_init__(self) -> None:
        self.name = type(self.model).__name__
        self.accepted = inspect.signature(self.model.forward).parameters.keys()
        self.configs = [text.config for text in self.texts if text._can_set_attn_implementation()]
        self.layers = [layer for text in self.texts for layer in _own_layers(text)]
        self.has_causal_loss = self.model.can_generate() and self.model.loss_function is ForCausalLMLoss

    @torch.compiler.disable
    def run(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        scope = active_scope()
        if scope is None or scope.text is not None:
            return forward(*args, **kwargs)
        inputs = by_name(forward, args, kwargs)
        tokens = _tokens(inputs)
        if scope.is_whole or tokens is None:
            refuse_a_shard(scope, tokens, self.name)
            return forward(*args, **kwargs)
        if scope.is_local:
            shard = find_shard(scope, tokens, inputs, self.name)
            return (
                run_with(WHOLE, forward, **inputs) if shard is None else self._on_shard(scope, shard, forward, inputs)
            )
        if any(inputs.get(key) is not None for key in CACHES) or (
            inputs.get("use_cache") and not torch.is_grad_enabled()
        ):
            # A cache holds whole sequences, as in `generate`.
            return run_with(WHOLE, forward, **map_tensors(inputs, gather))
        if inputs.get("encoder_hidden_states") is not None:
            return forward(**{**inputs, "use_cache": False})
        return self._on_whole(scope, forward, inputs, tuple(tokens.shape[:2]), may_pool=scope.step.settings.pools_rows)

    def _on_shard(self, scope: Scope, shard: Shard, forward: Callable, inputs: dict[str, Any]) -> Any:
        assert shard.sequences is not None
        rows = WholeRows(shard.sequences, scope.step.mesh)
        scope.step.inner_shards[shard.documents, shard.settings, None] = shard
        try:
            whole = whole_inputs(shard, inputs)
            output = self._on_whole(replace(scope, shard=rows), forward, whole, shard.documents.shape, may_pool=False)
        finally:
            rows.forget_graphs()
        return map_tensors(output, partial(local_result, shard))

    def _on_whole(self, scope: Scope, forward: Callable, inputs: dict[str, Any], shape: Any, *, may_pool: bool) -> Any:
        step, rows = scope.step, self._batch_of(scope, inputs, shape)
        known = {} if rows is None else rows.known
        own = {key: gather(inputs[key]) for key in DESCRIBING if inputs.get(key) is not None}
        described = {key: known[key] for key in DESCRIBING if key in known} | own
        is_the_batchs = rows is not None and all(
            x is known.get(key) or x is rows.fields.get(key) for key, x in own.items()
        )
        documents = rows.documents if rows and is_the_batchs else read_documents(shape, described, step.host)
        step.read_by_transformers += [rows] if rows is not None else []

        shifted = inputs.pop("shift_labels", None) if self.has_causal_loss else None
        inputs = {key: value for key, value in inputs.items() if key not in PACKING}
        inputs |= {
            key: described[key]
            for key in ("attention_mask", "position_ids")
            if key in described and key in self.accepted
        }
        inputs |= _with_padding_mask(inputs, documents, self.accepted)
        if shifted is not None and inputs.get("labels") is None:
            inputs["labels"] = shifted
        # Some models would run their last layers on the kept tokens only. Slicing the logits costs nothing.
        keeps_last = (
            type(inputs.get("logits_to_keep")) is int
            and inputs.get("labels") is None
            and inputs.get("return_dict", True)
        )
        kept = inputs.pop("logits_to_keep") if keeps_last and self.has_causal_loss else 0
        passed_along = frozenset(inputs.keys() - self.accepted)
        inner = replace(scope, text=documents, loss=loss_over(self.loss, rows, documents), passed_along=passed_along)
        inner = with_pool(inner, inputs, self.layers) if may_pool else inner
        if step.mesh.context is not None:
            meet(inner.text_shard(_tokens(inputs).device), self.name)  # type: ignore[union-attr]
        calls = sum(shard.attention_calls for shard in step.local_shards)
        with Swaps() as swaps, our_attention(self.configs), entered(inner), overriding(step):
            if self.has_causal_loss:
                swaps.set(
                    self.model, "_loss_function", partial(causal_loss, inner, described.get("attention_mask"), shifted)
                )
            try:
                output = forward(**inputs)
            except (ShardingMismatchError, NotImplementedError) as error:
                # Such a model is sharded if it calls torch's attention. If not, that is the cause of any finding.
                if self.configs or calls != sum(shard.attention_calls for shard in step.local_shards):
                    raise
                raise self._refusal() from error
        is_needed = step.mesh.context is not None or documents.is_packed
        if is_needed and calls == sum(shard.attention_calls for shard in step.local_shards):
            raise self._refusal()
        if kept:
            output.logits = output.logits[:, -kept:]
        return output

    def _refusal(self) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name} computes attention itself, not through transformers' attention interface, so it can be "
            "neither sharded nor packed. Use a model that supports `attn_implementation`."
        )

    def _batch_of(self, scope: Scope, inputs: dict[str, Any], shape: tuple[int, int]) -> Shard | None:
        """The batch's sequences that the call is on. Their documents apply even if the step does not pass them."""
        scope = scope.for_inputs([value for value in inputs.values() if isinstance(value, Tensor)])
        fitting = [shard for shard in scope.candidates if shard.documents.shape == shape]
        is_described = any(inputs.get(key) is not None for key in DESCRIBING)
        if scope.shard is None:
            fitting = [shard for shard in fitting if shard.documents.is_packed and not is_described]
        return scope.resolve() if len(fitting) > 1 else next(iter(fitting), None)


def _with_padding_mask(inputs: dict[str, Any], documents: Documents, accepted: Any) -> dict[str, Tensor]:
    """Without a mask of ones and zeros, transformers would read the documents from the device once more."""
    mask, tokens = inputs.get("attention_mask"), _tokens(inputs)
    is_numbered = isinstance(mask, Tensor) and mask.shape == documents.shape and documents.is_packed
    if "attention_mask" not in accepted or tokens is None or (mask is not None and not is_numbered):
        return {}
    return {"attention_mask": to_device(documents.real, tokens.device).long()}


@dataclass(eq=False)
class Backbone:
    """The part of a text model that holds its layers."""

    model: Any
    first_position: int | None = None

    @torch.compiler.disable
    def run(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        scope = active_scope()
        if scope is None or scope.text is None:
            return forward(*args, **kwargs)
        inputs, documents = by_name(forward, args, kwargs), scope.text
        tokens = _tokens(inputs)
        if tokens is None:
            return forward(*args, **kwargs)
        if tokens.shape[:2] != documents.shape:
            # The model around it has added tokens.
            documents = read_documents((len(tokens), tokens.shape[1]), inputs, scope.step.host)
        if documents.is_packed and inputs.get("position_ids") is None:
            if self.first_position is None:
                self.first_position = positions.first_position(
                    scope, self.model, list(_own_layers(self.model)), forward, inputs
                )
            inputs["position_ids"] = documents.positions(tokens.device) + self.first_position
        if hasattr(self.model.config, "use_cache"):
            inputs["use_cache"] = False
        scope, calls = replace(scope, text=documents), {x: x.attention_calls for x in scope.step.inner_shards.values()}
        with entered(replace(scope, loss=None)):
            output = forward(**inputs)
        used = [shard for shard in scope.step.inner_shards.values() if shard.attention_calls > calls.get(shard, 0)]
        return _sharded_output(scope, documents, used, output)


def _sharded_output(scope: Scope, documents: Documents, used: list[Shard], output: Any) -> Any:
    """``used`` are the shards that the layers have run on."""
    hidden = output[0]
    if getattr(output, "router_logits", None):
        # A balance loss is a product of means over all tokens, which the shards' own losses do not add up to.
        output.router_logits = map_tensors(output.router_logits, partial(_whole_router_logits, used))

    def sharded(x: Tensor) -> Tensor:
        if isinstance(x, ShardedTensor) or x.ndim != 3 or x.shape[:2] != documents.shape:
            return x
        shard = scope.text_shard(x.device, shares=False)
        is_local = shard.layout.size == 1 and shard.layout.keeps_shape
        return whole_shaped_output(x if is_local else local_part(x, shard, 1), shard, 0, 1)

    # Also on one device, so that the head and the loss are chunked, and a read of the padding is noticed.
    if isinstance(output, tuple):
        return sharded(hidden), *output[1:]
    output[next(iter(output))] = sharded(hidden)
    if getattr(output, "hidden_states", None):
        output.hidden_states = map_tensors(output.hidden_states, sharded)
    return output


def _whole_router_logits(shards: list[Shard], x: Tensor) -> Tensor:
    """transformers collects them with hooks inside the layers."""
    flat = gather(x).flatten(0, -2)
    fitting = [shard for shard in shards if len(flat) == shard.valid.numel() and not isinstance(x, ShardedTensor)]
    if len(fitting) > 1:
        raise NotImplementedError("`output_router_logits` needs all layers on one layout, and this model's are not.")
    return fitting[0].gather(flat, 0) if fitting else gather(x)


def _embedding(function: Callable, ids: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("max_norm") or kwargs.get("scale_grad_by_freq") or type(weight) not in (Tensor, nn.Parameter):
        return function(ids, weight, *args, **kwargs)
    return embed(lambda own: function(own, weight, *args, **kwargs), ids)


TEXT_OVERRIDES: dict[Callable, Override] = {F.embedding: torch.compiler.disable(_embedding)}
