"""The LightningModule mixins."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.layout.batch import IGNORE_INDEX, BatchSpec
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.tree import tensors
from lightning_seqpar.loss.chunked import score_tokens
from lightning_seqpar.loss.counted import Counted
from lightning_seqpar.loss.head import Head, LossOptions
from lightning_seqpar.loss.logits import score
from lightning_seqpar.models.plan import PlanEntry
from lightning_seqpar.step.batches import shard_batch
from lightning_seqpar.step.losses import LossSettings
from lightning_seqpar.step.noise import shard_stream
from lightning_seqpar.step.scope import Step, active_scope, current_shard, entered
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.trainer.checkpoints import with_own_keys
from lightning_seqpar.trainer.rng_callback import RNGSyncCallback
from lightning_seqpar.trainer.run import Run
from lightning_seqpar.trainer.runner import StepRunner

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

    def _seqpar_run(self) -> Run | None:
        callbacks = getattr(self._trainer, "callbacks", ())
        return next((callback.run for callback in callbacks if isinstance(callback, StepRunner)), None)

    def _shard(self, layout: Layout | None) -> Shard | None:
        if layout is None:
            return current_shard()
        scope = active_scope()
        if scope is None and not layout.is_plain:
            raise RuntimeError("This works on a sharded batch only inside `training_step` or another step method.")
        return None if scope is None else scope.step.shard_for(layout)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().load_state_dict(with_own_keys(self, state_dict), *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A mesh holds process groups, which can be neither copied nor saved.
        return {**super().__getstate__(), "_device_mesh": None}


class ContextParallelAttentionMixin(_Mixin):
    """Makes the attention of a LightningModule's models span the shards of each batch."""

    batch_spec: BatchSpec = "auto"

    def context_parallel_plan(self) -> Mapping[str, PlanEntry] | None:
        """For models that do not show everything: module patterns to Attention, Split, Gather or Whole."""
        return None

    def tensor_parallel_plan(self) -> Mapping[str, Any] | None:
        """Module patterns to styles such as ``"colwise"``, beyond the models' own ``tp_plan``."""
        return None

    def verify_batch(self, batch: Any) -> Any:
        """A short batch for the first-step check. By default one is cut from the real batch."""
        return None

    def load_pretrained(self, model_class: Any, name: str, **options: Any) -> Any:
        """``from_pretrained``, for ``configure_model``. If the model will be sharded, only rank 0 reads the weights."""
        strategy: Any = self._trainer and self._trainer.strategy
        is_sharded = dist.is_initialized() and getattr(strategy, "shards_parameters", False)
        if is_sharded and strategy.fsdp != "manual" and not strategy.is_global_zero:
            from lightning_seqpar.models.transformers.text_models import load_without_weights

            return load_without_weights(model_class, name, **options)
        with torch.device("cpu"):
            return model_class.from_pretrained(name, **options)

    def shard_batch(self, batch: Any, spec: BatchSpec | None = None) -> Any:
        """This rank's part of a batch of whole sequences. The result carries its ``.layout``."""
        spec = spec if spec is not None else "auto" if self.batch_spec == "manual" else self.batch_spec
        run = self._seqpar_run()
        return shard_batch(Step(), batch, spec) if run is None else run.shard(batch, spec)

    def gather_sequence(self, x: Tensor, dim: int = 1, *, layout: Layout | None = None) -> Tensor:
        """A per-token tensor in its original rows, order and length, on every rank. Differentiable."""
        shard = self._pooling_shard(layout)
        return x if shard is None else shard.gather(x, dim)

    def sequence_sum(self, x: Tensor, *, layout: Layout | None = None, per_document: bool = False) -> Tensor:
        """Sum ``[rows, local, ...]`` over each original row, or each document, skipping padding. Differentiable."""
        shard = self._pooling_shard(layout)
        return x.sum(1) if shard is None else shard.sum(x, per_document=per_document)

    def _pooling_shard(self, layout: Layout | None) -> Shard | None:
        if (scope := active_scope()) is not None:
            scope.step.has_pooled = True
        return self._shard(layout)

    def unsharded(self) -> AbstractContextManager[None]:
        """Inside, models take whole sequences and use their ordinary attention, as ``generate`` needs."""
        scope = active_scope()
        if scope is not None:
            scope.step.ran_unsharded = True
        return entered(scope and replace(scope, is_whole=True, is_suspended=True, model_call=None))

    def sharded_as(self, layout: Layout) -> AbstractContextManager[None]:
        """Inside, tensors are shards of this layout. Needed only in a step that has sharded several batches."""
        scope = active_scope()
        return entered(scope and replace(scope, shard=self._shard(layout), is_whole=False, is_suspended=False))

    @contextmanager
    def shard_rng(self) -> Iterator[None]:
        """Inside, random numbers differ from shard to shard, as per-token noise must. Recomputation repeats them."""
        scope, run = active_scope(), self._seqpar_run()
        mesh = scope.step.mesh if scope is not None else Mesh() if run is None else run.mesh
        with entered(scope and replace(scope, in_shard_rng=True)), shard_stream(mesh, self.device):
            yield

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        # A logged value describes the whole batch, so a sum must not take it from each rank of the group.
        run, reduction = self._seqpar_run(), kwargs.get("reduce_fx")
        is_sum = reduction in ("sum", torch.sum) and kwargs.get("sync_dist") and kwargs.get("sync_dist_group") is None
        if is_sum and run is not None and run.mesh.peers is not None:
            kwargs |= {"sync_dist_group": self.device_mesh.get_group("data")}
        with nullcontext() if run is None else run.logging():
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
        return LossSettings(self.loss_reduction, options, is_chunked=True)

    def token_mean(self, values: Tensor, mask: Tensor | None = None, *, layout: Layout | None = None) -> Tensor:
        """Reduce a ``[rows, local]`` per-token loss by ``loss_reduction``, over the tokens that ``mask`` selects.

        Without a mask, the tokens that have a target count, or all real tokens in a batch without labels. Further
        dimensions are averaged.
        """
        shard = self._shard(layout)
        if shard is not None:
            shape = shard.layout.local_shape
            values = values.view(shape) if values.shape == (shard.valid.numel(),) else values
            mask = mask.view(shape) if mask is not None and mask.shape == (shard.valid.numel(),) else mask
            if values.shape[:2] != shape or (mask is not None and mask.shape != shape):
                raise ValueError(
                    f"`token_mean` needs a value for each slot of {shard.layout}, but it got {tuple(values.shape)}. Do "
                    "not shift within a shard: use the batch's `shift_labels`, or `Field(shift=True)`."
                )
        values = values.flatten(2).mean(2) if values.ndim > 2 else values
        targets = None if shard is None else shard.fields.get("shift_labels", shard.fields.get("labels"))
        if mask is not None:
            counted = Counted.where(mask.expand_as(values) if shard is None else mask, shard, values.device)
        elif targets is not None and not targets.is_floating_point():
            counted = Counted.of(targets, IGNORE_INDEX, shard, values.device)
        else:
            counted = Counted.everything(values, shard)
        return self.loss_settings().over(shard).mean(values, counted)

    def cross_entropy(
        self, hidden: Tensor, head: nn.Module, targets: Tensor, *, layout: Layout | None = None
    ) -> Tensor:
        """The chunked loss of any model, from its last hidden states, its head and targets that are already shifted."""
        shard, settings = self._shard(layout), self.loss_settings()
        counted, described = Counted.of(targets, IGNORE_INDEX, shard, hidden.device), Head.of(head, head)
        return settings.over(shard)(
            counted, lambda weights: score_tokens(hidden, described, counted, weights, settings.options).loss
        )

    def token_log_probs(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        """``[rows, local]``: the log-probability of each token's target, and 0 where there is none. Chunked."""
        scope, ids = active_scope(), batch["input_ids"]
        scope = scope and scope.for_inputs([ids])
        shard = None if scope is None else scope.resolve()
        if shard is None or not shard.holds(ids):
            # Whole sequences, on one device or inside `unsharded()`.
            own = Step(host=scope.step.host) if scope else Step()
            batch = shard_batch(own, {key: batch[key] for key in (*_MODEL_INPUTS, *_LABELS) if key in batch}, "auto")
            shard, scope = own.shards[0], scope and replace(scope, is_whole=True)
        labels, shifted = batch.get("labels"), batch.get("shift_labels")
        if labels is None:
            padding = torch.from_numpy(~shard.documents.real)
            labels = shard.keep_from_host(shard.whole_on_host(batch["input_ids"]).masked_fill(padding, IGNORE_INDEX))
        counted = Counted.of(shard.next_token_targets(labels, shifted), IGNORE_INDEX, shard, ids.device)
        with entered(scope):
            if any(hasattr(each, "config") and hasattr(each, "base_model") for each in model.modules()):
                inputs = {key: batch[key] for key in _MODEL_INPUTS if key in batch}
                logits = model(**inputs, use_cache=False).logits
            else:
                logits = tensors(model(ids))[0]
        options = replace(self.loss_settings().options, label_smoothing=0.0, z_loss=0.0)
        return -score(logits, counted, None, options).loss


_MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
_LABELS = ("labels", "shift_labels")


class SequenceParallelMixin(ContextParallelAttentionMixin, ChunkedLossMixin):
    """Both mixins: context-parallel attention and the chunked loss."""
