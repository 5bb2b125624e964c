"""Move a script that was written for the CPU to an accelerator.

Changing the default device would break DataLoader workers, CPU generators and `.numpy()`. So
tensors are still made on the CPU: models move for good when they are first used, and other tensors
are copied when they meet one that has moved. That takes a look at every torch call, so it ends
once a script has shown that it needs no such help.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Parameter

from nandiag.compat.compiling import transparent
from nandiag.compat.modes import FunctionMode, current_node, past_function_modes
from nandiag.compat.patching import replace, wrap
from nandiag.compat.tensors import can_share_data, is_in_transform
from nandiag.devices.patches.target import Target
from nandiag.tensors.containers import rebuild, tensors_in

# These take tensors on two devices by design, or must see the very tensors that they were given.
_AS_GIVEN = """__get__ to cpu cuda copy_ type_as backward grad is_set_to __deepcopy__ __reduce_ex__
    _has_compatible_shallow_copy_type _foreach_copy_ module_load"""
# These compute nothing, so a parameter that is still being initialised can wait.
_INSPECTING = """size dim ndimension numel nelement stride detach element_size is_floating_point
    is_complex is_contiguous register_hook __len__ __hash__ __repr__ __format__"""
_NEED_HOST_DATA = ("numpy", "__array__")
_NEED_HOST_LENGTHS = """_pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu
    tensor_split"""
# Their first operand decides the device: it is written to, or may be a whole dataset.
_ANCHORED = """__set__ __setitem__ __getitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__
    __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__"""
_CALLS_WITHOUT_TRAINING = 64  # After this many model calls, evaluation has shown what it needs.


def install(target: Target, undo: ExitStack) -> None:
    mover = _Mover(target)
    call = torch.nn.Module.__call__

    @transparent
    @functools.wraps(call)
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if mover.resting:
            return call(module, *args, **kwargs)
        return mover.call_module(call, module, *args, **kwargs)

    replace(undo, torch.nn.Module, "__call__", call_module)
    wrap(undo, torch.optim.Optimizer, "add_param_group", mover.add_param_group)
    wrap(undo, torch.nn.parallel.DistributedDataParallel, "__init__", mover.distribute)
    # A mode is off while it handles `backward()`, but checkpoints and hooks run script code there.
    wrap(undo, torch.autograd, "_engine_run_backward", mover.backward)
    mover.come_back(0)
    undo.callback(mover.leave)
    module = getattr(torch, target.type)
    if not hasattr(module, "set_device"):
        return
    if target.index:  # Streams and `synchronize()` go by the current device.
        select = functools.partial(module.set_device, target.index)
        # Not before the script starts the driver: it may yet fork, or choose the visible devices.
        getattr(module, "_lazy_call", lambda action: action())(select)

    def set_device(original: Any, device: Any) -> None:
        named = torch.device(target.type, max(device, 0)) if isinstance(device, int) else device
        if target.overrules(named):
            device = target.instead_of(named, "set_device()").index or 0
        original(device)

    wrap(undo, module, "set_device", set_device)


class _Mover(FunctionMode):
    """Moves models to the target, and copies CPU tensors that meet them."""

    def __init__(self, target: Target) -> None:
        self.resting = False  # The script keeps to the device by itself.
        self._helped = False
        self._trained = False
        self._model_calls = 0
        self._target = target
        self._process = os.getpid()
        self._thread = threading.local()
        self._left_alone = frozenset(_AS_GIVEN.split() + _INSPECTING.split())
        self._need_host_lengths = frozenset(_NEED_HOST_LENGTHS.split())
        self._anchored = frozenset(_ANCHORED.split())

    def _idle(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        return os.getpid() != self._process and torch.utils.data.get_worker_info() is not None

    def _note(self, sentence: str) -> None:
        self._target.note(sentence)
        self._helped = True
        if self.resting:
            self.resting = False
            self.come_back(0)

    def backward(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.resting:
            return run(*args, **kwargs)
        self._trained = True
        return self.run_with_mode(run, *args, **kwargs)

    def _can_rest(self) -> bool:
        """Whether a whole step, or a long evaluation, has run with nothing to move or copy."""
        shown = self._trained or self._model_calls > _CALLS_WITHOUT_TRAINING
        return shown and not self._helped and current_node() is None

    def run_with_mode(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_on_the_stack():
            return run(*args, **kwargs)
        with self:  # New threads start without it, too.
            return run(*args, **kwargs)

    def call_module(self, call: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._idle() or getattr(self._thread, "in_module", False):
            return call(module, *args, **kwargs)
        if self._settle_module(module):
            # For TorchScript and compiled code, which no mode sees into.
            args = tuple(self._carry(a) if _is_float(a) and a.is_cpu else a for a in args)
            self._model_calls += 1
            if self._can_rest() and self.leave() >= 0:
                self.resting = True
                return call(module, *args, **kwargs)
        self._thread.in_module = True
        try:
            return self.run_with_mode(call, module, *args, **kwargs)
        finally:
            self._thread.in_module = False

    def add_param_group(self, add: Any, optimizer: Any, param_group: Any) -> None:
        add(optimizer, param_group)
        # Before any state exists, so that it is created, or loaded, next to its parameter.
        for parameter in optimizer.param_groups[-1]["params"]:
            self._settle(parameter)

    def distribute(self, init: Any, ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        self._settle_module(module)
        init(ddp, module, *args, **kwargs)

    def _settle_module(self, module: torch.nn.Module) -> bool:
        """Move a model, but not a module without parameters: that may be a dataset's transform."""
        if next(module.parameters(), None) is None:
            return False
        with past_function_modes():  # Or each look at a tensor would be a call of ours.
            for tensor in itertools.chain(module.parameters(), module.buffers()):
                self._settle(tensor)
        return True

    def _settle(self, tensor: torch.Tensor) -> None:
        """Move `tensor` itself, as `Module.to` does, so that all who hold it see it there."""
        if not tensor.is_cpu or type(tensor) not in (torch.Tensor, Parameter):
            return
        if not tensor.is_leaf or is_in_transform(tensor):
            return
        with past_function_modes(), torch.inference_mode(False), torch.no_grad():
            gradient, tensor.grad = tensor.grad, None
            moved = tensor.to(self._target.device)
            if type(moved) is torch.Tensor and can_share_data(tensor, moved):
                tensor.data = moved
            else:  # An out-of-tree backend whose tensors cannot take a CPU tensor's place.
                moved = Parameter(moved, False) if type(tensor) is Parameter else moved
                torch.utils.swap_tensors(tensor, moved.requires_grad_(tensor.requires_grad))
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        self._note(f"parameters and buffers were moved to {self._target}")

    def _carry(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        device = device or self._target.device
        if tensor.device == device or tensor.is_meta:
            return tensor
        self._note(f"tensors were copied to {device.type} to meet others there")
        return tensor.to(device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in self._left_alone or self._idle():
            return func(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        anchored = name in self._anchored or (name.endswith("_") and not name.endswith("__"))
        is_write = anchored and name != "__getitem__"
        if torch.is_grad_enabled() and not is_write:
            for tensor in tensors:  # Weights that belong to no module and no optimizer.
                if tensor.requires_grad:
                    self._settle(tensor)
        moved = next((t.device for t in tensors if t.device.type == self._target.type), None)
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type == "cpu":
            return self._draw_on_cpu(func, args, kwargs)
        if moved is None:
            return func(*args, **kwargs)
        if name in _NEED_HOST_DATA:
            self._note(".numpy() read a copy on the cpu")
            return func(args[0].cpu(), *args[1:], **kwargs)
        if name in self._need_host_lengths:
            args = rebuild(args, lambda t: self._carry(t, moved) if _is_float(t) else t.cpu())
        elif any(t.is_cpu for t in tensors) and not _sets_data_of_cpu_tensor(name, args):
            anchor = next(tensors_in(kwargs.get("out")), tensors[0] if anchored else None)
            device = moved if anchor is None else anchor.device
            args, kwargs = rebuild((args, kwargs), lambda t: self._carry(t, device))
        return func(*args, **kwargs)

    def _draw_on_cpu(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        moved = [t for t in tensors_in((args, kwargs)) if t.device.type == self._target.type]
        device = kwargs.get("device") or (moved[0].device if moved else "cpu")
        if torch.device(device).type != self._target.type:
            return func(*args, **kwargs)
        self._note("a CPU Generator drew on the cpu, and the numbers were copied")
        copies = {id(t): t.cpu() for t in moved}
        args, kwargs = rebuild((args, kwargs), lambda t: copies.get(id(t), t))
        result = func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
        for tensor in moved:
            if result is copies[id(tensor)]:  # Filled in place.
                tensor.detach().copy_(result.detach())
                return tensor
        if result.is_leaf:
            return result.detach().to(device).requires_grad_(result.requires_grad)
        return result.to(device)


def _sets_data_of_cpu_tensor(name: str, args: Any) -> bool:
    """Whether the call is `cpu_tensor.data = ...`, which is how `Module.to` moves a parameter."""
    return name == "__set__" and bool(args[0].is_cpu)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
