"""What `doctor` compares and times. Every reference is plain torch on one device."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_seqpar.attention.functional import hybrid_attention
from lightning_seqpar.distributed.collectives import gather_objects, group_rank, group_size
from lightning_seqpar.distributed.mesh import build_mesh
from lightning_seqpar.distributed.transfer import Transfer
from lightning_seqpar.kernels.interface import Scoring
from lightning_seqpar.kernels.select import KERNELS
from lightning_seqpar.layout.planning import plan_layout
from lightning_seqpar.recipes.byte_model import ByteTraining, flattened, packed_batch
from lightning_seqpar.step.losses import chunked_cross_entropy
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy

_HEADS, _KV_HEADS, _SIZE = 8, 2, 128
# The length doubles until torch's attention takes this long, so that any hardware is kept busy but not for long.
_BUSY_SECONDS, _LONGEST = 0.03, 32_768
# The reference holds all scores.
_LONGEST_COMPARED = 4096


class Finding(NamedTuple):
    # Relative, by norm: that of the worst result.
    error: float | None = None
    tolerance: float = 0.0
    seconds: float = 0.0
    floor: float = 0.0
    note: str = ""

    @property
    def is_right(self) -> bool:
        return self.error is None or self.error <= self.tolerance


def _error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [(x.detach() - y.detach()).norm() / y.detach().norm() for x, y in zip(results, expected, strict=True)]
    return float(torch.stack(errors).nan_to_num(math.inf, math.inf).max())


def _with_gradients(function: Callable, inputs: Sequence[Tensor], upstream: Tensor | None = None) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, upstream)]


def _documents(length: int) -> list[int]:
    return [length // 7, 1, length - length // 7 - length // 5 - 1, length // 5]


def _dense_attention(
    documents: list[int], q: Tensor, k: Tensor, v: Tensor, window: int | None = None, softcap: float | None = None
) -> Tensor:
    places = torch.arange(sum(documents))
    distance, number = places[:, None] - places, torch.repeat_interleave(torch.tensor(documents))
    visible = (number[:, None] == number) & (distance >= 0) & (distance < (window or len(places)))
    k, v = (x.repeat_interleave(_HEADS // _KV_HEADS, 1) for x in (k, v))
    scores = q @ k.mT * _SIZE**-0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    return scores.masked_fill(~visible.to(q.device), -math.inf).softmax(-1) @ v


class Examiner:
    """Every rank makes one, and runs its examinations in order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size, self.length = device, dist.get_world_size(), 256
        lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.float32 if device.type == "cpu" or lacks_bf16 else torch.bfloat16
        self.tolerance = 1e-4 if self.dtype == torch.float32 else 2e-2
        self.group = build_mesh(device, (1, self.size, 1), None, None).context
        while self.length < _LONGEST and max(gather_objects(self._floor(self.length), self.group)) < _BUSY_SECONDS:
            self.length *= 2

    def describe(self) -> str:
        return (
            f"Forward and backward in {self.dtype}, about {self.length:,} tokens a device, {_HEADS}/{_KV_HEADS} heads"
            f" of {_SIZE}.\nThe floor is plain torch on an even share of the work, with no communication."
        )

    def examinations(self) -> Iterator[tuple[str, Callable[[], Finding], bool]]:
        """Each one's name and function, and whether that runs without the other ranks."""
        for name, kernel in KERNELS.items():
            if getattr(kernel, "device_type", self.device.type) == self.device.type:
                yield f"kernel {name}", partial(self.kernel, name), True
        yield "loss", self.loss, True
        if self.group is not None:
            yield "link", self.link, False
            yield "ring", partial(self.sharded_attention, 1), False
            yield "Ulysses", partial(self.sharded_attention, self.size), False
        yield "FSDP step", self.fsdp_step, False

    def kernel(self, name: str) -> Finding:
        q, _, v = (x[0].transpose(0, 1) for x in self._inputs(1)[:3])
        if reason := KERNELS[name].refusal(q, v, Scoring(1.0)):
            return Finding(note=f"not used: it cannot handle {reason}")
        # The kernels that take a softcap are the ones chosen for it, so they are examined with it.
        options: dict[str, Any] = {} if KERNELS[name].refusal(q, v, Scoring(1.0, softcap=5.0)) else {"softcap": 5.0}
        length = min(self.length, _LONGEST_COMPARED) - 3
        cases: Any = ([length], {}), (_documents(length), {}), (_documents(length), {"window": length // 4})
        error = max(self._attention_error(documents, None, 1, name, options | mask) for documents, mask in cases)
        if not KERNELS[name].refusal(q, v, Scoring(1.0, dropout_p=0.1)):
            # No reference can draw the same mask. The kernel's first-use check reads the mask out, or raises.
            self._attention(_documents(length), None, 1, name, {"dropout_p": 0.1})[0]()
        seconds = self._seconds(self._attention([self.length], None, 1, name, options)[0])
        return Finding(error, self.tolerance, seconds, self._floor(self.length), "with softcap" * bool(options))

    def sharded_attention(self, ulysses_size: int) -> Finding:
        # Attention's work grows with the square of the length.
        length = round(self.length * self.size**0.5 / 128) * 128
        error = self._attention_error(
            _documents(min(length, _LONGEST_COMPARED) - 3), self.group, ulysses_size, "auto", {}
        )
        seconds = self._seconds(self._attention([length], self.group, ulysses_size, "auto", {})[0])
        return Finding(error, self.tolerance, seconds, self._floor(length) / self.size)

    def loss(self) -> Finding:
        tokens, width, classes = min(self.length, 8192), min(self.length // 2, 4096), min(8 * self.length, 32_768)
        hidden, weight = self._random((tokens, width), (classes, width))
        weight *= 3 * width**-0.5
        targets = torch.randint(classes, (tokens,), generator=torch.Generator().manual_seed(0))

        def ours() -> list[Tensor]:
            return _with_gradients(partial(chunked_cross_entropy, targets=targets), (hidden, weight))

        def matmuls() -> tuple[Tensor, Tensor]:
            logits = hidden @ weight.T
            return logits @ weight, logits.T @ hidden

        wide = hidden.float(), weight.float()
        error = _error(ours(), _with_gradients(lambda x, w: F.cross_entropy(x @ w.T, targets.to(self.device)), wide))
        return Finding(error, self.tolerance, self._seconds(ours), self._seconds(matmuls))

    def link(self) -> Finding:
        group, rank = self.group, dist.get_rank()
        assert group is not None
        sent = torch.full((self.length * 1024,), float(rank), device=self.device)
        landing, source = torch.empty_like(sent), (rank - 1) % self.size
        seconds = self._seconds(lambda: Transfer(group, [sent], (rank + 1) % self.size, [landing], source).finish())
        speed = sent.nbytes / max(gather_objects(seconds, group)) / 1e9
        return Finding(float((landing != source).float().mean()), note=f"{speed:,.1f} GB/s from each rank to the next")

    def fsdp_step(self) -> Finding:
        length, width = min(self.length, 8192) * self.size - 3, max(64, self.length // 16)
        torch.manual_seed(0)
        module = ByteTraining(length, width, max(4, width // 128))
        # Short enough for the reference to take little memory, and unequal, so that documents are cut.
        row = list(torch.randint(256, (length,)).split(min(self.length, 8192) * 3 // 4))
        plain = partial(copy.deepcopy(module).to(self.device).plain_loss_and_gradient, [x.to(self.device) for x in row])
        recorder, is_mixed = _FirstStep(self._now), self.dtype != torch.float32
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        options: dict[str, Any] = dict.fromkeys(quiet, False)
        pl.Trainer(
            accelerator=CPUAccelerator() if self.device.type == "cpu" else self.device.type,
            devices=self.size,
            strategy=SequenceParallelStrategy(fsdp=True),
            precision="bf16-mixed" if is_mixed else "32-true",
            plugins=[LightningEnvironment()],
            callbacks=[recorder],
            max_epochs=1,
            **options,
        ).fit(module, DataLoader([packed_batch(row)] * 5, batch_size=None))  # type: ignore[arg-type]
        error, seconds = _error(recorder.results, plain()), statistics.median(recorder.seconds[2:])
        with torch.autocast(self.device.type, torch.bfloat16, is_mixed):
            # Rounding adds up over a whole model.
            return Finding(error, 2.5 * self.tolerance, seconds, self._seconds(plain) / self.size)

    def _random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        """The same on every rank."""
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(shape, generator=generator).to(self.device, self.dtype) for shape in shapes]

    def _inputs(self, length: int) -> list[Tensor]:
        """q, k, v and the upstream gradient, laid out as a model's projections leave them."""
        shapes = [(1, length, heads, _SIZE) for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)]
        q, *others = (x.transpose(1, 2) for x in self._random(*shapes))
        return [2 * q, *others]

    def _attention(
        self, documents: list[int], group: Any, ulysses_size: int, kernel: str, options: dict[str, Any]
    ) -> tuple[Callable[[], list[Tensor]], Callable[[Tensor], Tensor]]:
        """A function that runs it on this rank's shard, and one that cuts that shard."""
        layout = plan_layout([documents], group_size(group))
        shard = partial(layout.shard, rank=group_rank(group), dim=2)
        *inputs, upstream = map(shard, self._inputs(sum(documents)))
        attend = partial(hybrid_attention, layout=layout, group=group, ulysses_size=ulysses_size, kernel=kernel)
        return partial(_with_gradients, partial(attend, **options), inputs, upstream), shard

    def _attention_error(
        self, documents: list[int], group: Any, ulysses_size: int, kernel: str, options: dict[str, Any]
    ) -> float:
        run, shard = self._attention(documents, group, ulysses_size, kernel, options)
        *inputs, upstream = (x.float() for x in self._inputs(sum(documents)))
        expected = _with_gradients(partial(_dense_attention, documents, **options), inputs, upstream)
        return _error(run(), [shard(x) for x in expected])

    def _floor(self, length: int) -> float:
        q, k, v, upstream = self._inputs(length)
        inputs = q, *(x.repeat_interleave(_HEADS // _KV_HEADS, 1) for x in (k, v))
        return self._seconds(
            partial(_with_gradients, partial(F.scaled_dot_product_attention, is_causal=True), inputs, upstream)
        )

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def _seconds(self, run: Callable[[], Any]) -> float:
        """The median of three runs, after one to warm up."""
        run()
        times = []
        for _ in range(3):
            start = self._now()
            run()
            times.append(self._now() - start)
        return statistics.median(times)


class _FirstStep(pl.Callback):
    """Keeps the first step's loss and whole gradient, and each step's time."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.results: list[Tensor] = []
        self.seconds: list[float] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.start = self.now()

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: Any, optimizer: Any) -> None:
        if not self.results:
            gradients = (parameter.grad for parameter in pl_module.parameters())
            whole = flattened(x.full_tensor() if isinstance(x, DTensor) else x for x in gradients)
            self.results = [pl_module.latest_loss, whole]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        start, self.start = self.start, self.now()
        self.seconds.append(self.start - start)
