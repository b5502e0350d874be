"""This rank's part of a batch, and the operations that span the parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_seqpar.attention.cost import pairs_computed
from lightning_seqpar.attention.functional import hybrid_attention, kernels_used
from lightning_seqpar.attention.ulysses import choose_ulysses_size
from lightning_seqpar.distributed.collectives import Group, all_gather, all_reduce, group_rank, group_size
from lightning_seqpar.kernels.cpu import fast_cpu_dtype
from lightning_seqpar.kernels.sums import accumulation_dtype
from lightning_seqpar.layout.batch import IGNORE_INDEX, Sequences
from lightning_seqpar.layout.documents import Documents
from lightning_seqpar.layout.host import HostCopies, to_device
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.reach import Reach, Window
from lightning_seqpar.layout.tree import Path


@dataclass(frozen=True)
class Settings:
    """How batches are laid out and attention runs."""

    attention: str = "auto"
    ulysses_size: int | str = "auto"
    layout: str = "auto"
    kernel: str = "auto"
    remove_padding: bool = False
    # Context ranks on one node.
    node_size: int = 1
    # The mask whose work the layout evens out.
    is_causal: bool = True
    window: Window = None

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

    def plan(self, documents: Documents, size: int) -> Layout:
        mask = {"is_causal": self.is_causal, "window": self.window}
        return documents.plan(size, kind=self.layout_kind, remove_padding=self.remove_padding, **mask)


# Not a dataclass: FSDP's mixed precision copies those among a block's arguments.
class Shard:
    """The tokens of a batch that this rank holds. :func:`current_shard` returns it inside a step."""

    def __init__(
        self,
        documents: Documents,
        settings: Settings,
        group: Group,
        device: torch.device,
        sequences: Sequences | None = None,
    ) -> None:
        self.documents, self.settings, self.group, self.device = documents, settings, group, device
        self.layout, self.rank = settings.plan(documents, group_size(group)), group_rank(group)
        # The batch fields behind this shard; none when sharding starts inside the model.
        self.sequences = sequences
        self.host = HostCopies() if sequences is None else sequences.host
        # The shards of the fields with a known meaning, and which of those were not in the batch.
        self.fields: dict[str, Tensor] = {}
        self.added: set[str] = set()
        self.attention_calls = 0
        # Query-key pairs that this rank has computed, over all heads.
        self.pairs = 0
        self._wholes: list[tuple[Tensor, int, Tensor]] = []

    @property
    def global_length(self) -> int:
        """The length of the whole rows."""
        return self.layout.length

    @property
    def known(self) -> dict[str, Any]:
        """The batch's whole fields with a known meaning."""
        return {} if self.sequences is None else self.sequences.known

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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, **options: Any) -> Tensor:
        """Attention on ``[rows, heads, local, size]`` shards; see :func:`hybrid_attention` for the options."""
        self.attention_calls += 1
        options = {name: value for name, value in options.items() if value is not None}
        settings, layout = self.settings, self.layout
        is_ordinary = layout.is_plain and settings.kernel == "auto" and options.keys() <= {"scale", "dropout_p"}
        if is_ordinary and _torch_is_fused(q, k, v, options.get("dropout_p", 0.0)):
            kernels_used(layout).add("torch")
            # torch's function is overridden inside a step, and would lead back here.
            with torch._C.DisableTorchFunction():
                grouped = q.shape[1] != k.shape[1]
                return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=grouped, **options)
        ulysses_size = settings.ulysses_size_for(q.shape[1], k.shape[1], layout.size)
        if layout.size > 1:
            cut = layout.chunked(options["chunk_size"]) if "chunk_size" in options else layout
            reach = Reach.of(is_causal, options.get("window"))
            self.pairs += pairs_computed(cut, reach, q.shape[1], ulysses_size, self.rank)
        return hybrid_attention(
            q,
            k,
            v,
            layout=layout,
            group=self.group,
            ulysses_size=ulysses_size,
            is_causal=is_causal,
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
                sequences.refuse_targets_on_padding(self.host.read(labels))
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

    def keep_from_host(self, targets: Tensor) -> Tensor:
        """Upload and shard whole rows of targets, which then count as a batch field."""
        return self._keep(None, self.host.upload(targets, self.device), 1, IGNORE_INDEX, None)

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

    def is_field(self, x: Any) -> bool:
        """Whether ``x`` is a ``[rows, local]`` batch field, unchanged."""
        whole = self.original(x)
        return whole is not None and whole.shape == self.documents.real.shape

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

    def next_token_targets(self, labels: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        """The shard of the targets for these unshifted labels, whether they are the batch's or made in the step."""
        ours = self.fields.get("shift_labels")
        if shift_labels is not None and not self.is_generated(shift_labels):
            return shift_labels
        if ours is not None and labels is self.fields.get("labels") and self.original(labels) is not None:
            return ours
        whole = self.whole_on_host(labels, fill=IGNORE_INDEX)
        if self.sequences is not None:
            self.sequences.refuse_targets_on_padding(whole)
        return self.keep_from_host(self.documents.shift(whole, IGNORE_INDEX))

    def same_document(self) -> Tensor:
        """``[rows, length, length]``, for short probes: a key is in the query's document, or is the query."""
        numbers = self.documents.numbers[:, :, None]
        same = (numbers == numbers.transpose(0, 2, 1)) & (numbers >= 0)
        return to_device(same | np.eye(self.global_length, dtype=bool), self.device)


def _torch_is_fused(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> bool:
    """Whether torch's own function is as fast as ours, and sure not to fall back to a full matrix of scores."""
    if q.shape[-1] != v.shape[-1]:
        return False
    if q.is_cpu:
        return not dropout_p and fast_cpu_dtype(q.dtype) == q.dtype
    return q.is_cuda and q.shape[-1] % 8 == 0 and q.shape[1] == k.shape[1]
