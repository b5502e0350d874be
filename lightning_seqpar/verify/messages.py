"""What the first-step check says: where the difference is, its likely cause and the fix."""

from torch import nn

from lightning_seqpar.verify.compare import Comparison

_POSITIONS = "positions are counted within the shard, as `torch.arange(length)` does. Use `current_shard().positions`."
_POOLING = (
    "it pools over one shard, as `x.mean(1)` or `x[:, -1]` does. Use `self.sequence_sum(x)` or "
    "`self.gather_sequence(x)` first."
)
_BYPASS = (
    "its attention does not reach lightning_seqpar, so it sees one shard only. Call "
    "`torch.nn.functional.scaled_dot_product_attention` there."
)
_NOISE = "per-token noise is drawn from the stream that all shards share. Draw it inside `with self.shard_rng():`."
_RAW_REDUCE = (
    "`torch.distributed.all_reduce` has no gradient, so each rank keeps only its own part. Use `self.token_mean` or "
    "`self.sequence_sum`."
)
_LOSS = (
    "the loss is a plain mean over each shard, or its labels are shifted within the shard. Use "
    "`self.token_mean(per_token_loss, mask)`, with the batch's `shift_labels` or `Field(shift=True)`."
)


def cannot_run(step: str, reason: str) -> str:
    return (
        f"The first-step check of `{step}` cannot run: {reason}. Define `verify_batch(batch)` to return a short batch "
        "of whole sequences that the step accepts, or pass `verify=False` to the strategy."
    )


def mismatch(step: str, finding: str) -> str:
    return f"`{step}` gives other results on shards than on whole sequences. {finding}"


def replicas(name: str) -> str:
    return (
        f"The parameter {name!r} differs between ranks that share a sequence. Likely cause: something changes it on "
        "some ranks, or from a rank's own seed, after set-up. Change it alike on all ranks, or in `configure_model`."
    )


def module(comparison: Comparison, *, attended: bool) -> str:
    found = comparison.difference
    assert found is not None
    kind, mixing = found.module_type, (nn.modules.conv._ConvNd, nn.RNNBase, nn.modules.batchnorm._NormBase)
    words = f"{found.name} {kind.__name__}".lower()
    gather = f"Add `{{{found.name!r}: Gather()}}`, or the module around it, to `context_parallel_plan()`."
    if issubclass(kind, mixing):
        cause = f"it mixes tokens along the sequence, and restarts at each shard's edge. {gather}"
    elif comparison.drew_shared_noise:
        cause = _NOISE
    elif not found.is_per_token:
        cause = _POOLING
    elif issubclass(kind, nn.Embedding) or any(word in words for word in ("pos", "rope", "rotary")):
        cause = _POSITIONS
    elif not attended:
        cause = _BYPASS
    elif "attn" in words or "attention" in words:
        cause = f"{_BYPASS} If it does, then its declared mask is not the one that it builds, or {_POSITIONS}"
    else:
        cause = f"{_POSITIONS} Or it mixes tokens, as a shift, a convolution or a sum along the sequence does. {gather}"
    where = f"in it or in the code after {found.after!r}" if found.after else "in it or in the code before it"
    return (
        f"The first module that differs is {found.name!r} ({kind.__name__}), by {found.error:.1%} of its output, so "
        f"the fault is {where}. Likely cause: {cause}"
    )


def _loss_cause(comparison: Comparison) -> str:
    return _RAW_REDUCE if comparison.reduced_raw else _NOISE if comparison.drew_shared_noise else _LOSS


def loss(what: str, sharded: float, whole: float, comparison: Comparison) -> str:
    return (
        f"All modules agree, but {what} is {sharded:.6g} in place of {whole:.6g}. "
        f"Likely cause: {_loss_cause(comparison)}"
    )


def gradient(name: str, error: float, ratio: float, comparison: Comparison) -> str:
    return (
        f"All modules agree, but the loss's gradient for {name!r} differs by {error:.1%}, and is {ratio:.2f} times as "
        f"large. Likely cause: {_loss_cause(comparison)}"
    )
