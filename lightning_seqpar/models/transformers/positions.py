"""Positions. A model derives its own from the whole rows, except where those hold several documents."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_seqpar.distributed.collectives import raw_all_reduce
from lightning_seqpar.layout.tree import leaves, map_tensors
from lightning_seqpar.step.boundary import local_part, whole_shaped_output
from lightning_seqpar.step.scope import WHOLE, Scope, active_scope, entered
from lightning_seqpar.step.sharing import shard_for
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.tensor import gather, stand_in
from lightning_seqpar.verify.isolation import isolated, stand_in_weights

_TOKENS = 5


class _Reached(Exception):
    pass


def first_position(
    scope: Scope, backbone: Any, layers: list[nn.Module], forward: Callable, inputs: dict[str, Any]
) -> int:
    """The position that makes a packed document look to the first layer as it does by itself. RoBERTa's is not 0."""
    name = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
    padding = getattr(backbone.config, "pad_token_id", None) or 0
    tokens = gather(inputs[name][:1, :1]).detach().repeat_interleave(_TOKENS, 1)
    tokens = tokens if tokens.is_floating_point() else torch.full_like(tokens, int(padding == 0))

    weights = stand_in_weights(backbone)

    def first_layers_inputs(tokens: Tensor, **positions: Tensor) -> dict[Any, Tensor]:
        def stop(module: nn.Module, args: Any, kwargs: Any) -> None:
            raise _Reached({path: x for path, x in leaves((args, kwargs)) if isinstance(x, Tensor) and x.ndim == 3})

        with (
            isolated(backbone, tokens.device, weights),
            entered(replace(scope, **WHOLE)),
            contextlib.ExitStack() as stack,
        ):
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(stop, with_kwargs=True, prepend=True))
            try:
                with torch.no_grad():
                    # `isolated` puts the modes back.
                    backbone.eval()
                    forward(**{name: tokens}, **positions, use_cache=False)
            except _Reached as reached:
                return reached.args[0]
        return {}

    alone, places = first_layers_inputs(tokens), torch.arange(_TOKENS, device=tokens.device).repeat(1, 2)
    for first in dict.fromkeys((0, padding + 1, 1, 2)):
        packed = first_layers_inputs(torch.cat([tokens, tokens], 1), position_ids=places + first)
        pairs = [(x, packed[path][:, _TOKENS:]) for path, x in alone.items() if x.shape[1] == _TOKENS]
        if all(a.shape != b.shape or (a - b).norm() <= 1e-2 * a.norm() for a, b in pairs):
            return first
    raise NotImplementedError(
        f"{type(backbone).__name__} cannot restart its positions in each packed document, as it does not follow "
        "`position_ids`. Give it one document in each row."
    )


@torch.compiler.disable
def run_rotary(module: Any, forward: Callable, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Make RoPE's tables for this rank's tokens only."""
    scope = active_scope()
    if scope is None or scope.text is None or scope.is_whole:
        return forward(x, position_ids, *args, **kwargs)
    step, positions, shard = scope.step, position_ids, None
    is_per_token = position_ids.shape in (scope.text.shape, (1, scope.text.shape[1]))
    if scope.cuts_text and is_per_token:
        shard = shard_for(scope, position_ids)
        x, positions = stand_in(x), local_part(position_ids, shard, 1)
    if not any(kind in str(module.rope_type) for kind in ("dynamic", "longrope")):
        tables = forward(x, positions, *args, **kwargs)
    else:
        # These take their frequencies from the largest position. On one device that is the whole optimizer batch's.
        if scope.region is not None:
            scope.region.shard.has_pooled = True
        group = step.mesh.context if scope.region else step.mesh.data if step.is_training else None
        largest = raw_all_reduce(position_ids.max(), group, dist.ReduceOp.MAX)
        extended = torch.cat([positions, largest.expand(*positions.shape[:-1], 1)], dim=-1)
        tables = map_tensors(forward(x, extended, *args, **kwargs), lambda table: table[..., :-1, :])
    if shard is None:
        return tables
    rows = shard.layout.local_rows
    return map_tensors(
        tables, lambda table: whole_shaped_output(table.expand(rows, *table.shape[1:]), shard, 0, 1, with_padding=True)
    )


@torch.compiler.disable
def run_with_temperature(module: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """Llama 4 scales the queries of its layers without RoPE by their index, which it counts itself."""
    scope = active_scope()
    if scope is None or scope.text is None or scope.is_whole:
        return forward(*args, **kwargs)

    def scaled(project: Callable, hidden: Tensor) -> Tensor:
        assert scope.text is not None
        positions = scope.region.shard.positions if scope.region else scope.text.positions(hidden.device)
        factors = 1 + module.attn_scale * ((positions + 1) // module.floor_scale).float().log1p()
        return ((queries := project(hidden)) * factors[..., None]).to(queries.dtype)

    with Swaps() as swaps:
        swaps.set(module, "attn_temperature_tuning", False)
        swaps.wrap(module.q_proj, scaled)
        return forward(*args, **kwargs)
