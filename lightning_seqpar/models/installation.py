"""Everything that is swapped in a LightningModule for one run."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.batch import BatchSpec
from lightning_seqpar.models.plan import Split, apply_plan
from lightning_seqpar.models.torch_modules import ATTENTION_OVERRIDES, adapt_torch_modules
from lightning_seqpar.step.losses import LossSettings
from lightning_seqpar.step.noise import DROPOUT_OVERRIDES
from lightning_seqpar.step.scope import BACKWARD_OVERRIDES, Override
from lightning_seqpar.step.sdpa import Attention
from lightning_seqpar.step.shard import Settings
from lightning_seqpar.step.swaps import Swaps, drop_copied_wrappers


@dataclass(frozen=True)
class Installation:
    settings: Settings
    loss: LossSettings
    batch_spec: BatchSpec
    adds_targets: bool
    overrides: dict[Callable, Override]
    # Overriding torch's functions costs a little on each call, so a lone rank does it only where it matters.
    always_overrides: bool
    has_plain_modules: bool
    swapped: list[str]
    head_counts: tuple[int, int] | None

    def describe(self, mesh: Mesh, kernels: set[str]) -> str:
        settings, size = self.settings, mesh.context_size
        attention = settings.attention
        if self.head_counts is not None or attention in ("ring", "ulysses"):
            heads = [max(1, count // mesh.tensor_size) for count in self.head_counts or (1, 1)]
            ulysses = settings.ulysses_size_for(heads[0], heads[1], size)
            hybrid = f"hybrid (ulysses {ulysses} x ring {size // ulysses})"
            attention = "ring" if ulysses == 1 else "ulysses" if ulysses == size else hybrid
        kernel = "/".join(sorted(kernels)) or "none"
        return (
            f"seqpar: data {mesh.data_size} x context {size} x tensor {mesh.tensor_size} | attention {attention} | "
            f"layout {settings.layout_kind} | kernel {kernel} | swapped {', '.join(self.swapped)}"
        )


def transformers_models(root: nn.Module) -> list[Any]:
    # A module cannot hold a transformers model unless something has imported that library.
    if "transformers.modeling_utils" not in sys.modules:
        return []
    from lightning_seqpar.models.transformers.text_models import outermost_models

    return list(outermost_models(root))


def install(module: Any, mesh: Mesh, settings: Settings, swaps: Swaps) -> Installation:
    swaps_attention = hasattr(module, "context_parallel_plan")
    plan = (module.context_parallel_plan() if swaps_attention else None) or {}
    loss = module.loss_settings() if hasattr(module, "loss_settings") else LossSettings()
    for child in module.children():
        child.apply(drop_copied_wrappers)

    models, swapped, adds_targets, head_counts = transformers_models(module), [], True, None
    masks = [(e.is_causal, e.window) for e in plan.values() if isinstance(e, Attention) and e.is_causal is not None]
    if models:
        from lightning_seqpar.models.transformers import text_models as hf_models

        hf_models.adapt_models(models, loss, swaps)
        masks += filter(None, [hf_models.attention_pattern(models)])
        adds_targets, head_counts = any(map(hf_models.predicts_next_token, models)), hf_models.head_counts(models)
        parts = "attention and loss" if loss.is_chunked else "attention"
        swapped += [f"{parts} of {type(model).__name__}" for model in models]
    if masks:
        is_causal, window = min(masks, key=lambda mask: (mask[1] is not None, mask[0]))
        settings = replace(settings, is_causal=is_causal, window=window)

    in_models = {id(parameter) for model in models for parameter in model.parameters()}
    has_plain_modules = any(id(parameter) not in in_models for parameter in module.parameters())
    overrides = {}
    if swaps_attention:
        adapt_torch_modules(module, swaps)
        apply_plan(module, plan, swaps)
        overrides = ATTENTION_OVERRIDES | DROPOUT_OVERRIDES | BACKWARD_OVERRIDES
        swapped += ["torch attention"] * has_plain_modules + [
            f"{name} ({type(e).__name__})" for name, e in plan.items()
        ]

    batch_spec: Any = getattr(module, "batch_spec", "auto")
    if batch_spec == "auto" and any(isinstance(entry, Split) for entry in plan.values()):
        batch_spec = "manual"
    always = mesh.peers is not None or bool(plan) or batch_spec == "manual" or not module.automatic_optimization
    return Installation(
        settings, loss, batch_spec, adds_targets, overrides, always, has_plain_modules, swapped, head_counts
    )
