"""Running the library through a real Trainer, on the ranks of `tests.ranks` or in this process."""

import warnings

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import StrategyRegistry
from torch.distributed.tensor import DTensor

from lightning_seqpar import SequenceParallelMixin, SequenceParallelStrategy, gradient_norm
from lightning_seqpar.step.wrappers import plain_name
from tests import ranks, tiny


class Base(SequenceParallelMixin, L.LightningModule):
    def __init__(self, model=None, **attributes):
        super().__init__()
        self.model = model
        for name, value in attributes.items():
            setattr(self, name, value)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], tiny.LEARNING_RATE)


class LanguageModel(Base):
    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss


class Batches:
    """Deals whole batches out to the data ranks in turn."""

    def __init__(self, batches, trainer):
        self.batches, self.trainer = batches, trainer

    def __iter__(self):
        split = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return iter(self.batches[split["rank"] :: split["num_replicas"]])


class SizedBatches(Batches):
    def __len__(self):
        return len(list(iter(self)))


def whole(x):
    return (x.to(x.device_mesh.device_type).full_tensor() if isinstance(x, DTensor) else x).detach().cpu().clone()


class Recorder(L.Callback):
    """Each optimizer step's objective and gradients, and the final weights."""

    def __init__(self):
        self.result = {"losses": [], "gradients": [], "norms": []}
        self.pending = 0

    def parameters(self, module):
        return [(plain_name(name).removeprefix("model."), p) for name, p in module.named_parameters()]

    def on_before_backward(self, trainer, module, loss):
        self.pending = self.pending + loss.detach()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.world_size > 1:
            dist.all_reduce(self.pending)
        self.result["losses"].append(self.pending.cpu() / trainer.world_size)
        self.result["gradients"].append({n: whole(p.grad) for n, p in self.parameters(module) if p.grad is not None})
        self.result["norms"].append(gradient_norm(module.parameters()).cpu())
        self.pending = 0

    def on_train_end(self, trainer, module):
        self.result["weights"] = {name: whole(p) for name, p in self.parameters(module)}


def trainer(strategy=None, **options):
    """`strategy` is a dict of our strategy's options, or anything else that a Trainer takes."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    strategy = {} if strategy is None else strategy
    if isinstance(strategy, dict):
        strategy = SequenceParallelStrategy(**strategy)
    if ranks.DEVICE_TYPE != "cpu" and size > 1:
        # The ranks may have to share devices, which the Trainer's own arguments cannot say.
        strategy = StrategyRegistry.get(strategy) if isinstance(strategy, str) else strategy
        strategy.parallel_devices = [ranks.device(rank) for rank in range(size)]
    # A run that is right because nothing was sharded would prove nothing.
    warnings.filterwarnings("error", "No attention was sharded")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    count = size if ranks.DEVICE_TYPE == "cpu" else min(size, torch.accelerator.device_count())
    defaults = {"accelerator": ranks.DEVICE_TYPE, "devices": count, "max_epochs": 1, "num_sanity_val_steps": 0}
    return L.Trainer(strategy=strategy, **{**quiet, **defaults, **options})


def fit(module, batches, strategy=None, *, sized=True, ckpt_path=None, callbacks=(), records=True, **options):
    recorder = Recorder()
    runner = trainer(strategy, callbacks=[recorder] * records + [*callbacks], **options)
    runner.fit(module, (SizedBatches if sized else Batches)(batches, runner), ckpt_path=ckpt_path)
    return recorder.result


def fit_tiny(
    batches, strategy=None, *, model=None, module=LanguageModel, attributes=None, checkpointing=None, **options
):
    """Build the model on each rank, and fit it."""
    built = tiny.model(**model or {})
    if checkpointing is not None:
        enable_checkpointing(built, reentrant=checkpointing == "reentrant")
    return fit(module(built, **attributes or {}), batches, strategy, **options)


def enable_checkpointing(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
