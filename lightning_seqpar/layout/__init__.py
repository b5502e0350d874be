"""Which rank holds which tokens. Tensors only: no process groups, no Lightning."""
