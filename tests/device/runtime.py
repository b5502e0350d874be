"""The device's Python side: `torch.npu`, autocast, and torch_npu's attention operators."""

import contextlib
import ctypes
import functools
import types

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests import npu_double
from tests.device.library import host_view, native

DEVICES = 8
_LOW_PRECISION = ("linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention")
_aten = torch.library.Library("aten", "IMPL")


class _Queue:
    """A stream or an event. Work is done when it is issued, so there is nothing to wait for."""

    stream_id = device_index = device_type = 0

    def __init__(self, *args, **kwargs):
        pass

    def _nothing(self, *args):
        pass

    wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event=None):
        return _Queue()

    def query(self):
        return True


def register():
    """Add the device to torch, and return the module that stands for torch_npu."""
    native()
    torch.utils.rename_privateuse1_backend("npu")
    native().register_hooks()
    module = types.ModuleType("torch.npu")
    vars(module).update(_device_functions())
    torch._register_device_module("npu", module)
    torch.utils.generate_methods_for_privateuse1_backend()
    vars(module).update(_random_functions())

    _aten.impl("native_dropout", _dropout, "PrivateUse1")
    _aten.impl("convolution_overrideable", _convolution, "PrivateUse1")
    _aten.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    _aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, "PrivateUse1")
    for name in (*_LOW_PRECISION, "layer_norm"):
        _aten.impl(name, functools.partial(_autocast, name), "AutocastPrivateUse1")

    double = npu_double.TorchNpu(DEVICES, draw_seed=lambda: int(host_view(torch.randint(2**62, (), device="npu"))))
    double.npu = module
    for name in ("npu_fusion_attention", "npu_fusion_attention_grad"):
        setattr(double, name, functools.partial(_on_device, getattr(double, name)))
    return double


def _device_functions():
    library = native()
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_initialized": True,
        "_lazy_init": lambda: None,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: DEVICES,
        "get_device_name": lambda device=None: "Simulated NPU",
        "current_device": library.get_device,
        "set_device": lambda device: library.set_device(device if isinstance(device, int) else device.index),
        "device": lambda device: contextlib.nullcontext(),
        "synchronize": lambda device=None: torch.accelerator.synchronize(device),
        "Stream": _Queue,
        "Event": _Queue,
        "current_stream": _Queue,
        "stream": lambda stream: contextlib.nullcontext(),
        "empty_cache": lambda: None,
        "memory_stats": lambda device=None: {},
        "memory_allocated": lambda device=None: library.allocated(),
        "max_memory_allocated": lambda device=None: library.peak(),
        "reset_peak_memory_stats": lambda device=None: library.reset_peak(),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "amp": types.SimpleNamespace(GradScaler=functools.partial(torch.amp.GradScaler, "npu")),
    }


def _random_functions():
    generator = torch.Generator("npu")
    native().set_default_generator(ctypes.c_void_p(generator._cdata))
    return {
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }


def _on_host(operator, *args):
    results = operator(*tree_map_only(torch.Tensor, torch.ops.simulated.host_view, args))
    return tree_map_only(torch.Tensor, lambda x: x.to(args[0].device, non_blocking=True), results)


def _convolution(*args):
    return _on_host(torch.ops.aten.convolution, *args)


def _convolution_backward(upstream, x, weight, *settings):
    return _on_host(torch.ops.aten.convolution_backward, upstream, x, weight, upstream.shape[1:2], *settings)


def _dropout(x, p, train):
    keep = torch.empty_like(x).bernoulli_(1 - p)
    return x * keep / (1 - p), keep.bool()


def _can_swap_data(x, other):
    """As with torch_npu, `module.to(device)` keeps each parameter object."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta and not other.is_meta


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu") if name in _LOW_PRECISION else torch.float32
    args = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x, args)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return getattr(torch.ops.aten, name)(*args, **kwargs)


def _on_device(operator, *args, **kwargs):
    device = args[0].device

    def down(x):
        assert x.device.type == "npu", "An NPU operator was given a CPU tensor."
        return host_view(x)

    def up(x):
        result = torch.empty(x.shape, dtype=x.dtype, device=device)
        host_view(result).copy_(x)
        return result

    with _disable_current_modes():
        args, kwargs = tree_map_only(torch.Tensor, down, (args, kwargs))
        return tree_map_only(torch.Tensor, up, operator(*args, **kwargs))
