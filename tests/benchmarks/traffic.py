"""What a step costs an accelerator beside its attention and matmul kernels: bytes moved, and waits of the host.

Nothing is timed. The bytes are counted on meta tensors at full size, and turned into time at an H100's rates.
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lightning_seqpar import chunked_cross_entropy, plan_layout, ring_attention
from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.kernels import cuda, matmul, select
from lightning_seqpar.layout.reach import Reach
from lightning_seqpar.loss import softmax
from tests import ranks
from tests.benchmarks.harness import log_normal_documents, show
from tests.device.test_steps import SETUPS, waits_in_a_step

# An H100 SXM: its memory's bytes a second, and what its best kernels reach in FLOP a second.
BANDWIDTH, ATTENTION_RATE, MATMUL_RATE = 3.35e12, 600e12, 700e12
RANKS, HEADS, KV_HEADS, SIZE, HIDDEN, VOCABULARY, LAYERS = 8, 32, 8, 128, 4096, 128_256, 32


def size_of(*values):
    """A broadcast tensor is read once."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta]
    return sum(x[tuple(slice(None) if step else slice(1) for step in x.stride())].nbytes for x in tensors)


class BytesMoved(TorchDispatchMode):
    """Each operand that an operator reads and each result that it writes, once, by operator."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        result = operator(*args, **kwargs)
        read = args, {key: value for key, value in kwargs.items() if key != "out"}
        if operator.is_view or "empty" in name or "attention" in name or name.endswith(("mm", "mm_", "_unsafe_view")):
            return result
        if name in ("index_add_", "index_put_", "scatter_", "scatter_add_"):
            # Only the indexed part of the destination is touched.
            self.bytes[name] += size_of(args[1:]) + (1 + ("add" in name)) * size_of(args[-1])
        elif name in ("index", "index_select", "gather"):
            self.bytes[name] += size_of(args[1:]) + 2 * size_of(result)
        elif name in ("copy_", "zero_", "fill_") or name.startswith("new_") or name.endswith("_like"):
            self.bytes[name] += size_of(args[1:], result)
        else:
            self.bytes[name] += size_of(read, result)
        return result

    def one_kernel(self, function, *args):
        """A compiled pass over the logits reads them once, and writes them if it returns nothing."""
        with _disable_current_modes():
            result = function(*args)
            self.bytes["compiled"] += size_of(args, args[0] if result is None else result)
        return result


def bf16_autocast():
    """Meta tensors have no autocast of their own."""
    return mock.patch.multiple(
        torch,
        is_autocast_enabled=lambda _: True,
        get_autocast_dtype=lambda _: torch.bfloat16,
        autocast=lambda *args, **kwargs: contextlib.nullcontext(),
    )


@contextlib.contextmanager
def as_rank(rank):
    """Meta tensors stand for those of an H100, in a job whose transfers do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    try:
        with (
            mock.patch.object(dist, "batch_isend_irecv", lambda operations: []),
            mock.patch.object(cuda.CudaKernel, "device_type", "meta"),
            mock.patch.object(cuda, "_torch_accepts", lambda *_: True),
            mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
            bf16_autocast(),
            mock.patch.object(select, "_checked", lambda kernel, *_: kernel),
        ):
            yield
    finally:
        dist.destroy_process_group()


def attention(documents):
    """One layer, forward and backward, over all ranks: the bytes moved, and the seconds in the attention kernel."""
    layout, counter = plan_layout([documents], RANKS), BytesMoved()
    for rank in range(RANKS):
        q, k, v, upstream = (
            torch.empty(1, layout.local_length, heads, SIZE, dtype=torch.bfloat16, device="meta", requires_grad=True)
            for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
        )
        with as_rank(rank), counter:
            out = ring_attention(q, k, v, layout=layout, group=None, tensor_format="bshd")
            torch.autograd.grad(out, (q, k, v), upstream)
    pairs = sum(schedule(layout, Reach(right=0), rank).pairs for rank in range(RANKS))
    # Forward has two products for each pair, and backward five.
    return counter.bytes, 7 * 2 * pairs * HEADS * SIZE / ATTENTION_RATE


def loss(tokens, weight_dtype, is_cuda):
    """One rank's loss, forward and backward: the bytes moved, and the seconds in its three matmuls."""
    hidden = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight = torch.empty(VOCABULARY, HIDDEN, dtype=weight_dtype, device="meta", requires_grad=True)
    counter = BytesMoved()
    with (
        mock.patch.object(matmul, "_has_wide_output", lambda device: is_cuda),
        mock.patch.multiple(softmax._compiler, targets=lambda device: is_cuda, run=counter.one_kernel),
        bf16_autocast(),
        counter,
    ):
        torch.autograd.grad(chunked_cross_entropy(hidden, weight, torch.arange(tokens)), (hidden, weight))
    return counter.bytes, 3 * 2 * tokens * HIDDEN * VOCABULARY / MATMUL_RATE


def percent(moved, seconds):
    return 100 * moved.total() / BANDWIDTH / seconds


def main():
    print(f"\nAttention on {RANKS} ranks, {HEADS}/{KV_HEADS} heads of {SIZE}, bf16: bytes moved outside the kernel")
    batches = {f"one document of {length:,}": [[length]] for length in (32_768, 65_000, 131_072)}
    for length in (32_768, 131_072):
        batches[f"packed rows of {length:,}"] = [log_normal_documents(length, 7, 1.4, seed) for seed in range(8)]
    for name, rows in batches.items():
        moved, seconds = zip(*map(attention, rows), strict=True)
        moved = sum(moved, Counter())
        each_step = moved.total() * LAYERS / RANKS / len(rows) / 1e9
        title = f"{name}, {each_step:.0f} GB a rank in a step of {LAYERS} layers, % of the kernel's time"
        show(title, percent(moved, sum(seconds)), at_most=10)

    print(f"\nLoss, hidden size {HIDDEN:,}, vocabulary {VOCABULARY:,}, bf16 autocast: bytes moved outside the matmuls")
    for device in ("CUDA", "Ascend"):
        for dtype in (torch.bfloat16, torch.float32):
            for tokens in (4096, 16_384):
                moved, seconds = loss(tokens, dtype, device == "CUDA")
                title = f"{device}, {dtype} head, {tokens:,} tokens, {moved.total() / 1e9:.0f} GB, % of their time"
                show(title, percent(moved, seconds), at_most=15)

    print("\nHost syncs and blocking uploads in a training step, on 4 simulated devices")
    with ranks.simulated():
        for name in SETUPS:
            show(name, max(len(syncs) for syncs, _ in ranks.run(4, waits_in_a_step, name)), at_most=3)
