"""The LightningModule mixins."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.batch import BatchSpec
from lightning_seqpar.layout.fields import IGNORE_INDEX
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.loss.head import LossOptions
from lightning_seqpar.models.heads import describe_head
from lightning_seqpar.models.log_probs import token_log_probs
from lightning_seqpar.models.plan import PlanEntry
from lightning_seqpar.step import losses
from lightning_seqpar.step.batches import prepare_batch
from lightning_seqpar.step.operations import with_deferred
from lightning_seqpar.step.pooling import sequence_sum
from lightning_seqpar.step.scope import WHOLE, Step, active_scope, current_shard, entered
from lightning_seqpar.step.scores import LossSettings, Scorer, as_sharded
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.step.streams import shard_stream
from lightning_seqpar.step.tensor import gather
from lightning_seqpar.trainer import private
from lightning_seqpar.trainer.checkpoints import gather_tensors, model_state_like, plain_state_dict, with_own_keys
from lightning_seqpar.trainer.rng_callback import RNGSyncCallback
from lightning_seqpar.trainer.run import TrainerRun
from lightning_seqpar.trainer.runner import StepRunner
from lightning_seqpar.trainer.signal_files import choose_checkpoint
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy

_Module = pl.LightningModule if TYPE_CHECKING else object


class _Mixin(_Module):  # type: ignore[misc,valid-type]
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(base.__module__.startswith("pytorch_lightning.") for base in cls.__mro__):
            raise TypeError(
                f"{cls.__name__} is built on `pytorch_lightning`, whose classes `lightning.pytorch` does not accept. "
                "Use `import lightning as L` and `L.LightningModule`."
            )
        if issubclass(cls, pl.LightningModule) and cls.__mro__.index(pl.LightningModule) < cls.__mro__.index(_Mixin):
            raise TypeError(f"Put the mixin first: `class {cls.__name__}(SequenceParallelMixin, L.LightningModule)`.")

    @property
    def trainer(self) -> pl.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: pl.Trainer | None) -> None:
        # Unlike `configure_callbacks` and the other hooks, this is not something that a subclass overrides.
        pl.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, pl.Trainer):
            callbacks = vars(trainer)["callbacks"]
            for kind in (RNGSyncCallback, StepRunner):
                if not any(isinstance(callback, kind) for callback in callbacks):
                    callbacks.insert(0, kind())
            if isinstance(trainer.strategy, SequenceParallelStrategy):
                private.choose_checkpoints_with(trainer, choose_checkpoint)

    def _seqpar_run(self) -> TrainerRun | None:
        callbacks = getattr(private.attached_trainer(self), "callbacks", ())
        return next((callback.run for callback in callbacks if isinstance(callback, StepRunner)), None)

    def _shard(self, layout: Layout | None) -> Shard | None:
        if layout is None:
            return current_shard()
        scope = active_scope()
        if scope is not None and scope.region is not None:
            return scope.shard
        if scope is None and not layout.is_plain:
            raise RuntimeError("This works on a sharded batch only inside `training_step` or another step method.")
        return None if scope is None else scope.step.shard_for(layout)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, DTensor) for x in self.parameters()):
            state_dict = model_state_like(state_dict, self.state_dict())
        return super().load_state_dict(with_own_keys(self, state_dict), *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A mesh holds process groups, which can be neither copied nor saved.
        return {**super().__getstate__(), private.DEVICE_MESH: None}

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # Before a gradient scaler has multiplied the loss by a tensor.
        if (scope := active_scope()) is not None and scope.step.weigher is not None:
            scope.step.weigher.settle(loss)
        super().manual_backward(loss, *args, **kwargs)


class ContextParallelAttentionMixin(_Mixin):
    """Shards each sequence inside a LightningModule's models. By default its steps see whole batches."""

    batch_spec: BatchSpec = "auto"

    def context_parallel_plan(self) -> Mapping[str, PlanEntry] | None:
        """For models that do not show everything: module patterns to entries such as `Attention` or `Stack`."""
        return None

    def tensor_parallel_plan(self) -> Mapping[str, Any] | None:
        """Module patterns to styles such as ``"colwise"``, beyond the models' own ``tp_plan``."""
        return None

    def load_pretrained(self, model_class: Any, name: str, **options: Any) -> Any:
        """``from_pretrained``, for ``configure_model``. If the model will be sharded, only rank 0 reads the weights."""
        strategy: Any = getattr(private.attached_trainer(self), "strategy", None)
        is_sharded = dist.is_initialized() and getattr(strategy, "shards_parameters", False)
        is_sent = is_sharded and strategy.fsdp != "manual"
        if is_sent and not strategy.is_global_zero:
            from lightning_seqpar.models.transformers.anatomy import load_without_weights

            model = load_without_weights(model_class, name, **options)
        else:
            with torch.device("cpu"):
                model = model_class.from_pretrained(name, **options)
        if is_sent and hasattr(model, "generation_config"):
            model.generation_config = strategy.broadcast(model.generation_config)
        return model

    def export_pretrained(self, model: Any, folder: str | Path, **options: Any) -> None:
        """``model.save_pretrained``, also where its parameters are sharded. Every rank must call this."""
        state, trainer = gather_tensors(plain_state_dict(model)), private.attached_trainer(self)
        if self.global_rank == 0:
            model.save_pretrained(folder, state_dict=state, **options)
        if trainer is not None:
            trainer.strategy.barrier()

    def shard_batch(self, batch: Any, spec: BatchSpec | None = None) -> Any:
        """This rank's part of a batch of whole sequences. The result carries its ``.layout``."""
        spec = self.batch_spec if spec is None else spec
        run, spec = self._seqpar_run(), "shard" if spec in ("auto", "manual") else spec
        return prepare_batch(Step(), batch, spec) if run is None else run.shard(batch, spec)

    def gather_sequence(self, x: Tensor, dim: int = 1, *, layout: Layout | None = None) -> Tensor:
        """A per-token tensor as an ordinary one, in its original rows, order and length. Differentiable."""
        scope = active_scope()
        shard = self._shard(layout) if layout is not None or (scope is not None and scope.is_local) else None
        if shard is None or not shard.is_local:
            return gather(x, "`gather_sequence`")
        shard.has_pooled = True
        return shard.gather(gather(x), dim)

    def sequence_sum(self, x: Tensor, *, layout: Layout | None = None, per_document: bool = False) -> Tensor:
        """Sum ``[rows, length, ...]`` over each row, or each document, skipping padding. Differentiable."""
        return sequence_sum(x, self._shard(layout), per_document=per_document)

    def unsharded(self) -> AbstractContextManager[None]:
        """Inside, nothing is sharded, so a model can run on one rank alone."""
        scope = active_scope()
        if scope is not None:
            scope.step.ran_unsharded = True
        return entered(scope and replace(scope, **WHOLE))

    def sharded_as(self, layout: Layout) -> AbstractContextManager[None]:
        """Inside, tensors belong to this layout's sequences. Needed only in a step that has several sets of them."""
        scope = active_scope()
        return entered(scope and replace(scope, shard=self._shard(layout), is_whole=False))

    def shard_rng(self) -> AbstractContextManager[None]:
        """Inside, random numbers differ between the shards that the code works on. Recomputation repeats them."""
        scope, run = active_scope(), self._seqpar_run()
        mesh = scope.step.mesh if scope is not None else Mesh() if run is None else run.mesh
        is_local = scope.is_local if scope is not None else self.batch_spec != "auto"
        return shard_stream(mesh if is_local else mesh.without_context(), self.device)

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        run, reduction, value = self._seqpar_run(), kwargs.get("reduce_fx"), gather(value)
        if run is None:
            super().log(name, value, *args, **kwargs)
            return
        # A logged value describes the whole batch, so a sum must not take it from each rank of the group.
        is_synced, group = bool(kwargs.get("sync_dist")), kwargs.get("sync_dist_group")
        if reduction in ("sum", torch.sum) and is_synced and group is None and run.mesh.peers is not None:
            kwargs |= {"sync_dist_group": self.device_mesh.get_group("data")}
        is_own = bool(kwargs.get("rank_zero_only")) or group is not None
        with run.logging(name, value, is_synced=is_synced, is_own=is_own):
            super().log(name, value, *args, **kwargs)


