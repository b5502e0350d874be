"""One call of a block on a shard: cutting its arguments, and giving its results their whole shape."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lightning_seqpar.layout.tree import Path, first_float, leaves, rebuild, write_leaf
from lightning_seqpar.models.around import Around
from lightning_seqpar.models.checkpointing import CheckpointedCall
from lightning_seqpar.models.tile_plan import plan_tiles
from lightning_seqpar.step.boundary import local_part, meet, row_dim_of, whole_shaped_output
from lightning_seqpar.step.placement import Placement
from lightning_seqpar.step.region import Region
from lightning_seqpar.step.scope import Scope, entered, run_with
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.tensor import Parts, ShardedTensor, from_parts, gather, stored_rows
from lightning_seqpar.step.wrappers import unwrapped
from lightning_seqpar.verify.readings import Reading
from lightning_seqpar.verify.tokenwise import Axis
from lightning_seqpar.verify.trial import Cut


@dataclass(frozen=True)
class SequenceSplit:
    """Tensor parallelism splits the sequence once more between this block and its neighbours in the stack."""

    takes_split: bool
    gives_split: bool
    split: Callable[[Tensor], Tensor]
    # From a tensor rank's part, and the length of all parts together.
    join: Callable[[Tensor, int], Tensor]

    def run_on_joined(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        path, hidden = first_float((args, kwargs))
        args, kwargs = rebuild((args, kwargs), {path: self.split(hidden)} if self.takes_split else {})
        length = hidden.shape[1]
        output = run_with({"is_tensor_split": self.takes_split, "tensor_length": length}, forward, *args, **kwargs)
        path, result = first_float(output)
        return rebuild(output, {path: self.join(result, length)} if self.gives_split else {})


def _cut(x: Tensor, cut: Cut, shard: Shard) -> Tensor:
    def make() -> Tensor:
        return cut.apply(x, shard.global_length, lambda part: local_part(part, shard, cut.dim))

    if x.requires_grad or x.is_inference() or row_dim_of(x, shard, cut.dim) is not None:
        return make()
    # Every layer is given the same tables.
    known, version = shard.cut_arguments.setdefault(x, {}), x.parts if isinstance(x, ShardedTensor) else x._version
    if known.get(cut, (None, None))[0] != version or getattr(x, "replacement", None) is not None:
        known[cut] = version, make()
    return known[cut][1]


def run_on_shard(
    scope: Scope,
    name: str,
    module: nn.Module,
    call: tuple,
    reading: Reading,
    shard: Shard,
    path: Path,
    row_dim: int,
    blocks_left: int,
) -> Around:
    """``blocks_left`` counts the stack's blocks from this one on."""
    found, length = dict(leaves(call)), shard.layout.local_length
    split: SequenceSplit | None = getattr(unwrapped(module), "sequence_split", None)
    hidden: Any = found[path]
    is_local = row_dim_of(hidden, shard, reading.cuts[path].dim) is not None
    if not is_local:
        meet(shard, repr(name))
    local = {path: stored_rows(hidden)} if split and split.takes_split and is_local and hidden.parts.join else {}
    for each, x in found.items():
        if each in reading.cuts and each not in local:
            local[each] = _cut(x, reading.cuts[each], shard)
            if each == path and split is not None and split.takes_split:
                local[each] = split.split(local[each])
        elif isinstance(x, ShardedTensor) and each not in local:
            local[each] = gather(x, f"passing it to {name!r} whole")
    region = Region(shard, reading.roles, reading.shared_noise)
    inner = replace(scope, shard=shard, region=region, is_in_block=True, loss=None)
    if split is not None:
        inner = replace(inner, is_tensor_split=split.takes_split, tensor_length=length)
    local_call = rebuild(call, local)
    kept = _kept(module, reading)
    with entered(inner):
        tiling = plan_tiles(inner, name, module, reading, split is not None)
        if tiling is None:
            output = yield local_call
        else:
            sides = (split.takes_split, split.gives_split) if split else (False, False)
            output = yield CheckpointedCall(inner, module, reading, tiling, local_call, path, sides, blocks_left).run

    originals = {id(x): found[each] for each, x in local.items()}

    def whole(x: Tensor, axis: Axis) -> Tensor:
        return _whole_shaped(x, axis, shard, row_dim, reading.form.is_sequence_major, originals.get(id(x)))

    changes: dict[Path, Tensor] = {}
    if split is not None and split.gives_split:
        at, part = first_float(output)
        join = split.join
        parts = Parts(Placement.of(shard), part.detach(), part.shape[2:], join=lambda x: join(x, length).flatten(0, 1))
        changes[at] = from_parts(parts, part)
    for at, x in leaves(output):
        if isinstance(x, Tensor) and at not in changes:
            axis = reading.axes.get(("result", *at))
            changes[at] = originals.get(id(x), x) if axis is None or axis.extra else whole(x, axis)
    if reading.writes_arguments:
        _write_back(call, local_call, {id(x) for x in (*found.values(), *local.values())}, reading, whole)
    for (owner, attribute, axis), before in zip(_kept_names(module, reading), kept, strict=True):
        # What the block keeps for a loss, such as its router's logits, is read outside.
        if (x := vars(owner).get(attribute)) is not before and isinstance(x, Tensor) and x.requires_grad:
            vars(owner)[attribute] = whole(x, axis)
    return rebuild(output, changes)


def _kept_names(module: nn.Module, reading: Reading) -> list[tuple[nn.Module, str, Axis]]:
    keys = [(key, axis) for key, axis in reading.axes.items() if key[0] == "kept" and len(key) == 3]
    return [(module.get_submodule(key[1]), key[2], axis) for key, axis in keys]


def _kept(module: nn.Module, reading: Reading) -> list[Any]:
    return [vars(owner).get(attribute) for owner, attribute, _ in _kept_names(module, reading)]


def _write_back(call: tuple, local_call: tuple, given: set[int], reading: Reading, whole: Callable) -> None:
    """A block may leave tensors for later ones in a dict or list that it is given."""
    new = {path: x for path, x in leaves(local_call) if isinstance(x, Tensor) and id(x) not in given}
    axes = {path: reading.axes.get(("argument", *path)) for path in new}
    source = rebuild(local_call, {path: x if axes[path] is None else whole(x, axes[path]) for path, x in new.items()})
    for path in new:
        write_leaf(call, source, path)


def _whole_shaped(
    x: Tensor, axis: Axis, shard: Shard, row_dim: int, is_sequence_major: bool, original: Tensor | None
) -> Tensor:
    rows, length = shard.layout.local_shape
    dims = [dim for dim in (row_dim, *range(x.ndim)) if dim != axis.dim and dim < x.ndim and x.shape[dim] == rows]
    if axis.repeats == 1 and dims:
        return whole_shaped_output(x, shard, dims[0], axis.dim)
    if original is not None:
        return original
    if x.shape[axis.dim] != rows * length:
        raise NotImplementedError(f"A block returns a table of shape {tuple(x.shape)} for its tokens, without rows.")
    # Rows and tokens are flattened into one dimension.
    dims = [axis.dim + is_sequence_major, axis.dim + (not is_sequence_major)]
    x = x.unflatten(axis.dim, (length, rows) if is_sequence_major else (rows, length))
    return whole_shaped_output(x, shard, *dims).flatten(axis.dim, axis.dim + 1)
