"""Keep the script from saving ruined weights: a model's own, or a copy or an average of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Size, Tensor, nn

from nandiag import harm
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.loop.harm_checker import Named
from nandiag.loop.monitor import LoopMonitor
from nandiag.tensors.containers import fields_of
from nandiag.tensors.stats import INEXACT

_DEPTH = 5


def before_saving(monitor: LoopMonitor, content: Any, to_a_file: bool) -> None:
    """Unless it goes `to_a_file`, the content is a model whose state dict is being taken."""
    position = monitor.position
    is_between_steps = not (monitor.rerunning or position.thread.layers or position.update)
    if not (monitor.observing and is_between_steps and monitor.is_training_thread):
        return
    monitor.check_state()
    monitor.report_harm()
    if to_a_file:
        try:
            _check_content(monitor, content)
        except Exception as error:
            monitor.step_aside("A save", error)


def _check_content(monitor: LoopMonitor, content: Any) -> None:
    with unobserved():
        weights = list(_Weights(monitor).among(content))
    if weights:
        site = monitor.position.trailing or monitor.here("forward")
        monitor.inspect(lambda: monitor.harm_checker.values("saved", weights, site))
        monitor.report_harm()


class _Weights:
    """Picks out the tensors that have the names or the shapes of a model's state."""

    def __init__(self, monitor: LoopMonitor) -> None:
        registry = monitor.registry
        self._shapes: dict[str, set[Size]] = {}  # By name.
        self._models: dict[str, list[Size]] = {}
        for tracked in registry.parameters() + registry.buffers():
            name, tensor = tracked.name, tracked.tensor
            is_excused = name in monitor.came_with_nan or monitor.ignore.covers(name)
            if is_excused or not (harm.must_be_finite(tracked.role, name) and dense_parts(tensor)):
                continue
            self._shapes.setdefault(name, set()).add(tensor.shape)
            if tensor.requires_grad and not (monitor.came_with_nan or monitor.ignore.used):
                self._models.setdefault(tracked.model_name, []).append(tensor.shape)

    def among(self, content: Any, path: str = "", depth: int = _DEPTH) -> Iterator[Named]:
        items = {".".join(filter(None, (path, str(key)))): v for key, v in _items(content).items()}
        tensors = {k: v for k, v in items.items() if isinstance(v, Tensor) and not v.is_nested}
        tensors = {name: tensor for name, tensor in tensors.items() if dense_parts(tensor)}
        shapes = [tensor.shape for tensor in tensors.values()]
        models = [own for own in self._models.values() if harm.are_weights(shapes, own)]
        for name, tensor in tensors.items():
            by_shape = not isinstance(content, nn.Module) and any(
                tensor.shape in own or harm.are_weights([tensor.shape], own) for own in models
            )
            if by_shape or self._has_name_of_state(name, tensor):
                yield from ((name, p) for p in dense_parts(tensor) if p.dtype in INEXACT)
        for name, item in items.items() if depth else ():
            if not isinstance(item, Tensor | str | int | float):
                yield from self.among(item, name, depth - 1)

    def _has_name_of_state(self, name: str, tensor: Tensor) -> bool:
        """Under any prefix, such as `ema.` or a wrapper's."""
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return any(tensor.shape in self._shapes.get(ending, ()) for ending in endings)


def _items(content: Any) -> Mapping[Any, Any]:
    if isinstance(content, Tensor):
        return {"tensor": content}
    if isinstance(content, nn.Module):
        return dict([*content.named_parameters(), *content.named_buffers()])
    if isinstance(content, list | tuple):
        return dict(enumerate(content))
    return fields_of(content) or {}
