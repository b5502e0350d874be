"""Train on sequences too long for one device with PyTorch Lightning."""

from lightning_seqpar.attention.functional import hybrid_attention, ring_attention, ulysses_attention
from lightning_seqpar.distributed.gradients import gradient_norm
from lightning_seqpar.distributed.ring_matmul import gather_matmul, matmul_reduce_scatter
from lightning_seqpar.distributed.tensor_ops import (
    copy_to_tensor_group,
    gather_from_sequence_group,
    gather_from_tensor_group,
    reduce_from_tensor_group,
    reduce_scatter_to_sequence_group,
    scatter_to_sequence_group,
    scatter_to_tensor_group,
)
from lightning_seqpar.layout.batch import Field
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.planning import plan_layout
from lightning_seqpar.model_parallel.tensor_plan import sum_over_tensor_group
from lightning_seqpar.models.plan import Convolution, Gather, Recurrence, Split, Stack, Whole
from lightning_seqpar.rng.randomizer import Randomizer
from lightning_seqpar.step.losses import chunked_cross_entropy
from lightning_seqpar.step.metrics import Perplexity, TokenAccuracy, TokenLoss
from lightning_seqpar.step.requests import Attention
from lightning_seqpar.step.running import ShardingMismatchError
from lightning_seqpar.step.scope import current_shard
from lightning_seqpar.step.sdpa import scaled_dot_product_attention
from lightning_seqpar.step.shard import Shard
from lightning_seqpar.trainer.accelerator import NPUAccelerator
from lightning_seqpar.trainer.mixins import ChunkedLossMixin, ContextParallelAttentionMixin, SequenceParallelMixin
from lightning_seqpar.trainer.monitor import SequenceParallelMonitor
from lightning_seqpar.trainer.rng_callback import RNGSyncCallback
from lightning_seqpar.trainer.shard_folders import consolidate_checkpoint
from lightning_seqpar.trainer.strategy import SequenceParallelStrategy

__all__ = [
    "Attention",
    "ChunkedLossMixin",
    "ContextParallelAttentionMixin",
    "Convolution",
    "Field",
    "Gather",
    "Layout",
    "NPUAccelerator",
    "Perplexity",
    "RNGSyncCallback",
    "Randomizer",
    "Recurrence",
    "SequenceParallelMixin",
    "SequenceParallelMonitor",
    "SequenceParallelStrategy",
    "Shard",
    "ShardingMismatchError",
    "Split",
    "Stack",
    "TokenAccuracy",
    "TokenLoss",
    "Whole",
    "chunked_cross_entropy",
    "consolidate_checkpoint",
    "copy_to_tensor_group",
    "current_shard",
    "gather_from_sequence_group",
    "gather_from_tensor_group",
    "gather_matmul",
    "gradient_norm",
    "hybrid_attention",
    "matmul_reduce_scatter",
    "plan_layout",
    "reduce_from_tensor_group",
    "reduce_scatter_to_sequence_group",
    "ring_attention",
    "scaled_dot_product_attention",
    "scatter_to_sequence_group",
    "scatter_to_tensor_group",
    "sum_over_tensor_group",
    "ulysses_attention",
]
