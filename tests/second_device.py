"""A second device for machines without one. It cannot be removed, so use it in a subprocess.

`install()` adds the device type "simulated". Its tensors keep their numbers in a CPU storage, and
every op runs on that. Like a GPU, it rejects operands on mixed devices, CPU generators and
`.numpy()`, and has its own autograd thread. It proves nothing about CUDA itself. It has no fused
LSTM or GRU cells and no collectives, and of all ops only `linear` is autocast.

Its tensors are plain ones and no wrapper subclass, so that they move through `.data` as CUDA's do.
"""

import functools

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "simulated"  # torch makes it a method of every module, so no layer may be called that.
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
CROSS_DEVICES = ("copy_", "_to_copy", "index", "index_put_", "_index_put_impl_")


class Backend:
    """What `torch.simulated` offers."""

    libraries = ()  # Kernels last as long as their library.

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def manual_seed_all(self, seed):
        pass

    def _is_in_bad_fork(self):
        return False

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def install():
    backend = Backend()
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    backend.libraries = (fallbacks, kernels)
    fallbacks.fallback(run, "PrivateUse1")
    # torch's generic kernels for these would ask the backend for ops of its own.
    for op in (aten.copy_, aten._to_copy, aten.convolution, aten.convolution_backward):
        kernels.impl(op.default, functools.partial(run, op.default), "PrivateUse1")
    # Its generic kernel passes a number where Python may pass only a tensor.
    remainder = aten.remainder.Scalar
    kernels.impl(remainder, functools.partial(run, remainder), "PrivateUse1")
    # As for CUDA, a parameter can move by an assignment to its `.data`.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_has_compatible_shallow_copy_type", lambda *tensors: True, key)
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels.impl("linear", autocast_linear, "AutocastPrivateUse1")
    torch.accelerator.empty_cache = lambda: None  # A Python backend has no allocator to ask.
    return torch.device(NAME)


def autocast_linear(*args):
    dtype = torch.get_autocast_dtype(NAME)
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(key):
        return aten.linear(*tree_map_only(torch.Tensor, lambda t: t.to(dtype), args))


def view(op, *args, **kwargs):
    """The CPU's view kernels touch no data, so they serve any device."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def upload(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = (host.storage_offset(), host.shape, host.stride())
    return view(aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def download(tensor):
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def run(op, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        moves_no_data = op.is_view or op is aten.set_.source_Storage_storage_offset
        if op is aten.set_.source_Storage:
            length = args[1].nbytes() // args[0].element_size()
            return view(aten.set_.source_Storage_storage_offset, *args, 0, (length,), (1,))
        return view(op, *args, **kwargs) if moves_no_data else compute(op, args, kwargs)


def compute(op, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [value for value in leaves if isinstance(value, torch.Tensor)]
    if op.overloadpacket.__name__ not in CROSS_DEVICES and any(
        t.is_cpu and t.ndim for t in tensors
    ):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu in {op}"
        )
    if any(isinstance(value, torch.Generator) for value in leaves):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    hosts = {id(t): t if t.is_cpu else download(t) for t in tensors}
    device = kwargs.get("device") or torch.device(NAME)
    args, kwargs = tree_map_only(torch.Tensor, lambda t: hosts[id(t)], (args, kwargs))
    result = op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))

    def back(host):
        if not isinstance(host, torch.Tensor):
            return host
        written = next((t for t in tensors if hosts[id(t)] is host), None)
        if written is None:
            return upload(host) if device.type == NAME else host
        if written.shape != host.shape:
            written.data = upload(host)
        return written

    return tree_map(back, result)
