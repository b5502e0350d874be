"""Running a mixer on whole documents: right for any module, but no faster on more ranks."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_seqpar.mixing.recurrence import cut_pieces
from lightning_seqpar.models.mixers import Mixer, MixerCall, Tokens, first_result
from lightning_seqpar.step.scope import WHOLE, Scope, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.streams import shard_stream

_DECLARE = "A causal `Convolution()` or `Recurrence()` in `context_parallel_plan()` does scale."


class Gathered(Mixer):
    """Gather the inputs, run each document that this rank has a part of, and keep that part.

    Backward gathers and runs again, so only the shard is saved.
    """

    def spread(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        return self.gather(call, scope, shard, tokens, _DECLARE)

    def gather(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens, remark: str) -> Any:
        if cut_pieces(shard.layout).any():
            scope.step.gathered.append(
                f"{self.name!r} runs on whole documents, so on a long one more ranks lower neither its time nor its "
                f"peak memory. {remark}"
            )
        rest: list[Any] = []

        def on_document(*parts: Tensor) -> Tensor:
            output = call({path: part[None] for path, part in zip(tokens, parts, strict=True)})
            rest[:] = output[1:] if isinstance(output, tuple) else ()
            return first_result(output).squeeze(0)

        def on_shard(*local: Tensor) -> Tensor:
            wholes = [shard.gather(x.flatten(0, 1), 0) for x in local]
            # Ranks run different documents, so they must not draw from the generator that they share.
            with entered(replace(scope, **WHOLE)), shard_stream(shard.mesh, shard.device):
                return _own_slots(shard, wholes, on_document).unflatten(0, shard.layout.local_shape)

        if shard.layout.size == 1 or not torch.is_grad_enabled():
            result = on_shard(*tokens.values())
        else:
            with set_checkpoint_early_stop(False):
                result = checkpoint(on_shard, *tokens.values(), use_reentrant=False)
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
