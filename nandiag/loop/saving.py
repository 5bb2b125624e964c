"""Keep the script from saving ruined weights: a model's own, or a copy or an average of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Size, Tensor, nn

from nandiag import harm
from nandiag.checks.incident import Alarm
from nandiag.checks.state import StateChecks
from nandiag.compat.tensors import dense_parts, unobserved
from nandiag.job.job import Job
from nandiag.loop.alarms import Alarms
from nandiag.tensors.containers import Named, fields_of
from nandiag.tensors.stats import INEXACT

_DEPTH = 5


class Saving:
    """Listens to `torch.save`, safetensors and `state_dict`."""

    def __init__(self, job: Job, checks: StateChecks, alarms: Alarms) -> None:
        self._job, self._checks, self._alarms = job, checks, alarms

    def before_saving(self, content: Any, to_a_file: bool) -> None:
        """Check the state. Unless it goes `to_a_file`, the content is a model."""
        job, position = self._job, self._job.position
        is_at_work = position.thread.layers or position.update
        is_between_steps = job.threads.is_working and not is_at_work
        if not (job.observing and is_between_steps):
            return
        self._alarms.handle(self._checks.state())
        self._alarms.report_harm()
        if not to_a_file:
            return
        try:
            alarm = self._check_content(content)
        except Exception as error:
            job.notes.step_aside("A save", error)
            return
        self._alarms.handle(alarm)
        self._alarms.report_harm()

    def _check_content(self, content: Any) -> Alarm | None:
        job = self._job
        with unobserved():
            weights = list(_Weights(job, self._checks.came_with_nan).among(content))
            if not weights:
                return None
            site = job.position.trailing or job.here("forward")
            self._checks.harm_checker.values("saved", weights, site)
        return self._checks.pending()


class _Weights:
    """Picks out the tensors that have the names or the shapes of a model's state."""

    def __init__(self, job: Job, came_with_nan: set[str]) -> None:
        registry, excuses_some = job.registry, bool(came_with_nan or job.ignore.used)
        self._shapes: dict[str, set[Size]] = {}  # By name.
        self._models: dict[str, list[Size]] = {}
        for tracked in registry.parameters() + registry.buffers():
            name, tensor = tracked.name, tracked.tensor
            is_excused = name in came_with_nan or job.ignore.covers(name)
            can_be_ruined = harm.must_be_finite(tracked.role, name) and dense_parts(tensor)
            if is_excused or not can_be_ruined:
                continue
            self._shapes.setdefault(name, set()).add(tensor.shape)
            if tensor.requires_grad and not excuses_some:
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
