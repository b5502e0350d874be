"""The batch that a step is given: whole, or this rank's shard of it."""

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor

from lightning_seqpar.layout.batch import BatchSpec, find_sequences
from lightning_seqpar.layout.tree import Path, leaves, rebuild, with_lookups
from lightning_seqpar.step.scope import Step
from lightning_seqpar.step.shard import Shard, WholeRows


def prepare_batch(step: Step, batch: Any, spec: BatchSpec, *, adds_targets: bool = True) -> Any:
    """Make the step know each set of sequences in a batch, and shard them unless ``spec`` is ``"auto"``."""
    changes: dict[Path, Any] = {}
    attributes: dict[Path, dict[str, Any]] = {}
    lookups: dict[Path, dict[str, Any]] = {}
    layouts = {}
    for sequences in find_sequences(batch, spec, step.host):
        if spec == "auto":
            shard: Shard = (whole := WholeRows(sequences, step.mesh))
            for name, make in whole.lookups(adds_targets=adds_targets).items() if sequences.is_named else ():
                lookups.setdefault(sequences.parent, {})[sequences.prefix + name] = make
        else:
            shard = Shard(sequences.documents, step.settings, step.mesh, sequences.device, step.host, sequences)
            changes |= shard.take_fields(adds_targets=adds_targets)
        step.add(shard)
        layouts[".".join(map(str, filter(None, (*sequences.parent, sequences.prefix.rstrip("_")))))] = shard.layout
        if not sequences.prefix:
            attributes[sequences.parent] = {"layout": shard.layout}
    if layouts:
        top = {"layout": next(iter(layouts.values()))} if len(layouts) == 1 else {"layouts": layouts}
        attributes[()] = attributes.get((), {}) | top
    if spec != "auto":
        step.whole_inputs += [x for path, x in leaves(batch) if isinstance(x, Tensor) and path not in changes]
    for parent, makers in lookups.items():
        container = _at(batch, parent)
        if isinstance(container, MutableMapping):
            batch = rebuild(batch, {parent: with_lookups(container, makers)})
        else:
            changes |= {(*parent, name): make() for name, make in makers.items()}
    return batch if isinstance(batch, Tensor) and not changes else rebuild(batch, changes, attributes)


def _at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key] if isinstance(key, int) or hasattr(node, "keys") else getattr(node, key)
    return node
