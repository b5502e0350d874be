"""Measuring tensor memory without a clock or an allocator's slack."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """The peak size of the storages made inside it, and the largest one."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = self.largest = 0
        self.known = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if _has_storage(x)}
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if _has_storage(x)):
            if storage._cdata not in self.known | given:
                self.known.add(storage._cdata)
                self.live += storage.nbytes()
                self.peak, self.largest = max(self.peak, self.live), max(self.largest, storage.nbytes())
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        return result

    def _free(self, key, size):
        self.known.discard(key)
        self.live -= size


def _has_storage(x):
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided


@contextmanager
def saved_activations(module):
    """Yields a dict of the sizes of the storages that are saved for backward, parameters aside."""
    weights, sizes = {p.untyped_storage()._cdata for p in module.parameters()}, {}

    def note(x):
        if x.untyped_storage()._cdata not in weights:
            sizes[x.untyped_storage()._cdata] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        yield sizes
