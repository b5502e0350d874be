"""Sharding a batch for a step."""

from typing import Any

from torch import Tensor

from lightning_seqpar.layout.batch import BatchSpec, find_sequences
from lightning_seqpar.layout.tree import leaves, rebuild
from lightning_seqpar.step.scope import Step
from lightning_seqpar.step.shard import Shard


def shard_batch(step: Step, batch: Any, spec: BatchSpec, *, adds_targets: bool = True) -> Any:
    """Shard each set of sequences in a batch, and make the step know their layouts."""
    if step.probe is not None:
        batch = step.probe.shorten(batch, spec)
    changes: dict[Any, Tensor] = {}
    attributes: dict[Any, dict[str, Any]] = {}
    layouts = {}
    for sequences in find_sequences(batch, spec, step.host):
        shard = Shard(sequences.documents, step.settings, step.mesh.context, sequences.device, sequences)
        changes |= shard.take_fields(adds_targets=adds_targets)
        step.add(shard)
        layouts[".".join(map(str, filter(None, (*sequences.parent, sequences.prefix.rstrip("_")))))] = shard.layout
        if not sequences.prefix:
            attributes[sequences.parent] = {"layout": shard.layout}
    if layouts:
        top = {"layout": next(iter(layouts.values()))} if len(layouts) == 1 else {"layouts": layouts}
        attributes[()] = attributes.get((), {}) | top
    for path, leaf in leaves(batch):
        step.batch_keys.update(path[-1:])
        if isinstance(leaf, Tensor) and path not in changes:
            step.whole_inputs.append(leaf)
    return rebuild(batch, changes, attributes)
