"""Running a module that mixes tokens outside attention on whole documents."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_seqpar.layout.batch import rows_and_length
from lightning_seqpar.layout.fields import PACKING
from lightning_seqpar.layout.tree import Path, leaves, map_tensors, rebuild
from lightning_seqpar.step.scope import WHOLE, Scope, active_scope, entered, run_with
from lightning_seqpar.step.shard import Settings, Shard
from lightning_seqpar.step.streams import shard_stream
from lightning_seqpar.step.tensor import gather

# These describe padding and packing, and a lone document has neither.
_DROPPED = ("attention_mask", *PACKING)


@torch.compiler.disable
def run_gathered(name: str, dim: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """Gather the inputs, run each document that this rank has a part of, and keep that part.

    Backward gathers and runs again, so only the shard is saved.
    """
    scope = active_scope()
    if scope is None or scope.is_whole:
        return forward(*args, **kwargs)
    args, kwargs = map_tensors((args, kwargs), gather)
    shard = scope.resolve() if scope.is_local else _whole_rows(scope, dim, (args, kwargs))
    if shard is None:
        return forward(*args, **kwargs)
    shard.attention_calls += 1
    if shard.layout.is_plain and scope.region is None:
        return run_with(WHOLE, forward, *args, **kwargs)

    call = args, {key: None if key in _DROPPED else value for key, value in kwargs.items()}
    local = tuple(shard.valid.shape)
    inputs = {path: x for path, x in leaves(call) if isinstance(x, Tensor) and rows_and_length(x, dim) == local}
    if not inputs:
        raise ValueError(f"`Gather(dim={dim})` found no shard of {shard.layout} among the inputs of {name!r}.")
    run = partial(_run_on_documents, scope, shard, name, dim, forward, call, inputs)
    if scope.region is None:
        return run()

    def run_on_first(count: int) -> Any:
        cut_args, cut_kwargs = rebuild(
            call, {path: x.narrow(dim, 0, count).narrow(int(dim == 0), 0, 1) for path, x in inputs.items()}
        )
        return run_with(WHOLE, forward, *cut_args, **cut_kwargs)

    return scope.region.mix(name, run, run_on_first, next(iter(inputs.values())), dim)


def _whole_rows(scope: Scope, dim: int, call: tuple) -> Shard | None:
    """Outside the blocks every rank has the whole rows, and only their documents have to be kept apart."""
    x = next((x for _, x in leaves(call) if isinstance(x, Tensor) and rows_and_length(x, dim) != (0, 0)), None)
    if x is None:
        return None
    step, documents = scope.step, scope.documents_of(rows_and_length(x, dim))
    if step.mesh.context is None and not step.settings.remove_padding:
        return step.inner_shard(documents, x.device, is_row_free=False)
    return Shard(documents, Settings(), step.mesh.without_context(), x.device, step.host)


def _run_on_documents(
    scope: Scope, shard: Shard, name: str, dim: int, forward: Callable, call: tuple, inputs: dict[Path, Tensor]
) -> Any:
    axes = (int(dim == 0), dim)
    rest: list[Any] = []

    def on_document(*parts: Tensor) -> Tensor:
        changes = {path: part[None].movedim((0, 1), axes) for path, part in zip(inputs, parts, strict=True)}
        document_args, document_kwargs = rebuild(call, changes)
        output = forward(*document_args, **document_kwargs)
        # Other results, such as a recurrence's last state, would belong to one document only.
        rest[:] = [None] * (len(output) - 1) if isinstance(output, tuple) else []
        result = output[0] if isinstance(output, tuple) else output
        if not isinstance(result, Tensor) or rows_and_length(result, dim) != (1, len(parts[0])):
            raise ValueError(
                f"{name!r} must return one value for each token along dimension {dim} to run under `Gather`. "
                "Name the module around it instead."
            )
        return result.movedim(axes, (0, 1))[0]

    def on_shard(*local: Tensor) -> Tensor:
        wholes = [shard.gather(x.movedim(axes, (0, 1)).flatten(0, 1), 0) for x in local]
        # Ranks run different documents, so they must not draw from the generator that they share.
        with entered(replace(scope, **WHOLE)), shard_stream(shard.mesh, shard.device):
            slots = _own_slots(shard, wholes, on_document)
        return slots.unflatten(0, shard.layout.local_shape).movedim((0, 1), axes)

    if shard.layout.size == 1 or not torch.is_grad_enabled():
        result = on_shard(*inputs.values())
    else:
        with set_checkpoint_early_stop(False):
            result = checkpoint(on_shard, *inputs.values(), use_reentrant=False)
    return (result, *rest) if rest else result


def _own_slots(shard: Shard, wholes: list[Tensor], on_document: Callable[..., Tensor]) -> Tensor:
    pieces, spans = shard.layout.pieces, shard.layout.spans_of(shard.rank)
    held = [span for span in zip(spans.piece, spans.place, spans.length, strict=True) if pieces.document[span[0]] >= 0]
    documents = sorted({piece for piece, _, _ in held})
    # One split, not a slice for each document: each slice would get a whole-length gradient.
    edges = [int(pieces.token[piece] + end) for piece in documents for end in (0, pieces.length[piece])]
    sizes = [stop - start for start, stop in zip([0, *edges], [*edges, len(wholes[0])], strict=True)]
    split = [whole.split(sizes)[1::2] for whole in wholes]
    parts = []
    for (piece, own), *document in zip(groupby(held, key=lambda span: span[0]), *split, strict=True):
        result = on_document(*document)
        parts += [result.narrow(0, int(place - pieces.place[piece]), int(length)) for _, place, length in own]
    # A rank that holds only padding must still reach the parameters and the gather in backward.
    values = torch.cat(parts or [on_document(*(whole[:1] for whole in wholes))[:0]])
    valid = shard.valid.flatten()
    with_zero = F.pad(values, (0, 0) * (values.ndim - 1) + (1, 0))
    return with_zero.index_select(0, valid.cumsum(0) * valid)
