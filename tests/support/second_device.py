"""A second device on a machine that has none: host memory under another name, which refuses to mix with the CPU's.

Its tensors are plain torch tensors, so views and autograd work as on a GPU, and each kernel is the CPU's. It has no
streams or pinned memory, and code that asks for "cuda" by name passes it by. It has no allocator either, so making a
bare storage on it, as `copy.deepcopy` does, crashes the process. `Module.to` unties tied weights.

Registering cannot be undone, and makes this torch's accelerator, so only a process of its own may call `register`.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "second"

_aten = torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
# These touch only sizes and strides, so the CPU's kernel serves any device.
_VIEWS = {_aten.as_strided, _aten.view, _aten._reshape_alias, _aten.unfold, _aten.set_}
_INDEXING = {_aten.index, _aten.index_put_, _aten._index_put_impl_}
_libraries = []  # A library's kernels go when it does.


def register():
    """Add the device to torch."""
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        # Its random numbers come from the CPU's generator, which torch seeds and restores already.
        manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: torch.empty(0),
        set_rng_state=lambda *_: None,
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_copy_from", _copy, "PrivateUse1")
    # All that the CPU has a kernel for, since what torch would compose from other operators rounds differently.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(_aten, packet), overload or "default")
            library.impl(operator, partial(_run, operator), "PrivateUse1")


def _run(operator, *arguments, **options):
    """Run the CPU's kernel on the bytes of the device's tensors."""
    if operator.overloadpacket in _VIEWS:
        return operator.redispatch(_CPU_KERNEL, *arguments, **options)
    if operator is _aten.resize_.default:
        tensor, size = arguments
        return _point_at(tensor, _on_host(tensor).resize_(size))
    given = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        # CUDA's rule: a tensor on the CPU may take part only as a scalar or as an index.
        if value.is_cpu and value.ndim and not any(value is each for each in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got one on the CPU.")
        host = _on_host(value)
        given[id(host)] = value, host
        return host

    def to_device(host):
        if not isinstance(host, torch.Tensor):
            return host
        if id(host) not in given:
            return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)
        tensor, _ = given[id(host)]  # Written in place, and perhaps resized.
        return tensor if tensor.shape == host.shape else _point_at(tensor, host)

    indices = arguments[1] if operator.overloadpacket in _INDEXING else ()
    return _each(to_device, operator(*_each(to_host, arguments), **_each(to_host, options)))


def _each(function, value):
    if isinstance(value, dict):
        return {name: _each(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_each(function, each) for each in value])
    return function(value)


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype)
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point_at(tensor, host):
    """Give the device's `tensor` the bytes and the shape of `host`."""
    storage, memory = tensor.untyped_storage(), host.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
        storage.host = memory  # It keeps the bytes alive.
    place = storage, host.storage_offset(), host.shape, host.stride()
    return _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, *place)
