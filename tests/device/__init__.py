"""A simulated Ascend host: a real non-CPU torch device named "npu", over host memory, with an "hccl" backend.

Importing `torch_npu` from the folder `site` installs it, for the life of the process.
"""
