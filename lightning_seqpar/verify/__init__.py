"""The first-step check: a short probe, run sharded and unsharded."""
