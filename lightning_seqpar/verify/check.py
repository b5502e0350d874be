"""Before a step method first runs, it runs on a short probe, sharded and unsharded."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.collectives import Group, gather_objects, raw_all_gather, raw_all_reduce
from lightning_seqpar.distributed.gradients import local
from lightning_seqpar.distributed.mesh import Mesh
from lightning_seqpar.models.plan import plain_name
from lightning_seqpar.step.scope import Step
from lightning_seqpar.verify import messages
from lightning_seqpar.verify.compare import Comparison
from lightning_seqpar.verify.probe import Probe, TooLong
from lightning_seqpar.verify.traceless import traceless

# A gradient is folded into this many sums. That is linear, so the sums can be averaged in its place.
_FOLD = 1021
# How many batches may be too short for a telling probe before the check stops trying.
_TRIES = 4


class ShardingMismatchError(RuntimeError):
    """A step gives other results on shards than on whole sequences."""


@dataclass
class _Side:
    losses: dict[str, Tensor]
    gradients: dict[str, Tensor]
    attended: bool


class FirstStepCheck:
    def __init__(self, module: Any, mesh: Mesh, device: torch.device) -> None:
        self.module, self.mesh, self.device = module, mesh, device
        self.tries: Counter[str] = Counter()

    def run(
        self,
        name: str,
        run: Callable[[Step, Any], Any],
        batch: Any,
        new_step: Callable[[], Step],
        group: Group,
        *,
        is_sharded: bool,
    ) -> None:
        """Check the step method ``name``, unless that is done. All ranks of ``group`` reach one verdict."""
        if self.tries[name] >= _TRIES:
            return
        self.tries[name], tries = _TRIES, self.tries[name]
        if is_sharded:
            rank_zero_warn(messages.cannot_run(name, "the batch is sharded before the step, in a transfer hook"))
            return
        if isinstance(batch, Iterator):
            rank_zero_warn(messages.cannot_run(name, "the step takes `dataloader_iter`, so a probe would use up data"))
            return
        with traceless(self.module, self.device):
            supplied = self.module.verify_batch(batch)
        batch = batch if supplied is None else supplied
        probe = Probe(new_step().settings, self.mesh.context_size, is_supplied=supplied is not None)
        is_low = not self.module.trainer.precision.startswith(("32", "64")) or _has_low_precision(self.module)
        comparison = Comparison(self.module, 5e-2 if is_low else 2e-3)

        def side(step: Step) -> _Side:
            return self._side(name, lambda: run(step, batch), step, comparison)

        unsharded = replace(self.mesh, context=None, data_context=self.mesh.data, peers=self.mesh.tensor)
        whole_rows = replace(probe.settings, remove_padding=False)
        obstacle = None
        try:
            reference = side(replace(new_step(), mesh=unsharded, settings=whole_rows, probe=probe, is_reference=True))
        except TooLong as error:
            obstacle = str(error)
        except Exception as error:
            if self.module.trainer.strategy.fsdp:
                raise RuntimeError(messages.cannot_run(name, f"its probe raised {error!r}")) from error
            obstacle = f"its unsharded probe raised {error!r}"
        if obstacle := next(filter(None, gather_objects(obstacle, group)), None):
            rank_zero_warn(messages.cannot_run(name, obstacle))
            return

        sharded = side(replace(new_step(), probe=probe))
        finding = self._differing_replica() or self._finding(comparison, reference, sharded)
        verdicts = gather_objects((finding, probe.is_telling), group)
        if findings := [finding for finding, _ in verdicts if finding is not None]:
            raise ShardingMismatchError(messages.mismatch(name, min(findings)[1]))
        if not all(is_telling for _, is_telling in verdicts):
            self.tries[name] = tries + 1
            if self.tries[name] == _TRIES:
                rank_zero_warn(messages.cannot_run(name, "the batches are too short to give every rank a few tokens"))

    def _side(self, name: str, run: Callable[[], Any], step: Step, comparison: Comparison) -> _Side:
        with traceless(self.module, self.device) as outcome, comparison.watching():
            step.overrides = {**outcome.overrides, **comparison.overrides}
            # The probe stands for a whole optimizer step of one micro-batch.
            step.loss_scale = (lambda count, _: 1 / max(count, 1)) if name == "training_step" else None
            output = run()
            loss = output.get("loss") if isinstance(output, dict) else output
            losses = {f"the logged {key!r}": value for key, value in outcome.logged.items() if "loss" in key}
            losses |= {f"the loss of backward {index + 1}": value for index, value in enumerate(outcome.losses)}
            if isinstance(loss, Tensor) and loss.ndim == 0:
                losses = {"the returned loss": loss, **losses}
                if loss.requires_grad and self.module.automatic_optimization and name == "training_step":
                    with torch.autocast(self.device.type, enabled=False):
                        loss.backward()
            if (sync := self.module.trainer.strategy.gradient_sync) is not None and name == "training_step":
                sync.release_parameters()
                sync.sum_over_tensor_group()
            trained = [(key, p) for key, p in self.module.named_parameters() if p.requires_grad]
            gradients = {plain_name(key): _fold(p.grad, self.device) for key, p in trained if name == "training_step"}
        scalars = {key: x.detach().float().to(self.device) for key, x in losses.items() if isinstance(x, Tensor)}
        attended = not step.shards or not step.ran_model or any(shard.attention_calls for shard in step.shards)
        return _Side({key: x.mean() for key, x in scalars.items()}, gradients, attended)

    def _differing_replica(self) -> tuple[int, str] | None:
        held = [(name, x) for name, x in self.module.named_parameters() if not _is_fsdp(x)]
        if not held:
            return None
        sums = torch.stack([_fold(x, self.device)[:: _FOLD // 8] + local(x).detach().float().norm() for _, x in held])
        gathered = raw_all_gather(sums[None], 0, self.mesh.context)
        close = torch.isclose(gathered, gathered[:1], rtol=1e-5, atol=1e-6, equal_nan=True)
        differing = (~close).any(2).any(0).nonzero()
        return (-1, messages.replicas(plain_name(held[int(differing[0])][0]))) if len(differing) else None

    def _finding(self, comparison: Comparison, reference: _Side, sharded: _Side) -> tuple[int, str] | None:
        """The first thing that differs on this rank, and its place in the order of events."""
        last = 2**40
        losses = {key: (ours, reference.losses[key]) for key, ours in sharded.losses.items() if key in reference.losses}
        # What is optimised is the mean over the ranks of what each returns.
        losses = {key: (float(self._mean(ours)), float(theirs)) for key, (ours, theirs) in losses.items()}  # type: ignore[misc]
        gradient = self._differing_gradient(reference, sharded, comparison.tolerance)
        if comparison.difference is not None:
            return comparison.difference.order, messages.module(comparison, attended=sharded.attended)
        for key, (ours, theirs) in losses.items():
            if abs(ours - theirs) > comparison.tolerance / 2 * abs(theirs) + 1e-6:
                return last, messages.loss(key, float(ours), float(theirs), comparison)
        return gradient and (last + 1, messages.gradient(*gradient, comparison))

    def _mean(self, x: Tensor) -> Tensor:
        return raw_all_reduce(x, self.mesh.context) / self.mesh.context_size

    def _differing_gradient(
        self, reference: _Side, sharded: _Side, tolerance: float
    ) -> tuple[str, float, float] | None:
        if not reference.gradients:
            return None
        names = list(reference.gradients)
        theirs, ours = (torch.stack([side.gradients[name] for name in names]) for side in (reference, sharded))
        # FSDP has averaged its gradients on both sides already, and the mean of the folds of its shards is a fold too.
        theirs, ours = self._mean(theirs), self._mean(ours)
        sizes = theirs.norm(dim=1)
        errors = (ours - theirs).norm(dim=1) / (sizes + 0.02 * sizes.norm()).clamp(min=1e-20)
        # The parameter nearest the loss says most about where the fault is.
        wrong = (errors > 2 * tolerance).nonzero()
        if not len(wrong):
            return None
        index = int(wrong[-1])
        return names[index], float(errors[index]), float(ours[index].norm() / sizes[index].clamp(min=1e-20))


def _fold(x: Tensor | None, device: torch.device) -> Tensor:
    if x is None:
        return torch.zeros(_FOLD, device=device)
    flat = local(x.to_dense() if x.is_sparse else x).detach().flatten()
    whole = len(flat) // _FOLD * _FOLD
    return flat[:whole].view(-1, _FOLD).sum(0, dtype=torch.float32) + F.pad(
        flat[whole:], (0, _FOLD - len(flat) + whole)
    )


def _is_fsdp(x: Tensor) -> bool:
    return isinstance(x, DTensor) and x.device_mesh.mesh_dim_names != ("tensor",)


def _has_low_precision(module: Any) -> bool:
    backends: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if any(backend.fp32_precision in ("tf32", "bf16") for backend in backends):
        return True
    return any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in module.parameters())
