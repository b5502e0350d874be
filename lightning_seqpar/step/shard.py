"""This rank's part of a batch, and the operations that span the parts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_seqpar.attention.cost import pairs_computed
from lightning_seqpar.attention.functional import hybrid_attention, kernels_used
from lightning_seqpar.attention.ulysses import choose_ulysses_size
from lightning_seqpar.distributed.collectives import all_gather, all_reduce
from lightning_seqpar.distributed.dtypes import accumulation_dtype
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.kernels.cpu import fast_cpu_dtype
from lightning_seqpar.layout.batch import Sequences
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.planning import plan_pieces
from lightning_seqpar.layout.prefixes import Prefixes
from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.layout.reach import Reach, Window
from lightning_seqpar.layout.tree import Path

UNSHARE = "Documents here share the computation of their common prefix. Pass `share_prefixes=False` to the strategy."


@dataclass(frozen=True)
class Settings:
    """How batches are laid out and attention runs."""

    attention: str = "auto"
    ulysses_size: int | str = "auto"
    layout: str = "auto"
    kernel: str = "auto"
    remove_padding: bool = False
    # Whether a text model's rows become one pool without padding, and common prefixes in it are computed once.
    pools_rows: bool = False
    share_prefixes: bool = False
    # Context ranks on one node.
    node_size: int = 1
    # Whether a module that is not token-wise is an error, and is looked for at length.
    verify: bool = True
    # The mask whose work the layout evens out.
    is_causal: bool = True
    window: Window = None
    activation_checkpointing: bool | str = False
    # Tokens in a tile, over all rows.
    tile_size: int | str = "auto"
    activation_offload: bool = False
    # The host memory that this rank may fill, in bytes.
    host_room: float = math.inf

    def tile_size_on(self, device_type: str) -> int:
        """An accelerator needs long tiles to fill its matmuls, and to outweigh adding up their weight gradients."""
        return self.tile_size if isinstance(self.tile_size, int) else 2048 if device_type == "cpu" else 16384

    @property
    def layout_kind(self) -> str:
        if self.layout != "auto":
            return self.layout
        # Ulysses pools all tokens anyway, so there is nothing to balance.
        return "contiguous" if self.attention == "ulysses" else "balanced"

    def ulysses_size_for(self, heads: int, kv_heads: int, size: int) -> int:
        if size == 1 or self.attention == "ring":
            return 1
        if self.attention == "ulysses":
            return size
        if isinstance(self.ulysses_size, int):
            return self.ulysses_size
        return choose_ulysses_size(heads, kv_heads, size, self.node_size, hybrid=self.attention == "hybrid")

    def for_tables(self, documents: Documents) -> "Settings":
        """Settings that keep the rows and cut them all alike, so that a table without rows, as of RoPE, can be cut."""
        is_alike = documents.has_equal_rows or self.layout_kind == "contiguous"
        return replace(self, remove_padding=False, layout=self.layout if is_alike else "zigzag")

    def pooling(self, documents: Documents) -> "Settings":
        """Settings that join all rows into one, without their padding."""
        return replace(self, remove_padding=len(documents.real) > 1 or not documents.real.all())

    def plan(self, documents: Documents, size: int, prefixes: Prefixes | None = None) -> Layout:
        if prefixes is None:
            options = {name: getattr(self, name) for name in ("is_causal", "window", "remove_padding", "node_size")}
            return documents.plan(size, kind=self.layout_kind, **options)
        reach = Reach.of(True, self.window)
        layout = plan_pieces([prefixes.nodes], documents.shape, size, self.layout_kind, reach, self.node_size)
        layout.shared = prefixes.copies, prefixes.sources
        return layout


# Not a dataclass: FSDP's mixed precision copies those among a block's arguments.
class Shard:
    """The tokens of a batch that this rank holds. :func:`current_shard` returns it inside a step."""

    # Whether tensors in its scope are parts of the sequences.
    is_local = True

    def __init__(
        self,
        documents: Documents,
        settings: Settings,
        mesh: Mesh,
        device: torch.device,
        host: HostCopies,
        sequences: Sequences | None = None,
        prefixes: Prefixes | None = None,
    ) -> None:
        self.documents, self.settings, self.mesh, self.device, self.host = documents, settings, mesh, device, host
        self.group, self.rank = mesh.context, mesh.context_rank
        # The batch fields behind this shard; none when it is cut inside a model.
        self.sequences = sequences
        # The tree whose nodes the ranks hold, if tokens are shared.
        self.prefixes = prefixes
        # The shards of the fields with a known meaning, and which of those were not in the batch.
        self.fields: dict[str, Tensor] = {}
        self.added: set[str] = set()
        # The per-token results that the library has given to a step on this shard, as keys.
        self.results = WeakIdKeyDictionary()
        self.has_pooled = False
        self.attention_calls = 0
        # Query-key pairs that this rank has computed, over all heads.
        self.pairs = 0
        # The masks of its attention calls, each with its Ulysses size.
        self.masks: set[tuple[Mask, int]] = set()
        self._wholes: list[tuple[Tensor, int, Tensor]] = []
        # What layer after layer asks for again: arguments that have been cut, and the last mask that was read.
        self.cut_arguments = WeakIdKeyDictionary()
        self.read_mask: tuple[Any, Tensor, Mask | None] | None = None

    @cached_property
    def layout(self) -> Layout:
        return self.settings.plan(self.documents, self.mesh.context_size, self.prefixes)

    @cached_property
    def unshared(self) -> "Shard":
        """The shard of the same documents in which every token has a slot of its own."""
        return Shard(self.documents, self.settings, self.mesh, self.device, self.host) if self.prefixes else self

    @cached_property
    def slots(self) -> np.ndarray:
        """``[rows, length]``: each token's slot, counting through all ranks' shards; -1 for removed padding."""
        return self.layout.slots().numpy()

    @cached_property
    def real_slots(self) -> np.ndarray:
        """The same with -1 for all padding, where a model's output means nothing."""
        return self.slots if self.documents.real.all() else np.where(self.documents.real, self.slots, -1)

    @property
    def global_length(self) -> int:
        """The length of the whole rows."""
        return self.documents.shape[1]

    @property
    def local_length(self) -> int:
        return self.layout.local_length

    @property
    def known(self) -> dict[str, Any]:
        """The batch's whole fields with a known meaning."""
        return {} if self.sequences is None else self.sequences.known

    @property
    def targets(self) -> Tensor | None:
        """The batch's per-token targets, as its loss reads them."""
        return self.fields.get("shift_labels", self.fields.get("labels"))

    @cached_property
    def positions(self) -> Tensor:
        """``[rows, local]``: each token's position in its document."""
        if "position_ids" in self.fields:
            return self.fields["position_ids"]
        return self.shard(self.documents.positions(self.device))

    @cached_property
    def valid(self) -> Tensor:
        """``[rows, local]``: False on padding and added slots."""
        return self.document_numbers >= 0

    @property
    def document_numbers(self) -> Tensor:
        return self.layout.documents(self.rank, self.device)

    @property
    def host_document_numbers(self) -> np.ndarray:
        return self.layout.documents(self.rank).numpy()

    def shard(self, x: Tensor, dim: int = 1, *, fill: float = 0, row_dim: int | None = None) -> Tensor:
        """This rank's part of a tensor over the whole rows. Differentiable."""
        return self.layout.shard(x, self.rank, dim, fill=fill, row_dim=row_dim)

    def gather(self, x: Tensor, dim: int = 1, *, fill: float = 0, row_dim: int | None = None) -> Tensor:
        """The whole rows of a per-token tensor, on every rank. Differentiable."""
        return self.layout.unshard(all_gather(x[None], 0, self.group).unbind(), dim, fill=fill, row_dim=row_dim)

    def sum(self, x: Tensor, *, per_document: bool = False) -> Tensor:
        """Sum ``[rows, local, ...]`` over each whole row or document, without padding. Differentiable."""
        layout = self.layout
        if x.shape[:2] != layout.local_shape:
            raise ValueError(f"A tensor of shape {tuple(x.shape)} is not a shard of {layout}.")
        count = layout.document_count if per_document else layout.rows
        bins = self.document_numbers if per_document else layout.tokens(self.rank, self.device) // layout.length
        dtype = accumulation_dtype(x.dtype) if x.is_floating_point() else torch.int64
        # Padding goes into a spare last bin, so that a NaN there stays there.
        totals = x.new_zeros((count + 1, *x.shape[2:]), dtype=dtype)
        totals = totals.index_add(0, bins.where(self.valid, count).flatten(), x.flatten(0, 1).to(dtype))
        return all_reduce(totals[:count], self.group).to(x.dtype if x.is_floating_point() else dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Mask, **options: Any) -> Tensor:
        """Attention on ``[rows, heads, local, size]`` shards; see :func:`hybrid_attention` for the options."""
        self.attention_calls += 1
        options = {name: value for name, value in options.items() if value is not None}
        settings, layout = self.settings, self.layout
        if self.prefixes and (options.get("dropout_p") or "attn_mask" in options or not self.prefixes.allow(visible)):
            raise RuntimeError(f"Attention has gained dropout or another mask since its block was checked. {UNSHARE}")
        is_ordinary = layout.is_plain and settings.kernel == "auto" and options.keys() <= {"scale", "dropout_p"}
        if is_ordinary and visible in (Reach(), Reach(right=0)) and _torch_is_fused(q, k, v, options.get("dropout_p")):
            kernels_used(layout).add("torch")
            options |= {"is_causal": visible != Reach(), "enable_gqa": q.shape[1] != k.shape[1]}
            # torch's function is overridden inside a step, and would lead back here.
            with torch._C.DisableTorchFunction():
                return F.scaled_dot_product_attention(q, k, v, **options)
        ulysses_size = settings.ulysses_size_for(q.shape[1], k.shape[1], layout.size)
        if layout.size > 1:
            self.masks.add((visible, ulysses_size))
            self.pairs += pairs_computed(layout, visible, q.shape[1], ulysses_size, self.rank)
        return hybrid_attention(
            q,
            k,
            v,
            layout=layout,
            group=self.group,
            ulysses_size=ulysses_size,
            visible=visible,
            kernel=settings.kernel,
            **options,
        )

    def take_fields(self, *, adds_targets: bool) -> dict[Path, Tensor]:
        """Shard the batch's per-token fields, with positions and next-token targets added where they are missing."""
        sequences = self.sequences
        assert sequences is not None
        names = {path: name for name, path in sequences.paths.items()}
        taken = {}
        for path, (whole, spec) in sequences.fields.items():
            shifted = self._shift(whole, spec.fill, spec.dim % whole.ndim) if spec.shift else whole
            row_dim = whole.ndim - 2 if names.get(path) == "position_ids" else None
            taken[path] = self._keep(names.get(path), shifted, spec.dim, spec.fill, row_dim)

        missing = {}
        if "position_ids" not in self.fields:
            missing["position_ids"] = self.documents.positions(self.device), 0
        labels = sequences.labels
        if adds_targets and labels is not None and "shift_labels" not in self.fields:
            if not sequences.fields[sequences.paths["labels"]][1].shift:
                refuse_targets_on_padding(self.host.read(labels), self.known.get("attention_mask"), self.host)
            missing["shift_labels"] = self._shift(labels, IGNORE_INDEX), IGNORE_INDEX
        for name, (whole, fill) in missing.items() if sequences.is_named else ():
            self.added.add(name)
            taken[(*sequences.parent, sequences.prefix + name)] = self._keep(name, whole, 1, fill, None)
        return taken

    def _shift(self, whole: Tensor, fill: float, dim: int = 1) -> Tensor:
        if whole.is_floating_point():
            return self.documents.shift(whole, fill, dim)
        # Targets and masks are counted on the host.
        return self.host.upload(self.documents.shift(self.host.read(whole), fill, dim), whole.device)

    def _keep(self, name: str | None, whole: Tensor, dim: int, fill: float, row_dim: int | None) -> Tensor:
        # Inference tensors have no version, and the version tells whether the step has changed a field in place.
        grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            local = self.shard(whole, dim, fill=fill, row_dim=row_dim).contiguous()
            local = local.clone() if local.is_inference() else local
        self._wholes.append((local, local._version, whole))
        if name is not None:
            self.fields[name] = local
        return local

    def holds(self, x: Any) -> bool:
        """Whether this very tensor came out of sharding the batch."""
        return any(x is local for local, _, _ in self._wholes)

    def original(self, x: Any) -> Tensor | None:
        """The whole tensor that ``x`` was cut from, unless ``x`` is not a batch field or has been changed."""
        return next((whole for local, version, whole in self._wholes if x is local and x._version == version), None)

    def is_generated(self, x: Any) -> bool:
        """Whether ``x`` is a field that sharding added, unchanged."""
        return any(x is self.fields[name] for name in self.added) and self.original(x) is not None

    def whole(self, x: Tensor, *, fill: float = 0) -> Tensor:
        """Like :meth:`gather`, with no communication for a batch field."""
        original = self.original(x)
        return self.gather(x, fill=fill) if original is None else original

    def whole_on_host(self, x: Tensor, *, fill: float = 0) -> Tensor:
        """Like :meth:`whole`, on the host. For a batch field there is no wait either."""
        return self.host.read(self.whole(x, fill=fill))

    def whole_labels(self, labels: Tensor) -> Tensor:
        """Whole rows of unshifted labels: the loader's own if these are the batch's, whatever `batch_spec` has done."""
        is_the_batchs = labels is self.fields.get("labels") and self.original(labels) is not None
        return self.known["labels"] if is_the_batchs else self.whole(labels, fill=IGNORE_INDEX)

    def forget_graphs(self) -> None:
        """Let go of every tensor that needs a gradient."""
        self._wholes = [entry for entry in self._wholes if not entry[2].requires_grad]
        self.fields = {name: x for name, x in self.fields.items() if not x.requires_grad}
        self.sequences, self.read_mask = None, None


