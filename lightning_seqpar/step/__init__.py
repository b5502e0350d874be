"""What a running step knows: its shards, its scope and its sharded results."""

# Importing these teaches `ShardedTensor` its operations.
from lightning_seqpar.step import operations, scores, views  # noqa: F401
