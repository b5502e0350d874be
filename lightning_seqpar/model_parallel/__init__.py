"""Tensor parallelism, FSDP and the gradient sums that they need."""
