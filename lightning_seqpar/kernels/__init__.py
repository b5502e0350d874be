"""Attention over a list of blocks on one device. No process groups."""
