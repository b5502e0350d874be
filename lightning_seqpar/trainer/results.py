"""What a step hands back: ordinary tensors, which are the same on every rank of a group."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_seqpar.distributed.collectives import gather_objects
from lightning_seqpar.layout.tree import leaves, map_tensors
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.step.scope import Step
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import ShardedTensor, gather
from lightning_seqpar.trainer.agreement import describe_values


def ordinary_results(output: Any, *, is_read: bool) -> Any:
    """A hook may read the results on one rank alone, or after the weights have changed."""

    def ordinary(x: Tensor) -> Tensor:
        if not isinstance(x, ShardedTensor) or x.ndim == 0:
            return gather(x)
        with torch.no_grad():
            return gather(x, "returning a result") if is_read else x

    return map_tensors(output, ordinary)


def _asked_for(step: Step) -> list[Shard]:
    return [shard for shard in step.shards if shard.is_local]


def _is_known_shard(shard: Shard, x: Any) -> bool:
    """A batch's field, or a per-token result of the library's."""
    return isinstance(x, Tensor) and (shard.holds(x) or x in shard.results)


def whole_predictions(step: Step, output: Any) -> Any:
    """Put what is known to be a shard back into whole rows."""

    def whole(x: Tensor) -> Tensor:
        for shard in _asked_for(step):
            if (original := shard.original(x)) is not None:
                return original
            if _is_known_shard(shard, x):
                return shard.gather(gather(x))
        is_whole = x.ndim == 0 or any(x is each for each in step.whole_inputs)
        # A step that has neither gathered nor pooled cannot have made anything of whole sequences.
        if not is_whole and any(not shard.layout.keeps_shape and not shard.has_pooled for shard in _asked_for(step)):
            raise ShardingMismatchError(
                f"A prediction of shape {tuple(x.shape)} was made in a step that never left its shard. Return "
                "`self.gather_sequence(x)`, or pool with `self.sequence_sum`."
            )
        return x

    return map_tensors(output, whole)


def require_equal_results(step: Step, name: str, output: Any, logged: Mapping[str, Any], *, is_read: bool) -> None:
    """In a step on shards, nothing else can notice a mean, a shift or a count that has been taken within a shard."""
    shards, mesh = _asked_for(step), step.mesh
    if not shards or mesh.rendezvous is None:
        return
    values = {
        "returns" + "".join(f" [{key!r}]" for key in path): x
        for path, x in leaves(output)
        # Lightning itself reads only the loss.
        if (is_read or getattr(x, "ndim", 0) == 0) and not any(_is_known_shard(shard, x) for shard in shards)
    }
    values |= {f"logs as {key!r}": x for key, x in logged.items()}
    own = describe_values({key: repr(x) if isinstance(x, int | float) else gather(x) for key, x in values.items()})
    if not mesh.rendezvous.agrees(f"the end of `{name}`", repr(own)):
        every = gather_objects(own, mesh.context)
        key = next(key for each in every for key in each if any(other.get(key) != each[key] for other in every))
        raise ShardingMismatchError(
            f"What `{name}` {key} differs between the ranks that share a sequence, so it describes one shard only. "
            "Reduce it with `self.token_mean` or `self.sequence_sum`, or make it whole with `self.gather_sequence`. Or "
            "remove `batch_spec`, so that the step sees whole sequences."
        )
