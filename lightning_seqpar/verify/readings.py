"""Settling how a module reads its arguments, by finding the reading under which it is token-wise."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.layout.tree import Path
from lightning_seqpar.step.requests import Role
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.verify.attention_calls import check_local_masks, compare_with_the_models_own
from lightning_seqpar.verify.hints import explain, full_name
from lightning_seqpar.verify.tokenwise import Axis, Difference, Form, Watcher, first_difference, token_axis
from lightning_seqpar.verify.trial import Cut, Seen, Subject, Trace, pooled, run_trial

# Readings that are tried before a module is given up on.
_MOST_TRIES = 64
# Parameters of which the short trials make fp32 copies.
_MOST_UPCAST = 2**28
# The test at length runs again when sequences have grown by this factor.
_GROWTH = 1.25


class Choice(NamedTuple):
    """Arguments of one shape, and the ways in which they may run along the sequence, likeliest first."""

    paths: tuple[Path, ...]
    cuts: tuple[Cut | None, ...]


@dataclass
class Reading:
    """All that is needed to run a module on shards."""

    cuts: dict[Path, Cut]
    form: Form
    # Those of the call that it was settled on.
    rows: int
    roles: list[Role]
    # Where the results, the inner modules' too, and what is left in arguments and attributes have their tokens.
    axes: dict[tuple, Axis]
    shared_noise: frozenset
    # Its calls that span the shards, in order: the role of each attention, and None for each mixer.
    spanning: list[Role | None]
    writes_arguments: bool
    pools: bool
    changes_state: bool
    changes_arguments: bool
    # A token's result follows from the cut arguments at that token and before it, with no noise and no side effect.
    is_causal_function: bool
    # What shows that the module is not token-wise under this reading, and the short trial that it is from.
    difference: tuple[Difference, Trace] | None = None
    checked_length: int = 0
    # Known only under `activation_checkpointing`.
    checkpoints_itself: bool = False
    # Whether it computes the same with all rows joined into one. Known once a call has had several.
    ignores_rows: bool = False

    def is_checked_for(self, length: int) -> bool:
        return length <= _GROWTH * self.checked_length

    @property
    def spans_tokens(self) -> bool:
        return bool(self.spanning)


class Unshardable(Exception):
    """A module cannot run on a part of its tokens. The cause, if there is one, is its own error."""


def settle(subject: Subject, choices: Sequence[Choice], forms: Sequence[Form]) -> Reading:
    """The first reading under which the module is token-wise, or else the first under which it runs."""
    parameters = list(subject.module.parameters())
    is_small = sum(x.numel() for x in parameters) <= _MOST_UPCAST and all(x.is_floating_point() for x in parameters)
    if subject.has_16_bit_weights and is_small:
        # Some fused kernels take 16 bits only.
        with suppress(Unshardable):
            return _settle(replace(subject, upcasts=True), choices, forms)
    return _settle(subject, choices, forms)


def _settle(subject: Subject, choices: Sequence[Choice], forms: Sequence[Form]) -> Reading:
    running, obstacle = None, None
    for cuts in itertools.islice(_assignments(choices), _MOST_TRIES):
        try:
            reading = try_reading(subject, cuts, forms)
        except Unshardable as error:
            obstacle = obstacle or error
            continue
        if reading.difference is None:
            return reading
        running = running or reading
    if running is None:
        assert obstacle is not None
        raise obstacle
    return running


def _assignments(choices: Sequence[Choice]) -> Iterator[dict[Path, Cut]]:
    """The likeliest, then those that differ from it in one choice, then in two."""
    for count in range(3):
        for changed in itertools.combinations(range(len(choices)), count):
            options = [choice.cuts[1:] if at in changed else choice.cuts[:1] for at, choice in enumerate(choices)]
            for cuts in itertools.product(*options):
                yield {path: cut for choice, cut in zip(choices, cuts, strict=True) if cut for path in choice.paths}


def try_reading(subject: Subject, cuts: dict[Path, Cut], forms: Sequence[Form]) -> Reading:
    few, medium = subject.counts
    short, reading = _run(subject, cuts, few), None
    for form in forms:
        watcher = Watcher(short, medium, form)
        longer = _run(subject, cuts, medium, watcher)
        if len(short.calls) != len(longer.calls) or short.mixers != longer.mixers:
            raise Unshardable("its number of attention calls depends on the length")
        roles = [_role(subject, *pair, form) for pair in zip(short.calls, longer.calls, strict=True)]
        _require_known_results(short, longer, watcher.axes)
        is_joint = any(role.joint for role in roles)
        if is_joint and any(
            size != few and size in _lengths(short) for shape in short.noise - longer.noise for size in shape
        ):
            raise Unshardable("it draws noise for its own tokens and those that it joins them with")
        spanning: list[Role | None] = list(roles)
        for at in reversed(short.mixers):
            spanning.insert(at, None)
        changes_state = short.changes_state or any(key[0] == "kept" for key in watcher.axes)
        is_function = not (short.noise or short.mixers or short.pools or short.reads_batch or changes_state)
        found = Reading(
            cuts,
            form,
            subject.rows,
            roles,
            watcher.axes,
            frozenset(short.noise & longer.noise),
            [role for role in spanning if role is None or role.is_sharded],
            any(key[0] == "argument" for key in short.shapes),
            short.pools,
            changes_state,
            short.changes_arguments,
            is_function and all(map(_is_causal, short.calls, roles)),
        )
        if (difference := first_difference(subject, short, longer, watcher.axes)) is None:
            return found
        found.difference = difference, short
        reading = reading or found
        if not any(axis.extra or axis.repeats > 1 for axis in watcher.axes.values()):
            break
    assert reading is not None
    return reading


def _is_causal(call: Seen, role: Role) -> bool:
    """Ranges of keys differ from batch to batch, so each call of the block looks at its own."""
    visible = call.request.declared.reach or call.request.visible
    is_plain = role == Role() and call.mask is None and not call.request.options.get("dropout_p")
    return is_plain and (not isinstance(visible, Reach) or visible.right == 0)


def ignores_rows(subject: Subject, reading: Reading) -> bool:
    """Whether the module gives each token the same values when the rows are joined into one."""
    if reading.shared_noise or reading.pools or not all(role.is_sharded for role in reading.roles):
        return False
    apart = run_trial(subject, reading.cuts, subject.counts[0])
    try:
        joined = run_trial(subject, reading.cuts, subject.counts[0], is_pooled=True)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    by_row = {key: axis for key, axis in reading.axes.items() if axis.dim and (axis.repeats, axis.extra) == (1, 0)}
    apart.values = {
        key: pooled(x, by_row[key].dim, subject.rows)
        for key, x in apart.values.items()
        if key in by_row and len(x) == subject.rows
    }
    fits = all(joined.shapes.get(key) == x.shape for key, x in apart.values.items())
    return fits and not apart.reads_batch and first_difference(subject, apart, joined, reading.axes) is None


def checkpoints_itself(subject: Subject, reading: Reading) -> bool:
    """Whether the module's own activation checkpointing covers a call that spans tokens."""
    # A checkpoint around the module must not count what this trial saves.
    with warnings.catch_warnings(), saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        # Reentrant checkpointing warns of inputs without a gradient.
        warnings.simplefilter("ignore")
        return run_trial(subject, reading.cuts, subject.counts[0], lambda *_: None, with_grad=True).is_checkpointed


