"""Finding the per-token fields of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.fields import (
    CUMULATIVE_LENGTHS,
    DESCRIBING,
    IGNORE_INDEX,
    LOSS_MASKS,
    PER_TOKEN,
    TARGETS,
    TOKENS,
)
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.tree import Path, leaves


@dataclass(frozen=True)
class Field:
    """A per-token field of a batch.

    Args:
        dim: Its sequence dimension.
        fill: The value for added slots, and for a shifted field's last token in each document.
        shift: Move it one token back, as a causal model's labels are.
    """

    dim: int = 1
    fill: float = 0
    shift: bool = False


# Under "auto" the step gets the whole batch. A `None` in the mapping keeps that field whole.
BatchSpec = Literal["auto", "shard", "manual"] | Mapping[Any, Field | None]


@dataclass
class Sequences:
    """Per-token fields that belong to the same tokens. A preference batch has two such sets."""

    parent: Path
    prefix: str
    shape: tuple[int, int]
    device: torch.device
    fields: dict[Path, tuple[Tensor, Field]]
    # Where the fields with a known meaning are, such as "labels", and their values.
    paths: dict[str, Path]
    known: dict[str, Any]
    # Whether the container has named fields, to which more can be added.
    is_named: bool
    host: HostCopies

    @cached_property
    def on_host(self) -> dict[str, Any]:
        """The fields that describe documents and targets."""
        return _on_host({name: x for name, x in self.known.items() if name not in TOKENS}, self.host)

    @cached_property
    def documents(self) -> Documents:
        return read_documents(self.shape, self.on_host, self.host)

    @property
    def labels(self) -> Tensor | None:
        """The labels, if they are one class for each token."""
        labels = self.known.get("labels")
        per_token = labels is not None and self.paths["labels"] in self.fields and labels.shape == self.shape
        return labels if per_token and labels is not None and not labels.is_floating_point() else None

    def target_masks(self) -> list[Tensor]:
        """``[rows, length]`` host masks of the tokens that a loss may plausibly count, likeliest first."""
        real, labels = torch.from_numpy(self.documents.real), None if self.labels is None else self.on_host["labels"]
        masks = []
        if "shift_labels" in self.known:
            masks.append(self.on_host["shift_labels"] != IGNORE_INDEX)
        if labels is not None:
            masks += [self.documents.shift(labels != IGNORE_INDEX, False), labels != IGNORE_INDEX]
        # Fields that a step multiplies its loss by.
        named = [path for name, path in self.paths.items() if name in LOSS_MASKS]
        for path, (x, field) in self.fields.items():
            if x.shape == self.shape and (path in named or field.shift):
                chosen = self.host.read(x) != field.fill
                masks += [self.documents.shift(chosen, False), chosen]
        return [mask & real for mask in [*masks, self.documents.shift(real, False), real]]


def _on_host(fields: Mapping[str, Any], host: HostCopies) -> dict[str, Any]:
    # A full mask is large, and nothing on the host reads its values.
    small = [name for name, x in fields.items() if isinstance(x, Tensor) and (x.ndim < 3 or name == "position_ids")]
    return {**fields, **dict(zip(small, host.read_all([fields[name] for name in small]), strict=True))}


def read_documents(shape: tuple[int, int], fields: Mapping[str, Any], host: HostCopies) -> Documents:
    """The documents and padding that a batch's fields, or a model's arguments, describe."""
    fields = _on_host({name: fields[name] for name in DESCRIBING if fields.get(name) is not None}, host)
    mask = fields.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
        # A full mask says all there is to say, as it does in transformers.
        return Documents.read(shape)
    offsets = [torch.as_tensor(fields[name]) for name in CUMULATIVE_LENGTHS if name in fields]
    if any(not torch.equal(other.flatten(), offsets[0].flatten()) for other in offsets[1:]):
        raise ValueError("The batch's cumulative lengths differ between queries and keys, which is not supported.")
    positions = torch.atleast_2d(fields["position_ids"]) if "position_ids" in fields else None
    return Documents.read(shape, mask, positions, *offsets[:1])


def find_sequences(batch: Any, spec: BatchSpec, host: HostCopies | None = None) -> list[Sequences]:
    """The sets of per-token fields in a batch. There are none in a batch of strings."""
    if spec == "manual":
        return []
    is_dict = isinstance(spec, Mapping) and all(isinstance(field, Field | None) for field in spec.values())
    if spec not in ("auto", "shard") and not is_dict:
        raise ValueError(
            f"`batch_spec` must be 'auto', 'shard', 'manual' or a dict of `Field` or None, but it is {spec!r}."
        )
    found = {path: leaf for path, leaf in leaves(batch) if leaf is not None}
    declared = _declared(found, spec) if isinstance(spec, Mapping) else {}
    anchors = _anchors(found, declared, spec)
    members: dict[Path, list[Path]] = {anchor: [] for anchor in anchors}
    for path in found:
        owners = [anchor for anchor, prefix in anchors.items() if _belongs(path, anchor, prefix)]
        owner = max(owners or anchors, key=lambda anchor: (len(anchor), len(anchors[anchor])), default=None)
        if owner is not None and (owners or len(anchors) == 1):
            members[owner].append(path)
        elif declared.get(path) is not None:
            raise ValueError(f"The batch has several sets of sequences, and {_show(path)} is beside none of them.")
    host = host or HostCopies()
    return [
        _sequences(anchor, prefix, {path: found[path] for path in members[anchor]}, declared, spec, host)
        for anchor, prefix in anchors.items()
    ]


def _show(path: Path) -> str:
    return repr(".".join(map(str, path)) if len(path) != 1 else path[0])


def _declared(found: dict[Path, Any], spec: Mapping[Any, Field | None]) -> dict[Path, Field | None]:
    declared = {}
    for path, leaf in found.items():
        keys = [key for key in (".".join(map(str, path)), path[-1] if path else 0) if key in spec]
        if keys:
            declared[path] = field = spec[keys[0]]
            if field is not None and not (isinstance(leaf, Tensor) and leaf.ndim > max(1, field.dim, -field.dim - 1)):
                raise ValueError(f"`batch_spec` names {_show(path)}, which must be a tensor with rows and a sequence.")
    return declared


def _anchors(found: dict[Path, Any], declared: dict[Path, Field | None], spec: BatchSpec) -> dict[Path, str]:
    """The field that gives each set its shape, and the prefix that the set's names share."""
    anchors: dict[tuple[Path, str], Path] = {}
    for path, leaf in found.items():
        for name in TOKENS:
            if path and str(path[-1]).endswith(name) and declared.get(path, Field()) is not None:
                if isinstance(leaf, Tensor) and leaf.ndim >= 2:
                    anchors.setdefault((path[:-1], path[-1].removesuffix(name)), path)
                elif spec != "auto":
                    shown = tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
                    raise ValueError(f"{_show(path)} must be a [rows, length] tensor, but it is {shown}.")
    if anchors:
        return {path: prefix for (_, prefix), path in anchors.items()}
    if isinstance(spec, Mapping):
        return dict.fromkeys([path for path, field in declared.items() if field is not None][:1], "")
    shaped = [path for path, leaf in found.items() if isinstance(leaf, Tensor) and leaf.ndim >= 2]
    if named := [path for path in shaped if not all(isinstance(key, int) for key in path)]:
        if spec == "auto":
            return {}
        raise ValueError(
            f"The batch has no `input_ids`, so it is not clear which of {', '.join(map(_show, named))} are per token. "
            f"Name them, as in `batch_spec = {{{_show(named[0])}: Field()}}`, or set `batch_spec = 'manual'`."
        )
    return dict.fromkeys(shaped[:1], "")