class WholeRows(Shard):
    """Stands for the batch in a step that sees all of it: the one shard of a group of one."""

    is_local = False

    def __init__(self, sequences: Sequences, mesh: Mesh) -> None:
        alone = mesh.without_context()
        super().__init__(sequences.documents, Settings(), alone, sequences.device, sequences.host, sequences)
        self._held = [x for x, _ in sequences.fields.values()]
        self.fields = {
            name: sequences.known[name] for name, path in sequences.paths.items() if path in sequences.fields
        }
        self._labels, self._has_shifted_labels = sequences.labels, False

    def lookups(self, *, adds_targets: bool) -> dict[str, Any]:
        """How to make each field that the batch lacks and a step may ask for."""
        makers = {"position_ids": lambda: self.positions}
        if adds_targets and self._labels is not None:
            self._has_shifted_labels = "shift_labels" not in self.fields
            makers["shift_labels"] = lambda: self.shifted_labels
        return {name: make for name, make in makers.items() if name not in self.fields}

    @property
    def targets(self) -> Tensor | None:
        if self._has_shifted_labels:
            return self.shifted_labels
        return super().targets

    @cached_property
    def shifted_labels(self) -> Tensor:
        assert self._labels is not None
        refuse_targets_on_padding(self.host.read(self._labels), self.fields.get("attention_mask"), self.host)
        return self._shift(self._labels, IGNORE_INDEX)

    def holds(self, x: Any) -> bool:
        return any(x is held for held in self._held)

    def original(self, x: Any) -> Tensor | None:
        return x

    def whole_labels(self, labels: Tensor) -> Tensor:
        return labels

    def forget_graphs(self) -> None:
        self._held = [x for x in self._held if not x.requires_grad]
        super().forget_graphs()


def refuse_targets_on_padding(labels: Tensor, mask: Any, host: HostCopies, ignore_index: int = IGNORE_INDEX) -> None:
    """``labels`` are whole rows on the host."""
    if isinstance(mask, Tensor) and mask.shape == labels.shape and (labels[host.read(mask) == 0] != ignore_index).any():
        raise ValueError(
            "`labels` has targets where `attention_mask` is 0, and padding cannot be trained on. "
            "Set them to -100: `labels = labels.masked_fill(attention_mask == 0, -100)`."
        )


def _torch_is_fused(q: Tensor, k: Tensor, v: Tensor, dropout_p: float | None) -> bool:
    """Whether torch's own function is as fast as ours, and sure not to fall back to a full matrix of scores."""
    if q.shape[-1] != v.shape[-1]:
        return False
    if q.is_cpu:
        return not dropout_p and fast_cpu_dtype(q.dtype) == q.dtype
    return q.is_cuda and q.shape[-1] % 8 == 0 and q.shape[1] == k.shape[1]