def _lengths(trace: Trace) -> set[int]:
    return {call.queries[2] for call in trace.calls}


def _run(subject: Subject, cuts: dict[Path, Cut], count: int, *args: Watcher) -> Trace:
    try:
        return run_trial(subject, cuts, count, *args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Unshardable(f"on {count} tokens it raises {type(error).__name__}: {str(error)[:300]}") from error


def _role(subject: Subject, short: Seen, longer: Seen, form: Form) -> Role:
    counts, name, declared = subject.counts, repr(full_name(subject, short.module)), short.request.declared
    growth = counts[1] - counts[0]
    has_tokens, has_keys = (a[2] != b[2] for a, b in ((short.queries, longer.queries), (short.keys, longer.keys)))
    if not has_keys:
        is_positional = has_tokens and (short.request.visible != Reach() or declared.softcap)
        if (
            is_positional
            or declared.kv == "sharded"
            or (has_tokens and short.mask and short.mask[2] not in (1, short.queries[2]))
        ):
            raise Unshardable(f"{name} attends to keys that are not its tokens' under a mask that counts tokens")
        return Role(is_sharded=False)
    if short.request.refusal is not None:
        raise Unshardable(short.request.refusal) from NotImplementedError(short.request.refusal)
    is_square = short.queries[2] == short.keys[2] and longer.queries[2] == longer.keys[2] == short.keys[2] + growth
    if not is_square or short.queries[0] != subject.rows or short.keys[2] < counts[0] or declared.kv == "replicated":
        raise Unshardable(f"the queries and keys of {name} are not both the sequence's tokens")
    extra = short.keys[2] - counts[0]
    spans = "whole"
    if short.mask is not None and longer.mask is not None:
        spans = "whole" if short.mask[3] == longer.mask[3] else "keys" if short.mask[2] == 1 else "local"
        covered = subject.shard.global_length + extra if spans == "whole" else short.keys[2]
        if short.mask[3] != covered or short.mask[2] not in (1, covered):
            raise Unshardable(f"the mask of {name} covers neither its tokens nor the whole sequence")
    if extra and (spans == "local" or not subject.shard.documents.is_plain):
        raise Unshardable(f"{name} joins the sequence with further tokens, under a mask or with padding")
    return Role(True, None if not extra else "before" if form.is_extra_first else "after", spans)  # type: ignore[arg-type]


def _require_known_results(short: Trace, longer: Trace, axes: dict[tuple, Axis]) -> None:
    for key, shape in short.shapes.items():
        if key[0] in ("result", "argument") and key not in short.handed_on and shape != longer.shapes.get(key):
            axis = token_axis(shape, longer.shapes[key], (short.count, longer.count)) if key in longer.shapes else None
            if axis is None or axis.extra:
                raise Unshardable(f"it returns a tensor of shape {tuple(shape)} for {short.count} tokens")


def require_token_wise(subject: Subject, reading: Reading, count: int) -> None:
    """Run the rest of the check, with ``count`` tokens in the test at length."""
    if reading.difference is not None:
        found, short = reading.difference
        raise ShardingMismatchError(explain(subject, reading.cuts, reading.form, short, found, subject.counts[1]))
    # The weights may have changed since the reading was settled.
    short = run_trial(
        subject,
        reading.cuts,
        subject.counts[0],
        on_attention=lambda _, seen: compare_with_the_models_own(subject, seen),
    )
    if count > subject.counts[1]:
        watcher = Watcher(short, count, reading.form)
        try:
            longer = run_trial(subject, reading.cuts, count, watcher)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ShardingMismatchError(
                f"The check of {subject.name!r} cannot run: on {count:,} tokens it raises {error!r}. {subject.way_out}"
            ) from error
        if (late := first_difference(subject, short, longer, watcher.axes)) is not None:
            raise ShardingMismatchError(explain(subject, reading.cuts, reading.form, short, late, count))
        if [call.mask is None for call in longer.calls] != [call.mask is None for call in short.calls]:
            raise ShardingMismatchError(
                f"{subject.name!r} calls attention in another way on {count:,} tokens than on {short.count}, and would "
                f"see a shard's length. Use `current_shard().global_length`. {subject.way_out}"
            )
    check_local_masks(subject, reading.cuts, reading.roles)
    reading.checked_length = subject.shard.global_length
