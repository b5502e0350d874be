"""Swaps that make unmodified models context-parallel."""
