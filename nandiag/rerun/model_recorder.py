"""Log an outermost module call as one call, with the state that it starts from."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nandiag import libraries
from nandiag.compat import compiling, names
from nandiag.compat.compiling import uncompiled
from nandiag.compat.modes import AtThreadExit, building_graph
from nandiag.compat.ranks import without_collectives
from nandiag.compat.tensors import dense_parts, inside_transform, unobserved
from nandiag.job.channel import Counts
from nandiag.job.job import Job
from nandiag.loop.forward import ModelCalls
from nandiag.models.reachable import state_in_parts
from nandiag.models.registry import Model
from nandiag.rerun.attributes import Table
from nandiag.rerun.call_log import CallLog
from nandiag.rerun.call_recorder import NOWHERE, CallRecorder
from nandiag.rerun.functions import OPAQUE
from nandiag.rerun.python_state import ModelStates
from nandiag.tensors.containers import attribute_table, is_copied, tensors_in
from nandiag.tensors.rng import RngState


class _Recorded(NamedTuple):
    """A model's call that is in the log, and has yet to end."""

    call_log: CallLog
    index: int  # type: ignore[assignment]
    tables: list[Table]
    python_state: list[Any]
    inputs: list[tuple[Tensor, int, bool]]  # Each with its version, and whether it was copied.
    first_hook: int  # The id that the next hook was to get.
    compiled_calls: int  # The recorder's count so far.
    collectives: Counts | None  # So far, if the call may make some when it runs again.


# What `end_model` needs. The first is the mode's place. There is no model beside the training.
Begun = tuple[int, Model | None, _Recorded | None]


class ModelRecorder:
    """Is told as a model's call begins and ends. In between, the recorder is off the stack."""

    def __init__(self, job: Job, recorder: CallRecorder, calls: ModelCalls) -> None:
        self._job, self._recorder, self._calls = job, recorder, calls
        self._thread = recorder.thread
        self._model_states = ModelStates()

    @uncompiled
    def begin_model(self, module: nn.Module, args: Any, kwargs: Any, frame: FrameType) -> Begun:
        job = self._job
        place = self._recorder.leave()
        if self._calls.runs_beside_training():
            self._thread.busy = True
            return place, None, None
        found = job.registry.find(module, True)
        assert found
        model = found[1]
        if building_graph():
            self._thread.busy = True
            return place, model, None
        try:
            recorded = self._record_model(module, model, args, kwargs, frame)
        except Exception as error:
            self._recorder.lose_call(error)
            self._thread.busy = True
            return place, model, None
        if job.forward_pass.evaluating and not _has_compiled_parts(module):
            self._recorder.come_back(0)  # Having no weights, it may call one of torch's losses.
        return place, model, recorded

    def _record_model(
        self, module: nn.Module, model: Model, args: Any, kwargs: Any, frame: FrameType
    ) -> _Recorded | None:
        job, recorder = self._job, self._recorder
        self._calls.begin(module, model, args or kwargs)
        if job.position.preparing or not job.active:
            return None
        recorder.keep_buffers()
        self._thread.busy = True
        is_on_unwritten_memory = recorder.unwritten and job.forward_pass.on_unwritten_memory
        only_infers_shapes = is_on_unwritten_memory and not job.forward_pass.trains
        if only_infers_shapes or inside_transform():
            return None
        recorder.unwritten.clear()
        call_log, call = recorder.add_call(without_collectives(module), args, kwargs, frame, OPAQUE)
        context = job.position.context
        just_taken = context.calls == 1 and model.parameters  # The context has the random state.
        state = self._model_states.of(module)
        take_rng = job.rng_reader.read if state.has_user_code else RngState.of_torch
        rng = context.rng if just_taken else take_rng(job.device)
        tables, inputs, python_state = job.registry.tables(module), [], state.now()
        for value in (*args, *kwargs.values()):
            if not isinstance(value, Tensor) and _is_plain_object(value):
                tables.append(vars(value))
                python_state += state_in_parts(value)
            for tensor in tensors_in(value, 2, any_object=True):
                if not tensor.requires_grad:
                    kept = model.writes_inputs is not False and _keep(call_log, tensor)
                    inputs.append((tensor, names.version(tensor), kept))
        found_in_tables = call_log.attributes.before_call(tables)
        call.rng, call.compiled = rng, compiling.is_compiled(module)
        call.tables, call.found = tables, found_in_tables
        recorder.changed |= bool(model.buffers) and module.training
        if python_state:
            call.kept = call_log.python_state.before_call(python_state)
        self._thread.called = []
        counts = job.ranks.counts() if job.ranks.are_several and call.function is module else None
        so_far = RemovableHandle.next_id, recorder.inner_compiled_calls, counts
        return _Recorded(call_log, len(call_log.calls) - 1, tables, python_state, inputs, *so_far)

    @uncompiled
    def end_model(self, module: nn.Module, output: Any, begun: Begun, failed: bool) -> None:
        place, model, recorded = begun
        thread = self._thread
        thread.busy = False
        if model is None:
            self._calls.ended_beside_training(module, output)
            return
        if self._job.forward_pass.evaluating:
            self._recorder.leave()
        try:
            has_no_values = not torch.is_grad_enabled() and libraries.only_infers_shapes(output)
            if recorded and has_no_values:
                recorded.call_log.calls.pop()  # Run again, it might use a real device.
                thread.called = NOWHERE
            elif recorded:
                self._complete(recorded, model, output)
            is_followed = self._job.active and not self._job.position.preparing
            has_a_result = not (failed or building_graph())
            if is_followed and has_a_result:
                self._calls.end(module, model, output)
        except Exception as error:
            self._recorder.lose_call(error)
        finally:
            if (
                place < 0 and not self._job.position.update
            ):  # A new thread, or a `step` that raised.
                place, thread.away = 0, -1
                thread.joined = thread.joined or AtThreadExit(self._recorder.leave)
            self._recorder.come_back(place)

    def _complete(self, recorded: _Recorded, model: Model, output: Any) -> None:
        """Add to a model's logged call what only its end shows."""
        call_log, index, tables, python_state, inputs, first_hook, compiled_calls, counts = recorded
        if counts is not None:
            call_log.groups |= self._job.ranks.used_since(counts)
        call, thread = call_log.calls[index], self._thread
        call.called, thread.called = thread.called, NOWHERE
        call.hooks = range(first_hook, RemovableHandle.next_id)
        call.compiled |= self._recorder.inner_compiled_calls > compiled_calls
        call_log.attributes.after_call(tables)
        if python_state:
            call_log.python_state.after_call(python_state)
            call_log.let_go_if_large(call)
        if model.parameters and not call.compiled:
            call_log.keep_if_small(index, output)
        model.writes_inputs = bool(model.writes_inputs)
        for tensor, version, was_kept in inputs:
            if names.version(tensor) != version:
                model.writes_inputs = True
                if not was_kept:
                    call_log.flaw = "a model wrote into its input"
        call_log.note_outputs(index, output)


def _has_compiled_parts(module: nn.Module) -> bool:
    return any(map(compiling.is_compiled, names.modules_in(module)))


def _is_plain_object(value: Any) -> bool:
    """Whether a model that is given it may set attributes on it, which `rebuild` won't copy."""
    other = isinstance(value, nn.Module) or is_copied(value)
    return not other and type(attribute_table(value)) is dict


def _keep(call_log: CallLog, tensor: Tensor) -> bool:
    with unobserved():
        return all(map(call_log.undo_log.keep, dense_parts(tensor)))
