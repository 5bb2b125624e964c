"""The dispatch mode and the function mode, and how to step out of them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.fx
from torch._library import simple_registry
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nandiag import frames
from nandiag.compat.accelerators import capturing
from nandiag.compat.compiling import transparent, uncompiled
from nandiag.compat.patching import replace, wrap

current_node: Callable[[], Any] = torch._C._current_autograd_node

_c: Any = torch._C
has_function_modes: Callable[[], int] = _c._len_torch_function_stack
has_dispatch_modes: Callable[[], int] = _c._len_torch_dispatch_stack
past_function_modes: Callable[[], AbstractContextManager[Any]] = _c.DisableTorchFunction
_FAKE, _PROXY = _c._TorchDispatchModeKey.FAKE, _c._TorchDispatchModeKey.PROXY


class DispatchMode(TorchDispatchMode):
    """A mode under which `cond` and `flex_attention`, which compile themselves, still run."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Drop torch's guard, which costs microseconds per op. `uncompiled` does its job."""
        return False

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(self)
        self.stay_out_of_graphs(undo)
        find_rule, own = simple_registry.find_torch_dispatch_rule, type(self)
        # Torch asks this for every op, at the cost of a small kernel. Nobody has a rule for us.
        replace(
            undo,
            simple_registry,
            "find_torch_dispatch_rule",
            uncompiled(lambda op, kind: None if kind is own else find_rule(op, kind)),
        )
        if hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            return

        def dispatch(original: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            """Give an older torch the rule that it wants for each higher-order op and mode."""
            op.python_key_table[type(self)] = lambda _, *a, **k: self.__torch_dispatch__(
                op, (), a, k
            )
            try:
                return original(op, *args, **kwargs)
            finally:
                op.python_key_table.pop(type(self), None)

        wrap(undo, torch._ops.HigherOrderOperator, "dispatch", dispatch)

    def stay_out_of_graphs(self, undo: ExitStack) -> None:
        """Leave the stack while torch traces a graph."""
        for name in ("trace", "trace_module"):  # Their checks of a graph fail under any mode.
            if hasattr(torch.jit, name):  # Torch 2.16 has neither.
                wrap(undo, torch.jit, name, self.without)
        wrap(undo, torch.fx.Tracer, "trace", self.without)  # `make_fx` would record our checks.

    def without(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function with this mode off the stack."""
        stepped_out = self.pop_here()
        try:
            return original(*args, **kwargs)
        finally:
            if stepped_out:
                self.push_here()

    @uncompiled
    def push_here(self) -> None:
        """Join this thread's stack, without the process-wide flags that `with` sets."""
        _c._push_on_torch_dispatch_stack(self)

    @uncompiled
    def pop_here(self) -> bool:
        """Leave this thread's stack, if on top of it."""
        depth = _c._len_torch_dispatch_stack()
        if depth == 0 or _c._get_dispatch_stack_at(depth - 1) is not self:
            return False
        _c._pop_torch_dispatch_stack(None)
        return True

    @contextmanager
    def beneath_others(self) -> Iterator[None]:
        """See each op after the modes that are on the stack have passed it on."""
        for mode in (self, *_take_dispatch_modes()):
            _c._push_on_torch_dispatch_stack(mode)
        try:
            yield
        finally:
            for mode in _take_dispatch_modes():
                if mode is not self:
                    _c._push_on_torch_dispatch_stack(mode)

    @contextmanager
    def again(self) -> Iterator[None]:
        """From inside the handler, also see the ops that the handler calls."""
        self.push_here()
        try:
            yield
        finally:
            self.pop_here()


def keep_keys_with_the_stack(undo: ExitStack) -> None:
    """Let a dispatch mode join or leave the stack inside `torch.inference_mode`.

    That puts back the dispatch keys that it began with. Torch would then call a mode that has left,
    and fail, or pass over one that has joined.
    """
    original = torch.inference_mode.__exit__

    @uncompiled
    def match_keys() -> None:
        for key in (_c.DispatchKey.Python, _c.DispatchKey.PythonTLSSnapshot):
            _c._dispatch_tls_set_dispatch_key_included(key, bool(has_dispatch_modes()))

    @transparent
    def leave(self: Any, *error: Any) -> None:
        original(self, *error)
        if not torch.compiler.is_dynamo_compiling():
            match_keys()

    replace(undo, torch.inference_mode, "__exit__", leave)


def _take_dispatch_modes() -> list[Any]:
    """Empty this thread's stack. The mode that was at its bottom comes first."""
    return [_c._pop_torch_dispatch_stack(None) for _ in range(_c._len_torch_dispatch_stack())][::-1]


class FunctionMode(TorchFunctionMode):
    """A mode that can leave the stack and come back, even from beneath the script's own modes."""

    def is_on_the_stack(self) -> bool:
        return self in torch.overrides._get_current_function_mode_stack()

    def leave(self) -> int:
        """Leave the stack. Returns how many modes were above it, or -1 if it was not there."""
        if not _c._len_torch_function_stack():
            return -1
        top = _c._pop_torch_function_stack()
        if top is self:
            return 0
        place = self.leave()
        _c._push_on_torch_function_stack(top)
        return place if place < 0 else place + 1

    def come_back(self, beneath: int) -> None:
        """Go to the place that `leave` returned. The mode is never on the stack twice."""
        if beneath < 0:
            return
        if not _c._len_torch_function_stack():
            _c._push_on_torch_function_stack(self)
            return
        self.leave()
        count = min(beneath, _c._len_torch_function_stack())
        above = [_c._pop_torch_function_stack() for _ in range(count)]
        for mode in (self, *reversed(above)):
            _c._push_on_torch_function_stack(mode)


@functools.lru_cache(maxsize=1024)
def past_scripts_patch(function: Any) -> Any:
    """Torch's own method, if the script has put this function in its place on `Tensor`.

    Torch gives a mode what the class has now, although that has already run and called torch's.
    """
    file = function.__code__.co_filename
    if frames.is_torch_file(file) or frames.is_own_file(file):
        return function
    names = (name for name, value in vars(torch.Tensor).items() if value is function)
    return next(filter(None, (getattr(_c.TensorBase, name, None) for name in names)), function)


class AtThreadExit:
    """Acts as its thread ends, if kept in a thread-local. A mode left behind can deadlock."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._ident, self._thread = action, threading.get_ident, threading.get_ident()

    def __del__(self) -> None:
        if self._ident() == self._thread:
            self._action()


def faking() -> bool:
    """Whether torch is only working out shapes, as DTensor and the compiler do."""
    return _c._get_dispatch_mode(_FAKE) is not None


def building_graph() -> bool:
    """Whether ops are being traced or captured into a graph, where none of nandiag's may end up."""
    if _c._is_tracing() or capturing():
        return True
    # The stack's length counts torch's own modes too, and is far cheaper to ask for.
    return bool(_c._len_torch_dispatch_stack() and (_c._get_dispatch_mode(_PROXY) or faking()))
