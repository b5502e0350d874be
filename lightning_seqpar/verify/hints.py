"""What the check says about a module that is not token-wise: where, the cause, and the fix."""

from dataclasses import replace

from torch import nn

from lightning_seqpar.layout.tree import Path
from lightning_seqpar.step.wrappers import plain_name
from lightning_seqpar.verify.tokenwise import Difference, Form, Watcher, first_difference
from lightning_seqpar.verify.trial import Cut, Subject, Trace, run_trial, spread


def full_name(subject: Subject, name: str) -> str:
    return plain_name(f"{subject.name}.{name}").strip(".")


def explain(subject: Subject, cuts: dict[Path, Cut], form: Form, short: Trace, found: Difference, count: int) -> str:
    """``found`` is the first difference between the short trial and one of ``count`` tokens."""
    kind, name = found.key[0], found.key[1] if found.key[0] in ("module", "kept") else ""
    name = short.calls[found.key[1]].module if kind == "attention" else str(name).removesuffix(" input").strip()
    module, shown = subject.module.get_submodule(name), repr(full_name(subject, name))
    what = {
        "module": f"the output of {shown} ({type(module).__name__})",
        "attention": f"the {found.key[-1]} that {shown} gives to attention",
        "kept": f"`{found.key[-1]}`, which {shown} keeps,",
    }.get(kind, f"the result of {shown}")
    where = f", in the code after {full_name(subject, found.after)!r}" if found.after and " " not in found.after else ""
    cause = _cause(subject, cuts, form, short, found, count, module, shown)
    return (
        f"{subject.name!r} would give other results on shards than on whole sequences. The first to differ is {what}"
        f"{where}, by {found.error:.1%}. {cause}{subject.way_out}"
    )


def _cause(
    subject: Subject,
    cuts: dict[Path, Cut],
    form: Form,
    short: Trace,
    found: Difference,
    count: int,
    module: nn.Module,
    shown: str,
) -> str:
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return "It normalises by statistics over all tokens of the batch. "
    if not found.is_per_token:
        return "It is a statistic over the tokens, of which a shard has only some. Compute it outside this module. "
    # Two more trials tell the causes apart: one with other neighbours, and one with the watched tokens moved.
    medium, subject = subject.counts[1], replace(subject, upcasts=short.is_upcast)
    at = spread(short.count, medium)
    watchers = [Watcher(short, medium, form, places) for places in (at, at, at - 1)]
    first, *others = (
        run_trial(subject, cuts, medium, watcher, at=watcher.at, seed=seed)
        for watcher, seed in zip(watchers, (0, 1, 0), strict=True)
    )
    first.values = {key: x for key, x in first.values.items() if key == found.key}
    mixes, counts = (first_difference(subject, first, other, watchers[0].axes) is not None for other in others)
    if mixes and isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase):
        dim = 2 if isinstance(module, nn.modules.conv._ConvNd) else int(bool(module.batch_first))
        return (
            f"It mixes tokens along the sequence, and would restart at each shard's edge. Add `{{{shown}: "
            f"Gather(dim={dim})}}`, or the module around it, to `context_parallel_plan()`. If it is causal, "
            "`Convolution()` or `Recurrence()` costs less. "
        )
    if mixes:
        return (
            "It mixes tokens outside `scaled_dot_product_attention`, as a shift, a mean over tokens or hand-written "
            "attention does. Give the module that does so a `Gather()` in `context_parallel_plan()`. "
        )
    if counts:
        return (
            "It counts positions itself, as `torch.arange(length)` does, and would count within each shard. Pass them "
            "in from outside, or use `current_shard().positions`. "
        )
    return (
        f"It depends on the sequence's length ({short.count} tokens against {count:,}), and would see a shard's. Use "
        "`current_shard().global_length`. "
    )
