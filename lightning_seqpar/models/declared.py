"""Mixers that a ``Convolution()`` or a ``Recurrence()`` describes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_seqpar.layout.batch import rows_and_length
from lightning_seqpar.layout.tree import Path, leaves
from lightning_seqpar.mixing.batching import DocumentBatches
from lightning_seqpar.mixing.convolution import convolve
from lightning_seqpar.mixing.recurrence import Scan, recur
from lightning_seqpar.models.arguments import by_name
from lightning_seqpar.models.mixers import Arguments, Mixer, MixerCall, Tokens, first_result
from lightning_seqpar.models.plan import Convolution, Recurrence
from lightning_seqpar.step.scope import Scope
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.streams import shard_stream
from lightning_seqpar.verify.declarations import Probe, check_convolution, check_recurrence
from lightning_seqpar.verify.isolation import with_tensors


class _Declared(Mixer):
    """With a ``module``, the description is a claim about it, which is checked before it is relied on."""

    module: nn.Module | None
    _is_checked = False
    # What follows the first result in the tuple that it returns, if it returns one.
    _rest: tuple | None = None

    def _first(self, output: Any) -> Tensor:
        self._rest = output[1:] if isinstance(output, tuple) else None
        return first_result(output)

    def _output(self, result: Tensor) -> Any:
        return result if self._rest is None else (result, *self._rest)

    def _check(self, scope: Scope, shard: Shard, entry: Any, check: Callable[[Probe], None]) -> None:
        if self.module is not None and scope.step.settings.verify and not self._is_checked:
            check(Probe(self.name, self.module, entry, scope, shard))
            self._is_checked = True

    def _own_stream(self, shard: Shard) -> AbstractContextManager:
        return nullcontext() if self.module is None else shard_stream(shard.mesh, shard.device)


class Convolved(_Declared):
    # Entries after the last token's, as `Conv1d(padding=kernel_size - 1)` gives them for its caller to cut off.
    _tail = 0

    def __init__(self, name: str, entry: Convolution, module: nn.Module | None) -> None:
        super().__init__(name, entry.dim)
        self.entry, self.module = entry, module
        layers = [x for x in module.modules() if isinstance(x, nn.Conv1d)] if module is not None else []
        if entry.width is None and not layers:
            raise ValueError(f"{name!r} holds no `Conv1d`, so its `Convolution()` needs a `width`.")
        self.reach = entry.width - 1 if entry.width else sum((x.kernel_size[0] - 1) * x.dilation[0] for x in layers)

    def tokens_in(self, call: tuple, shape: tuple[int, int]) -> dict[Path, Tensor]:
        found = super().tokens_in(call, shape)
        if len(found) > 1:
            raise ValueError(f"{self.name!r} is given {len(found)} per-token tensors, and a `Convolution()` takes one.")
        return found

    def per_token(self, result: Any, shape: tuple[int, ...]) -> Tensor:
        if isinstance(result, Tensor) and rows_and_length(result, self.dim)[1] == shape[1] + self.reach:
            self._tail, result = self.reach, result.narrow(self.dim, 0, shape[1])
        return super().per_token(result, shape)

    def returned(self, x: Tensor) -> Tensor:
        x = super().returned(x)
        return F.pad(x, (0, 0) * (x.ndim - 1 - self.dim % x.ndim) + (0, self._tail)) if self._tail else x

    def spread(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        [(path, x)] = tokens.items()

        def function(x: Tensor) -> Tensor:
            return self._first(call({path: x}))

        self._check(scope, shard, self.entry, partial(check_convolution, function, x, self.reach))
        with self._own_stream(shard):
            return self._output(convolve(function, x, self.reach, shard.layout, shard.group))


class Recurring(_Declared):
    def __init__(self, name: str, entry: Recurrence, module: nn.Module | None) -> None:
        super().__init__(name, entry.dim)
        self.entry, self.module = entry, module
        # Where the heads are once rows and tokens have come first.
        self._head_dim = entry.head_dim + sum(dim > entry.head_dim for dim in self.axes)

    def arguments(self, shard: Shard, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        named, keyword = by_name(forward, args, kwargs), self.entry.offsets
        if keyword is not None and (given := named.get(keyword)) is not None:
            # The caller's are for whole rows. Those for the tokens at hand come from the layout.
            if len(given) - 1 != shard.layout.document_count:
                raise ValueError(
                    f"{self.name!r} is given `{keyword}` for {len(given) - 1} documents, but the batch shows "
                    f"{shard.layout.document_count}. Describe its packing with `position_ids` or `cu_seqlens`."
                )
            named[keyword] = None
        return super().arguments(shard, forward, (), named)

    def tokens_in(self, call: tuple, shape: tuple[int, int]) -> dict[Path, Tensor]:
        return {path: x for path, x in super().tokens_in(call, shape).items() if path[1] not in self.entry.per_head}

    def offsets(self, batches: DocumentBatches) -> Tensor:
        return batches.offsets()

    def spread(self, call: MixerCall, scope: Scope, shard: Shard, tokens: Tokens) -> Any:
        per_token = {
            path: x.unsqueeze(2) if path[1] in self.entry.shared else x.movedim(self._head_dim, 2)
            for path, x in tokens.items()
        }
        scan = Scan(partial(self._kernel, call), per_token, self._per_head(call), self.entry.offsets is not None)
        self._check(scope, shard, self.entry, partial(check_recurrence, scan))
        with self._own_stream(shard):
            return self._output(recur(scan, shard.layout, shard.group).movedim(2, self._head_dim))

    def _per_head(self, call: MixerCall) -> dict[Path, Tensor]:
        """An argument has its path in the call, and a tensor of the module's has its name alone."""
        found = {
            path: x for path, x in leaves(call.template) if isinstance(x, Tensor) and path[1] in self.entry.per_head
        }
        if self.module is not None:
            own = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            if unknown := set(self.entry.per_head) - own.keys() - call.template[1].keys():
                raise ValueError(f"{self.name!r} has no argument, parameter or buffer `{min(unknown)}` for `per_head`.")
            found |= {(name,): own[name] for name in self.entry.per_head if name in own}
        return found

    def _kernel(
        self, call: MixerCall, per_token: Tokens, per_head: dict[Path, Tensor], batches: DocumentBatches | None
    ) -> Tensor:
        tokens = {
            path: x.squeeze(2) if path[1] in self.entry.shared else x.movedim(2, self._head_dim)
            for path, x in per_token.items()
        }
        others = {path: x for path, x in per_head.items() if len(path) > 1}
        if batches is not None:
            others[1, self.entry.offsets] = self.offsets(batches)
        with with_tensors(self.module, {path[0]: x for path, x in per_head.items() if len(path) == 1}):
            return self._first(call(tokens, others)).movedim(self._head_dim, 2)
