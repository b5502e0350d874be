"""Chunked cross-entropy, its reductions and its metrics."""
