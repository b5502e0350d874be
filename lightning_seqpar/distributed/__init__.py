"""The mesh, differentiable collectives, tensor parallelism and FSDP."""
