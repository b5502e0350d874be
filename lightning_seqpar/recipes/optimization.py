"""The ready modules' optimizer and learning-rate schedule, from plain values that a checkpoint can hold."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, override

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from lightning_seqpar.recipes.data.sources import require


@dataclass(frozen=True)
class Optimization:
    """See `CausalLM` for the fields."""

    learning_rate: float
    weight_decay: float
    warmup_steps: int
    warmup_ratio: float
    optimizer: str
    optimizer_args: Mapping[str, Any]
    schedule: str | None
    schedule_args: Mapping[str, Any]

    def check(self) -> None:
        """Raise now what would otherwise be raised after the model has loaded."""
        if not 0 <= self.warmup_ratio <= 1 or self.warmup_steps < 0 or (self.warmup_ratio and self.warmup_steps):
            raise ValueError("Set either `warmup_steps` to a count or `warmup_ratio` to a share from 0 to 1.")
        for name in self.optimizer_args.keys() & {"lr", "weight_decay"}:
            raise ValueError(f"`optimizer_args` has `{name}`. Use `learning_rate` and `weight_decay`.")
        self.build_schedule(
            self.build_optimizer(nn.Linear(1, 1, bias=False, device="meta")), 10 * self.warmup_steps + 10
        )

    @property
    def optimizer_class(self) -> type[Optimizer]:
        if (found := _find_class(self.optimizer, torch.optim, Optimizer)) is None:
            raise ValueError(f"`optimizer` is {self.optimizer!r}. Name one of torch.optim, or give an import path.")
        return found

    def build_optimizer(self, model: nn.Module, idle: Collection[nn.Parameter] = frozenset()) -> Optimizer:
        """`idle` parameters are frozen, and still keep their places in the groups."""
        kind, trained = self.optimizer_class, [x for x in model.parameters() if x.requires_grad or x in idle]
        try:
            if kind is torch.optim.Muon:
                return self._muon(model, trained)
            groups: Any = trained
            if self.weight_decay or "weight_decay" in inspect.signature(kind).parameters:
                groups = self._by_decay(trained)
            options: dict[str, Any] = {"weight_decay": self.weight_decay} if self.weight_decay else {}
            return kind(groups, lr=self.learning_rate, **options, **self.optimizer_args)  # type: ignore[call-arg]
        except (TypeError, ValueError) as error:
            raise ValueError(f"The optimizer {self.optimizer} refuses its settings: {error}") from error

    def _by_decay(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        groups = [
            {"params": [x for x in parameters if x.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [x for x in parameters if x.ndim < 2], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def _muon(self, model: Any, trained: list[nn.Parameter]) -> Optimizer:
        head: Any = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        outer = {
            x for each in model.modules() if each is head or isinstance(each, nn.Embedding) for x in each.parameters()
        }
        matrices = [x for x in trained if x.ndim == 2 and x not in outer]
        # This scaling lets one learning rate serve both optimizers.
        options = {"adjust_lr_fn": "match_rms_adamw", **self.optimizer_args}
        muon = torch.optim.Muon(matrices, self.learning_rate, self.weight_decay, **options)
        rest = self._by_decay([x for x in trained if x.ndim != 2 or x in outer])
        return MuonAndAdamW(muon, torch.optim.AdamW(rest, self.learning_rate)) if rest else muon

    def build_schedule(self, optimizer: Optimizer, total_steps: float) -> dict[str, Any]:
        """As `configure_optimizers` returns it. Lightning's `total_steps` is negative or infinite in an endless run."""
        total = int(total_steps) if 0 < total_steps < math.inf else None
        if total is None and self.warmup_ratio:
            raise ValueError("`warmup_ratio` needs the run's length. Set `max_steps` or `max_epochs`.")
        warmup, name = self.warmup_steps or math.ceil(self.warmup_ratio * (total or 0)), self.schedule
        options: dict[str, Any] = {}
        if name is None:
            name = "cosine_with_min_lr" if total else "constant_with_warmup"
            options = {} if "min_lr" in self.schedule_args else {"min_lr_rate": 0.1}
        options |= self.schedule_args
        transformers = require("transformers")
        kind = _find_class(name, lr_scheduler, lr_scheduler.LRScheduler)
        names = [each.value for each in transformers.SchedulerType]
        if kind is None and name not in names:
            raise ValueError(f"`schedule` is {name!r}. Use a class of torch's, or one of {', '.join(names)}.")
        name = "constant_with_warmup" if name == "constant" else name
        monitor = options.pop("monitor", "val_loss")
        if kind is not None and "monitor" in inspect.signature(kind).parameters:
            options["monitor"] = monitor  # Lightning's own ReduceLROnPlateau
        try:
            if kind is not None:
                scheduler = kind(optimizer, **options)
            else:
                scheduler = transformers.get_scheduler(name, optimizer, warmup, total, options)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The schedule {name} refuses its settings: {error}") from error
        if warmup and (kind is not None or not isinstance(scheduler, lr_scheduler.LambdaLR)):
            raise ValueError(f"The schedule {name} has no warm-up. Remove `warmup_steps` and `warmup_ratio`.")
        if "metrics" not in inspect.signature(scheduler.step).parameters:
            return {"scheduler": scheduler, "interval": "step"}
        return {"scheduler": scheduler, "interval": "epoch", "monitor": monitor, "reduce_on_plateau": True}


class MuonAndAdamW(Optimizer):
    """Muon is for the matrices inside a model. AdamW takes the embeddings, the head and the vectors."""

    def __init__(self, muon: Optimizer, adamw: Optimizer) -> None:
        super().__init__([*muon.param_groups, *adamw.param_groups], {})
        self.parts = muon, adamw

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # Loading a checkpoint replaces the groups and the state.
        for part, groups in zip(self.parts, (self.param_groups[:1], self.param_groups[1:]), strict=True):
            part.param_groups, part.state = groups, self.state
            part.step()
        return loss


def _find_class(name: str, module: ModuleType, base: type) -> Any:
    try:
        found = pkgutil.resolve_name(name) if "." in name else getattr(module, name, None)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) and issubclass(found, base) else None
