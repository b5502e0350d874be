"""Other libraries' context-parallel attention, on [1, heads, local, size] shards."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_cp

from lightning_seqpar.kernels.cpu import fast_cpu_dtype


def widened(operator):
    """Peers get the same head start as we do on a CPU without bf16: they compute in fp32, and still send bf16."""

    def widen(x):
        return x.to(fast_cpu_dtype(x.dtype)) if isinstance(x, torch.Tensor) and x.is_cpu else x

    return lambda *args, **kwargs: operator(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})


def per_document(q, k, v, documents):
    """One SDPA call for each document, on [1, length, heads, size]."""
    parts = zip(*(x.transpose(1, 2).split(documents, 2) for x in (q, k, v)), strict=True)
    attend = widened(F.scaled_dot_product_attention)
    outs = [attend(*part, is_causal=True, enable_gqa=True).transpose(1, 2).to(q.dtype) for part in parts]
    return outs[0] if len(outs) == 1 else torch.cat(outs, 1)


def deepspeed_ulysses(documents):
    """Takes contiguous shards."""
    from deepspeed.sequence import layer

    if dist.get_world_size() == 1:
        return lambda *qkv: per_document(*(x.transpose(1, 2) for x in qkv), documents).transpose(1, 2)

    # `deepspeed.comm` passes these calls on to torch, after compiling a shared-memory op that attention does not use.
    layer.dist = dist
    attention = layer.DistributedAttention(lambda *qkv: per_document(*qkv, documents), dist.group.WORLD, 2, 1)
    return lambda *qkv: attention(*(x.transpose(1, 2) for x in qkv), 0).transpose(1, 2)


class _TorchRing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        flash = widened(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu)
        out, lse = torch_cp._templated_ring_attention(dist.group.WORLD, 2, flash, q, k, v, is_causal=True)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, dout):
        flash = widened(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward)
        arguments = dist.group.WORLD, 2, flash, dout, "grad_out", *ctx.saved_tensors
        return torch_cp._templated_ring_attention_backward(*arguments, is_causal=True, dropout_p=0.0)[:3]


def torch_ring(rotation):
    """Takes zigzag shards of one document. `rotation` is "ALL_GATHER" or "ALL_TO_ALL"."""

    def attend(q, k, v):
        torch_cp._cp_options.rotate_method = torch_cp._RotateMethod[rotation]
        return _TorchRing.apply(q, k, v)

    return attend
