"""Checking a module's calls of attention: their masks against the plan, and their results against the model's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_seqpar.attention.functional import ring_attention
from lightning_seqpar.layout.planning import plan_layout
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.layout.tree import Path
from lightning_seqpar.step.masks import describe, differs_from, seen_keys, telling_queries
from lightning_seqpar.step.requests import Role
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.verify.hints import full_name
from lightning_seqpar.verify.trial import Cut, Seen, Subject, run_trial
from lightning_seqpar.verify.whole_length import SampledRows

# Up to this length, a mask is simply built.
_LONGEST_BUILT = 2048


def compare_with_the_models_own(subject: Subject, seen: Seen) -> None:
    """The short comparison. It shows an argument or an attribute that the model's attention reads and ours does not."""
    request, name = seen.request, repr(full_name(subject, seen.module))
    repeats = request.declared.kv_repeats
    for x in (request.k, request.v) if repeats > 1 else ():
        if x.shape[1] % repeats or not torch.equal(x[:, ::repeats].repeat_interleave(repeats, 1), x):
            raise ShardingMismatchError(f"{name} has not repeated each K/V head {repeats} times, as `kv_repeats` says.")
    if request.reference is None or seen.queries[2] != seen.keys[2]:
        return
    generator, device = torch.Generator(request.q.device).manual_seed(0), request.q.device
    q, k, v = (
        2 * torch.randn(1, *x.shape[1:], generator=generator, device=device) for x in (request.q, request.k, request.v)
    )
    options = {key: value for key, value in request.options.items() if value is not None and key != "dropout_p"}
    with torch.autocast(device.type, enabled=False):
        theirs = request.reference(q, k, v).float()
        ours = ring_attention(q, k, v, layout=plan_layout([[q.shape[2]]], 1), group=None, kernel="portable", **options)
    error = float((ours - theirs).norm() / theirs.norm()) if ours.shape == theirs.shape else 1.0
    if not error <= 2e-2:
        raise ShardingMismatchError(
            f"The attention of {name} differs from the model's own by {error:.1%}, so that one does something which "
            "its arguments do not show. This model cannot be sharded."
        )


class _Done(Exception):
    pass


def check_local_masks(subject: Subject, cuts: dict[Path, Cut], roles: list[Role]) -> None:
    """A mask that is built for a shard's length cannot show a window wider than that, so build it for the whole."""
    last = max((index for index, role in enumerate(roles) if role.is_sharded and role.mask == "local"), default=None)
    if last is None:
        return
    length, numbers = subject.shard.global_length, subject.shard.documents.numbers
    # For each call, the rows of its mask if the module has built that.
    found: list[tuple[Seen, Tensor | None] | None] = []
    # A step's shard does not have the other tokens' padding and packing to give to its model.
    is_cut_from_whole = subject.length == length and length <= _LONGEST_BUILT
    if not is_cut_from_whole:
        numbers = np.zeros((1, length), dtype=np.int64)
    queries = telling_queries(numbers)
    mode = None if length <= _LONGEST_BUILT else SampledRows(length, queries, 16 * subject.rows * length)

    def on_attention(picks: np.ndarray, seen: Seen) -> None:
        mask, is_local = seen.request.mask, roles[len(found)].is_sharded and roles[len(found)].mask == "local"
        sample = (mode or SampledRows(length, queries, 0)).rows_of
        found.append((seen, sample(mask)) if is_local and mask is not None else None)
        if len(found) > last:
            raise _Done

    def made_up(x: Tensor, dim: int, picks: np.ndarray, *_: Any) -> Tensor:
        shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
        if x.is_floating_point() or x.is_complex():
            return mode.like(shape, x.dtype, x.device) if mode else torch.zeros(shape, dtype=x.dtype, device=x.device)
        return x if is_cut_from_whole else x.narrow(dim, _inner_token(subject), 1).expand(shape)

    try:
        run_trial(subject, cuts, length, lambda key, x: None, on_attention=on_attention, made_up=made_up, mode=mode)
    except _Done:
        pass
    except Exception as error:
        raise ShardingMismatchError(_cannot_see(subject, subject.name, f"running it raised {error!r}")) from error
    for seen, rows in filter(None, found):
        _compare_mask(subject, seen, rows, queries, numbers)


def _inner_token(subject: Subject) -> int:
    """A place at which as many rows as possible have a real token."""
    return int((subject.shard.layout.documents(subject.shard.rank) >= 0).sum(0).argmax())


def _cannot_see(subject: Subject, name: str, reason: str) -> str:
    return (
        f"{name!r} builds its attention mask itself, and the check cannot find that mask for the whole length: "
        f"{reason}. Pass the mask in from outside, or use `is_causal=True`. {subject.way_out}"
    )


def _compare_mask(subject: Subject, seen: Seen, rows: Tensor | None, queries: list[int], numbers: np.ndarray) -> None:
    name, declared = full_name(subject, seen.module), seen.request.declared.reach
    if rows is None:
        raise ShardingMismatchError(_cannot_see(subject, name, "it is made by other operations than elementwise ones"))
    if declared is not None and not differs_from(rows, queries, numbers, declared):
        return
    is_seen, is_near, offsets = seen_keys(rows, queries, numbers)
    seen_offsets, hidden_offsets = (offsets.expand_as(each & is_near)[each & is_near] for each in (is_seen, ~is_seen))
    left = -int(seen_offsets.min()) if len(seen_offsets) and (hidden_offsets < 0).any() else None
    right = int(seen_offsets.max()) if len(seen_offsets) and (hidden_offsets > 0).any() else None
    is_binary = rows.dtype == torch.bool or bool(((rows == 0) | (rows <= torch.finfo(rows.dtype).min / 2)).all())
    fault = (
        f"{name!r} builds its attention mask for the length that it sees, which is a shard's."
        if declared is None
        else f"The mask that {name!r} builds is not the declared `{describe(declared)}`."
    )
    if not is_binary or min(left or 0, right or 0) < 0 or differs_from(rows, queries, numbers, Reach(left, right)):
        raise ShardingMismatchError(f"{fault} It is more than a window, so pass it in from outside. {subject.way_out}")
    raise ShardingMismatchError(
        f"{fault} Declare it in `context_parallel_plan()` as `{{{name!r}: {describe(Reach(left, right))}}}`, and "
        "likewise for each block."
    )
