"""From a plan of styles to tensor-parallel layers, placements, and the gradients that need a sum."""

import warnings
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_seqpar.distributed.collectives import Group, group_size
from lightning_seqpar.distributed.mesh import divisors
from lightning_seqpar.model_parallel import layers
from lightning_seqpar.models.block_call import SequenceSplit
from lightning_seqpar.models.names import stacks
from lightning_seqpar.step.wrappers import unwrapped

COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
EMBEDDING, SUMMED = "embedding_rowwise", "replicated_with_grad_allreduce"
STYLES = (*COLUMNS, *ROWS, EMBEDDING, SUMMED)

# A parameter, named by its module: sharding replaces the parameter object, and FSDP does so again.
Slot = tuple[nn.Module, str]


def sum_over_tensor_group(module: nn.Module, *names: str) -> None:
    """Mark replicated parameters that see only a tensor rank's part of the heads or of the sequence.

    Their gradients are summed over the tensor group. Without ``names``, all parameters of ``module`` are marked. Call
    this before the run starts, as in ``__init__`` or ``configure_model``.
    """
    for name in names or [name for name, _ in module.named_parameters()]:
        path, _, own = name.rpartition(".")
        module.get_parameter(name)
        vars(module.get_submodule(path)).setdefault("_summed_over_tensor_group", set()).add(own)


def summed_slots(root: nn.Module) -> list[Slot]:
    return [(m, name) for m in root.modules() for name in sorted(vars(m).get("_summed_over_tensor_group", ()))]


def _is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and isinstance(getattr(module, "base_layer", None), nn.Linear)


def _fits(module: Any, style: str) -> bool:
    if style in (*COLUMNS, *ROWS):
        is_plain_lora = _is_lora(module) and not len(getattr(module, "lora_magnitude_vector", ()))
        return is_plain_lora or type(module).forward is nn.Linear.forward
    return isinstance(module, nn.Embedding) if style == EMBEDDING else style == SUMMED