def _belongs(path: Path, anchor: Path, prefix: str) -> bool:
    depth = max(len(anchor) - 1, 0)
    return path[:depth] == anchor[:depth] and (not prefix or str(path[depth]).startswith(prefix))


def rows_and_length(x: Tensor, dim: int) -> tuple[int, int]:
    """The sizes of a tensor whose sequence lies along ``dim``; zeros if it has too few dimensions."""
    return (x.shape[int(dim % x.ndim == 0)], x.shape[dim]) if x.ndim > max(1, dim, -dim - 1) else (0, 0)


def _sequences(
    anchor: Path,
    prefix: str,
    members: dict[Path, Any],
    declared: dict[Path, Field | None],
    spec: BatchSpec,
    host: HostCopies,
) -> Sequences:
    shape = rows_and_length(members[anchor], (declared.get(anchor) or Field()).dim)
    if 0 in shape:
        raise ValueError(f"The batch is empty: {_show(anchor)} has shape {tuple(members[anchor].shape)}.")
    is_named = bool(anchor) and not isinstance(anchor[-1], int)
    sequences = Sequences(anchor[:-1], prefix, shape, members[anchor].device, {}, {}, {}, is_named, host)
    for path, leaf in members.items():
        name = str(path[-1]).removeprefix(prefix) if path else ""
        fits = isinstance(leaf, Tensor) and leaf.shape[:2] == shape
        if not is_named and fits and path == list(members)[-1] != anchor and leaf.dtype == torch.int64:
            name = "labels"
        if path in declared:
            field = declared[path]
            if field is not None and rows_and_length(leaf, field.dim) != shape:
                raise _misfit(path, leaf, anchor, shape)
        elif name in PER_TOKEN:
            field = _known_field(name, leaf, shape)
            if field is None and not _may_stay_whole(name, leaf, shape):
                if spec == "auto":
                    continue
                raise _misfit(path, leaf, anchor, shape)
        elif fits and spec == "shard" and is_named and name not in CUMULATIVE_LENGTHS:
            raise ValueError(
                f"The batch field {_show(path)} has shape {tuple(leaf.shape)}, so it may or may not be per token. "
                f"Say which: `batch_spec = {{{_show(path)}: Field()}}` shards it, and `None` there keeps it whole."
            )
        else:
            field = Field() if fits and not isinstance(spec, Mapping) and not is_named else None
        if name in (*PER_TOKEN, *CUMULATIVE_LENGTHS):
            sequences.paths[name], sequences.known[name] = path, leaf
        if field is not None:
            sequences.fields[path] = leaf, field
    return sequences


def _known_field(name: str, leaf: Any, shape: tuple[int, int]) -> Field | None:
    if not isinstance(leaf, Tensor) or leaf.ndim < 2:
        return None
    if name == "position_ids":
        return Field(leaf.ndim - 1) if leaf.shape[-2:] in (shape, (1, shape[1])) and leaf.ndim < 4 else None
    if leaf.shape[:2] != shape or (name == "attention_mask" and leaf.ndim > 2):
        return None
    return Field(fill=IGNORE_INDEX if name in TARGETS and not leaf.is_floating_point() else 0)


def _may_stay_whole(name: str, leaf: Any, shape: tuple[int, int]) -> bool:
    if name == "attention_mask":
        return isinstance(leaf, Tensor) and leaf.ndim > 2 and leaf.shape[-1] == shape[1]
    # Labels may be one for each row.
    return name == "labels"


def _misfit(path: Path, leaf: Any, anchor: Path, shape: tuple[int, int]) -> ValueError:
    shown = f"has shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"is a {type(leaf).__name__}"
    return ValueError(
        f"The batch field {_show(path)} {shown}, but {_show(anchor)} has {shape[0]} rows of {shape[1]} tokens."
    )
