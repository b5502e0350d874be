"""Everything that is swapped in a module's models for one run."""

import sys
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from torch import nn

from lightning_seqpar.attention.functional import kernels_used
from lightning_seqpar.distributed.collectives import group_rank
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.host import HostCopies
from lightning_seqpar.models.around import call_inside
from lightning_seqpar.models.blocks import install_blocks
from lightning_seqpar.models.declared import Convolved, Recurring
from lightning_seqpar.models.gathered import Gathered
from lightning_seqpar.models.heads import HeadSettings, install_heads
from lightning_seqpar.models.litgpt_attention import adapt_litgpt
from lightning_seqpar.models.mixers import Mixer
from lightning_seqpar.models.names import called_models, match_modules
from lightning_seqpar.models.norms import install_norms
from lightning_seqpar.models.plan import (
    Convolution,
    Gather,
    PlanEntry,
    Recurrence,
    Split,
    Stack,
    Whole,
    gather_output,
    run_split,
)
from lightning_seqpar.models.step_models import StepModel
from lightning_seqpar.models.torch_modules import ATTENTION_OVERRIDES, adapt_torch_modules
from lightning_seqpar.step.noise import NOISE_OVERRIDES
from lightning_seqpar.step.requests import Attention
from lightning_seqpar.step.running import BACKWARD_OVERRIDES
from lightning_seqpar.step.scope import WHOLE, Override, Step, run_with
from lightning_seqpar.step.scores import LossSettings
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.step.swaps import Swaps
from lightning_seqpar.step.wrappers import fsdp_modules, plain_name

_NO_BLOCK = (
    "`activation_checkpointing` has no effect, since no stack of blocks was sharded in this step. Name one with "
    "`Stack()` in `context_parallel_plan()`, remove `batch_spec`, or use the model's own checkpointing."
)


def transformers_models(root: nn.Module) -> list[Any]:
    # A module cannot hold a transformers model unless something has imported that library.
    if "transformers.modeling_utils" not in sys.modules:
        return []
    from lightning_seqpar.models.transformers.anatomy import outermost_models

    return list(outermost_models(root))