class TensorPlan:
    """Checks the styles and wraps the layers. ``shard_dims`` then says which parameters to split, and how."""

    def __init__(
        self,
        root: nn.Module,
        models_own: dict[nn.Module, str],
        users: dict[nn.Module, Any],
        group: Group,
        splits_sequence: bool,
    ) -> None:
        self.names = {module: name for name, module in root.named_modules()}
        self.parents = {child: parent for parent in root.modules() for child in parent.children()}
        self.shared, self.size = layers.TensorGroup(group), group_size(group)
        self.torch_styles = {module: style for module, style in users.items() if isinstance(style, ParallelStyle)}
        self.styles = self._usable(models_own) | {m: s for m, s in users.items() if m not in self.torch_styles}
        self.shard_dims: dict[Slot, int] = {}
        for module in self.torch_styles:
            self.styles.pop(module, None)
        for module, style in self.styles.items():
            if style not in STYLES or not _fits(module, style):
                raise ValueError(
                    f"`tensor_parallel_plan()` gives {self.names[module]!r}, a {type(module).__name__}, the style "
                    f"{style!r}. Linear layers take {[*COLUMNS, *ROWS]}, embeddings {EMBEDDING!r} and any module "
                    f"{SUMMED!r} or one of torch's parallel styles."
                )
        self._follow_ties(root)
        self._check_sizes()
        on_split_sequence = self._split_sequences(root) if splits_sequence else {}
        for module, style in self.styles.items():
            self._apply(module, style, on_split_sequence.get(module))

    def _usable(self, styles: dict[nn.Module, str]) -> dict[nn.Module, str]:
        """A model's plan, less each attention or MLP that has a part which we cannot split."""
        unfit = [module for module, style in styles.items() if not _fits(module, style)]
        is_alone = {m: styles[m] == EMBEDDING or hasattr(self.parents[m], "get_output_embeddings") for m in unfit}
        around = [m if is_alone[m] or styles[m].endswith("parameter") else self.parents[m] for m in unfit]
        if unfit and dist.get_rank() == 0:
            warnings.warn(
                f"Tensor parallelism leaves {len(set(around))} modules whole on every rank, such as "
                f"{self.names[around[0]]!r}: the style {styles[unfit[0]]!r} is not supported for its "
                f"{type(unfit[0]).__name__}.",
                stacklevel=2,
            )
        whole = {inner for module in around for inner in module.modules()}
        return {module: style for module, style in styles.items() if module not in whole}

    def _follow_ties(self, root: nn.Module) -> None:
        """A tied embedding and head are split together, or not at all."""
        holders: dict[int, list[nn.Module]] = {}
        for module in root.modules():
            if isinstance(weight := module._parameters.get("weight"), nn.Parameter):
                holders.setdefault(id(weight), []).append(module)
        for tied in (modules for modules in holders.values() if len(modules) > 1):
            planned = [m if m in self.styles else self.parents[m] if _is_lora(self.parents[m]) else m for m in tied]
            if not any(module in self.styles for module in planned):
                continue
            natural = {m: EMBEDDING if isinstance(m, nn.Embedding) else "colwise_gather_output" for m in planned}
            is_wrapped = any(hasattr(self.parents[module], "base_layer") for module in planned)
            for module, style in natural.items():
                if is_wrapped or not all(_fits(*entry) for entry in natural.items()):
                    self.styles.pop(module, None)
                else:
                    self.styles.setdefault(module, style)

    def _check_sizes(self) -> None:
        counts = {}
        for module, style in self.styles.items():
            parent: Any = self.parents[module]
            if style in ("colwise", *ROWS):
                rows, columns = getattr(module, "base_layer", module).weight.shape  # type: ignore[misc]
                features, head = columns if style in ROWS else rows, _head_size(parent)
                is_by_head = head is not None and style != "rowwise_split_input" and features % head == 0
                counts[self.names[module]] = (features // head, "heads") if is_by_head else (features, "features")
        for name, (count, unit) in counts.items():
            if count % self.size:
                sizes = [size for size in divisors(count) if all(other % size == 0 for other, _ in counts.values())]
                raise ValueError(
                    f"`tensor_parallel_size={self.size}` does not divide the {count} {unit} of {name!r}. This model "
                    f"works with the sizes {sizes}; context parallelism takes any size."
                )

    def _split_sequences(self, root: nn.Module) -> dict[nn.Module, str]:
        """Split the sequence inside each stack of planned blocks. Returns how each layer's input reaches it."""
        planned = [stack for stack in stacks(root) if any(m in self.styles for block in stack for m in block.modules())]
        if not planned or self.torch_styles:
            raise ValueError(
                "`tensor_sequence_parallel=True` needs blocks in an `nn.ModuleList` whose layers have the styles "
                "'colwise' and 'rowwise'. With torch's own parallel styles, put its `SequenceParallel` in the plan."
            )
        entries: dict[nn.Module, str] = {}
        for stack in planned:
            blocks = [unwrapped(block) for block in stack]
            for block in blocks:
                takes, gives = block is not blocks[0], block is not blocks[-1]
                vars(block)["sequence_split"] = SequenceSplit(takes, gives, self.shared.split, self.shared.join)
                own = [name for name, _ in block.named_parameters(recurse=False)]
                if own:
                    sum_over_tensor_group(block, *own)
                for child in block.children():
                    entries |= self._split_around(unwrapped(child))
            layers.wrap(blocks[0], layers.split_sequence, self.shared)
            layers.wrap(blocks[-1], layers.join_sequence, self.shared)
        return entries

    def _split_around(self, child: nn.Module) -> dict[nn.Module, str]:
        inside = {module: self.styles[module] for module in child.modules() if module in self.styles}
        linear = {module: style for module, style in inside.items() if style != SUMMED}
        if child in linear:
            return {child: "gather"}
        if not linear and all(parameter.ndim < 2 for parameter in child.parameters()):
            sum_over_tensor_group(child)
            return {}
        if linear and (set(linear.values()) <= {"colwise"} or set(linear.values()) <= {"rowwise"}):
            raise ValueError(
                f"With `tensor_sequence_parallel=True`, {self.names[child]!r} must hold both its 'colwise' and its "
                "'rowwise' layers."
            )
        in_layers = {inner for module in inside for inner in module.modules()}
        is_split_inside = bool(linear) and all(module in in_layers for module in child.modules() if module._parameters)
        layers.run_on_joined_sequence(self.shared, child, is_split_inside=is_split_inside)
        return dict.fromkeys(linear, "gathered") if is_split_inside else {}

    def _apply(self, module: Any, style: str, entry: str | None) -> None:
        if style == SUMMED:
            sum_over_tensor_group(module)
        elif style == EMBEDDING:
            self.shard_dims[module, "weight"] = 0
            layers.wrap(module, layers.embedding, self.shared, module)
        else:
            is_row, split = style in ROWS, [getattr(module, "base_layer", module)]
            if _is_lora(module):
                split += (module.lora_A if is_row else module.lora_B).values()
                sum_over_tensor_group(module.lora_B if is_row else module.lora_A)
            for linear in split:
                self.shard_dims[linear, "weight"] = int(is_row)
                if linear.bias is not None and is_row:
                    sum_over_tensor_group(linear, "bias")
                elif linear.bias is not None:
                    self.shard_dims[linear, "bias"] = 0
                # Every rank adds its share of a row layer's bias, before the sum.
                layers.wrap(linear, layers.linear_on_part, linear, 1 / self.size if is_row else 1)
            # Its input or its output is only this rank's part of the features.
            module.splits_features = style != "colwise_gather_output"
            if is_row:
                layers.wrap(module, layers.row, self.shared, style == "rowwise_split_input", entry is not None)
            else:
                features = len(split[0].weight) if style == "colwise_gather_output" else None
                layers.wrap(module, layers.column, self.shared, entry or "copy", features)


def _head_size(attention: Any) -> Any:
    for name in ("head_dim", "head_size", "attention_head_size"):
        if isinstance(size := getattr(attention, name, None), int):
            return size * 3 if hasattr(attention, "query_key_value") else size
    return None
