"""Reach the numbers inside any kind of tensor, unseen by modes and autograd."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nandiag.compat.patching import wrap

_functorch = torch._C._functorch
_NO_DISPATCH = Tensor.__torch_dispatch__
PLAIN_TYPES = (Tensor, nn.Parameter)
# None, unless `vmap`, `grad` or another torch.func transform is running.
inside_transform: Callable[[], object] = _functorch.peek_interpreter_stack

T = TypeVar("T")


class unobserved:
    """Run nandiag's own arithmetic past every mode, override, transform, autocast and autograd.

    With `autograd`, the block may run the script's code, which needs its subclasses' overrides.
    """

    __slots__ = ("_autograd", "_guards", "_modes")

    def __init__(self, autograd: bool = False) -> None:
        self._autograd = autograd

    def __enter__(self) -> None:
        # This runs several times a step, and asking is far cheaper than a guard.
        c: Any = torch._C
        self._guards = guards = [
            torch.enable_grad() if self._autograd else c._AutoDispatchBelowAutograd()
        ]
        if not self._autograd or c._len_torch_function_stack():
            guards.append(c.DisableTorchFunction())
        # Taken off the stack, not just masked: kernels written in Python look at the stack itself.
        self._modes = []
        while c._len_torch_dispatch_stack():
            self._modes.append(c._pop_torch_dispatch_stack(None))
        if _functorch.peek_interpreter_stack() is not None:
            guards.append(c._DisableFuncTorch())
        if c._is_any_autocast_enabled():
            guards.append(c._DisableAutocast())
        for guard in guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        while self._modes:
            torch._C._push_on_torch_dispatch_stack(self._modes.pop())


def with_python_warnings(run: Callable[[], T]) -> T:
    """Call `run`, and have the warnings of the ops in it go to Python's `warnings`.

    An op that is called by itself writes them to stderr. Inside a method of Tensor it does not, and
    `apply_` is the one that calls back.
    """
    results: list[T] = []

    def call(number: float) -> float:
        results.append(run())
        return number

    torch.zeros(1, device="cpu").apply_(call)
    return results[0]


def intercepts(kind: type[Tensor]) -> bool:
    """Whether this subclass handles ops itself, as DTensor does."""
    return kind.__torch_dispatch__ is not _NO_DISPATCH


def is_fake(kind: type) -> bool:
    return kind.__name__ in ("FakeTensor", "FunctionalTensor")


def has_no_values(tensor: Any) -> bool:
    """Whether it is only a shape, as in a dry run that counts FLOPs or memory."""
    return isinstance(tensor, Tensor) and (tensor.is_meta or type(tensor).__name__ == "FakeTensor")


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is nothing but a strided window on real memory."""
    return (
        (type(tensor) in PLAIN_TYPES or not (intercepts(type(tensor)) or is_lazy(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        # The zero tensors of forward-mode autograd have no memory; reading one is a segfault.
        and not tensor._is_zerotensor()
        and not _functorch.is_functorch_wrapped_tensor(tensor)
        and not _functorch.is_legacy_batchedtensor(tensor)
    )


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold this one's values, sharing its memory. Maybe none."""
    if is_dense(tensor):
        return [tensor]
    if is_lazy(tensor):
        return []
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return dense_parts(_functorch.get_unwrapped(tensor))
    # `jacobian(vectorize=True)` uses an older vmap, whose tensors can't be unwrapped.
    if is_fake(type(tensor)) or _functorch.is_legacy_batchedtensor(tensor):
        return []
    if intercepts(type(tensor)):
        flatten = getattr(tensor, "__tensor_flatten__", None)
        inner = (
            [getattr(tensor, name) for name in flatten()[0]] if flatten else vars(tensor).values()
        )
        return [part for value in inner if isinstance(value, Tensor) for part in dense_parts(value)]
    is_unreadable = tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor()
    if is_unreadable or tensor.is_mkldnn:
        return []
    if tensor.is_nested:
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return [empty.set_(tensor.untyped_storage())]
    return [tensor._values() if tensor.is_sparse else tensor.values()]


def before_resizing(undo: ExitStack, note: Callable[[torch.UntypedStorage], None]) -> None:
    """Call `note` before a storage is resized, as FSDP does to free a weight. No op shows it."""

    def resize(original: Any, storage: torch.UntypedStorage, *size: int) -> Any:
        note(storage)
        return original(storage, *size)

    wrap(undo, torch.UntypedStorage, "resize_", resize)


def is_freed(tensor: Tensor) -> bool:
    """Whether a dense tensor's memory has been taken away, as by FSDP. Reading it would crash."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def with_bits(tensor: Tensor, conjugate: bool, negative: bool) -> Tensor:
    """Set the flags by which a view is lazily conjugated or negated."""
    if conjugate:
        torch._C._set_conj(tensor, True)
    if negative:
        torch._C._set_neg(tensor, True)
    return tensor


def is_in_transform(tensor: Tensor) -> bool:
    """Whether this is a wrapper that `vmap` or `grad` has put around a tensor."""
    return bool(_functorch.is_functorch_wrapped_tensor(tensor))


def can_share_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor.data = other` works."""
    return bool(torch._has_compatible_shallow_copy_type(tensor, other))