@dataclass
class Installation:
    """Adapts the models that ``root`` holds, until ``swaps`` is undone.

    Args:
        root: A LightningModule, or any other holder of models.
        mesh: This rank's groups.
        settings: The strategy's.
        plan: The result of ``context_parallel_plan()``.
        loss: How a transformers model's loss is reduced.
        updates_in_step: The step itself may run backward and update the weights.
        has_own_fsdp: The user has called ``fully_shard``, so any module may free its weights after its forward.
    """

    root: nn.Module
    mesh: Mesh
    settings: Settings
    plan: Mapping[str, PlanEntry]
    loss: LossSettings
    updates_in_step: bool = False
    has_own_fsdp: bool = False
    swaps: Swaps = field(default_factory=Swaps)

    def __post_init__(self) -> None:
        root, swaps = self.root, self.swaps
        self._models = list(called_models(root))
        self._warned = self._warned_of_checkpointing = self._warned_of_gathering = False
        self.overrides: dict[Callable, Override] = ATTENTION_OVERRIDES | NOISE_OVERRIDES | BACKWARD_OVERRIDES
        entries = list(match_modules(root, self.plan, "context_parallel_plan()"))
        if unknown := [entry for _, _, entry in entries if not isinstance(entry, PlanEntry)]:
            kinds = ", ".join(kind.__name__ for kind in get_args(PlanEntry))
            raise TypeError(f"`context_parallel_plan()` maps to one of {kinds}, not to {unknown[0]!r}.")
        has_fsdp = bool(fsdp_modules(root))
        self.mesh = replace(self.mesh, frees_weights=has_fsdp or self.updates_in_step)

        # Wrappers that are put on later run first. These belong inside a block's.
        declared = [entry for entry in self.plan.values() if isinstance(entry, Attention)] + adapt_litgpt(root, swaps)
        masks = [(entry.is_causal, entry.window) for entry in declared if entry.is_causal is not None]
        adapt_torch_modules(root, swaps)
        for _, module, entry in entries:
            if isinstance(entry, Attention):
                swaps.wrap(module, run_with, {"declared": entry})
        mixers = {module: mixer for name, module, entry in entries if (mixer := _mixer(name, module, entry))}
        for module, mixer in mixers.items():
            swaps.wrap(module, mixer.run)
        text_modules = self._adapt_transformers(masks, mixers.keys())
        if masks:
            is_causal, window = min(masks, key=lambda mask: (mask[1] is not None, mask[0]))
            self.settings = replace(self.settings, is_causal=is_causal, window=window)

        around_blocks = {module: entry for _, module, entry in entries if isinstance(entry, Stack | Whole)}
        blocks = install_blocks(root, around_blocks, swaps)
        heads = HeadSettings(self.loss.options, self.has_own_fsdp or self.updates_in_step)
        if self.settings.activation_checkpointing:
            install_norms(_outside(root, set(blocks)), swaps)
        install_heads(_outside(root, set(blocks)), heads, swaps)
        names = {module: plain_name(name) for name, module in root.named_modules()}
        for model in self._models:
            swaps.wrap(
                model,
                call_inside,
                StepModel(names[model], model, not text_modules.isdisjoint(model.modules())).around_call,
            )
        # Where a model itself starts or ends sharding, that holds for what the step calls next.
        for name, module, entry in entries:
            if isinstance(entry, Whole):
                swaps.wrap(module, run_with, WHOLE)
            elif isinstance(entry, Split):
                swaps.wrap(module, run_split, entry)
            elif isinstance(entry, Gather) and entry.at == "output":
                swaps.wrap(module, gather_output, name, entry.dim)

        in_text = {id(parameter) for module in text_modules for parameter in module.parameters()}
        self.has_other_models = any(id(parameter) not in in_text for parameter in root.parameters())
        self.swapped += ["torch attention"] * self.has_other_models
        self.swapped += [f"{name} ({type(entry).__name__})" for name, entry in self.plan.items()]

    def _adapt_transformers(self, masks: list, planned_mixers: Container[nn.Module]) -> set[nn.Module]:
        """Returns the text models."""
        self.swapped: list[str] = []
        self.adds_targets, self.head_counts = True, None
        if not (models := transformers_models(self.root)):
            return set()
        from lightning_seqpar.models.transformers import anatomy, text_models

        text_models.adapt_models(models, self.loss, planned_mixers, self.swaps)
        self.overrides |= text_models.TEXT_OVERRIDES
        masks += filter(None, [anatomy.attention_pattern(models)])
        self.adds_targets, self.head_counts = any(map(anatomy.predicts_next_token, models)), anatomy.head_counts(models)
        texts = [model for model in models if anatomy.backbones(model)]
        parts = "attention and loss" if self.loss.is_weighted else "attention"
        self.swapped += [f"{parts if model in texts else 'attention'} of {type(model).__name__}" for model in models]
        return set(texts)

    @property
    def is_current(self) -> bool:
        """False once a hook has added or replaced a model."""
        return list(called_models(self.root)) == self._models

    def new_step(self, host: HostCopies) -> Step:
        return Step(self.mesh, self.settings, host, spare_overrides=self.overrides)

    def override_torch(self, step: Step, *, shards_later: bool = False) -> None:
        """Overriding torch's functions costs a little on each call, so a lone rank does it only where it matters."""
        is_plain = all(shard.documents.is_plain for shard in step.shards) and not shards_later
        is_needed = self.mesh.peers is not None or self.plan or self.updates_in_step or self.settings.remove_padding
        if is_needed or self.settings.activation_checkpointing or (self.has_other_models and not is_plain):
            step.overrides = self.overrides

    def warn_of_memory(self, step: Step) -> None:
        self._warn_of_whole_activations(step)
        if step.gathered and not self._warned_of_gathering:
            self._warned_of_gathering = True
            self._warn(step.gathered[0])
        if not self.settings.activation_checkpointing or not step.is_grad_enabled or not step.ran_model:
            return
        messages = step.shortfalls or [_NO_BLOCK] * (not step.has_checkpointed)
        if messages and not self._warned_of_checkpointing:
            self._warned_of_checkpointing = True
            self._warn(messages[0])

    def _warn(self, message: str) -> None:
        if not self.mesh.data_rank and not group_rank(self.mesh.peers):
            warnings.warn(message, stacklevel=2)

    def _warn_of_whole_activations(self, step: Step) -> None:
        """The results are right either way, but a user who has asked for shards should know that memory stays whole."""
        if self._warned or self.mesh.context is None or step.ran_unsharded or not step.is_grad_enabled:
            return
        is_wanted = any(isinstance(entry, Stack) and entry.at == "attention" for entry in self.plan.values())
        if step.ran_model and not any(shard.attention_calls for shard in step.local_shards):
            message = "No attention was sharded in this step, so more devices add neither length nor speed. "
            hint = "Attention is found where a model calls `torch.nn.functional.scaled_dot_product_attention`."
        elif not is_wanted and step.attended_whole >= max((x.global_length for x in step.local_shards), default=1):
            message = "Some attention is sharded call by call, so every rank holds the activations around it whole. "
            hint = "Keep the blocks in an `nn.ModuleList`, or name them with `Stack()` in `context_parallel_plan()`."
        else:
            return
        self._warned = True
        self._warn(message + next(iter(step.obstacles), hint))

    def describe(self, step: Step) -> str:
        """The start-up line. Only a step that has run shows which kernels do."""
        settings, mesh, size = self.settings, self.mesh, self.mesh.context_size
        attention = settings.attention
        if self.head_counts is not None or attention in ("ring", "ulysses"):
            heads = [max(1, count // mesh.tensor_size) for count in self.head_counts or (1, 1)]
            ulysses = settings.ulysses_size_for(heads[0], heads[1], size)
            hybrid = f"hybrid (ulysses {ulysses} x ring {size // ulysses})"
            attention = "ring" if ulysses == 1 else "ulysses" if ulysses == size else hybrid
        kernels = {name for shard in step.local_shards for name in kernels_used(shard.layout)}
        return (
            f"seqpar: data {mesh.data_size} x context {size} x tensor {mesh.tensor_size} | attention {attention} | "
            f"layout {settings.layout_kind} | kernel {'/'.join(sorted(kernels)) or 'torch'} | "
            f"swapped {', '.join(self.swapped)}"
        )


def _mixer(name: str, module: nn.Module, entry: PlanEntry) -> Mixer | None:
    match entry:
        case Gather(at="module"):
            return Gathered(name, entry.dim)
        case Convolution():
            return Convolved(name, entry, module)
        case Recurrence():
            return Recurring(name, entry, module)
    return None


def _outside(parent: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    for child in parent.children():
        if child not in blocks:
            yield child
            yield from _outside(child, blocks)