class ChunkedLossMixin(_Mixin):
    """Makes ``model(**batch).loss`` a chunked loss over all shards, normalised over the whole optimizer step."""

    loss_reduction: str = "token"
    loss_chunk_size: int | None = None
    loss_token_budget: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def count_targets(self, batch: Any) -> int | None:
        """The targets, or under ``"sample"`` the samples, that the loss will see in a batch as the loader yields it."""
        return None

    def loss_settings(self) -> LossSettings:
        options = LossOptions(self.loss_chunk_size, self.loss_token_budget, self.label_smoothing, self.z_loss)
        return LossSettings(self.loss_reduction, options, is_weighted=True)

    def token_mean(self, values: Tensor, mask: Tensor | None = None, *, layout: Layout | None = None) -> Tensor:
        """Reduce a ``[rows, length]`` per-token loss by ``loss_reduction``, over the tokens that ``mask`` selects.

        Without a mask, the tokens that have a target count, or all real tokens in a batch without labels. Further
        dimensions are averaged.
        """
        return losses.token_mean(values, mask, self._shard(layout), self.loss_settings())

    def cross_entropy(
        self, hidden: Tensor, head: nn.Module, targets: Tensor, *, layout: Layout | None = None
    ) -> Tensor:
        """The chunked loss of any model, from its last hidden states, its head and targets that are already shifted."""
        shard = self._shard(layout)
        hidden = as_sharded(losses.whole_shaped(hidden, shard), hidden.ndim - 1)
        logits = with_deferred(hidden, describe_head(head, head, hidden))
        whole = losses.whole_on_host(targets, shard, IGNORE_INDEX)
        return Scorer(logits, losses.without_padding(whole, shard)).loss(losses.loss_over(self.loss_settings(), shard))

    @overload
    def token_log_probs(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor: ...

    @overload
    def token_log_probs(self, model: nn.Module, batch: Mapping[str, Any], *more: Mapping[str, Any]) -> Any: ...

    def token_log_probs(self, model: nn.Module, batch: Mapping[str, Any], *more: Mapping[str, Any]) -> Any:
        """``[rows, length]``: the log-probability of each token's target, and 0 where there is none. Chunked.

        Several batches give a tuple. They run together, so a prompt that they have in common is computed once.
        """
        results = token_log_probs(model, [batch, *more], self.loss_settings().options)
        return tuple(results) if more else results[0]


class SequenceParallelMixin(ContextParallelAttentionMixin, ChunkedLossMixin):
    """Both mixins: context-parallel attention and the chunked loss."""
