"""Get one op's real operands back from the tape, with those of the ops that fed it."""

from __future__ import annotations

from torch import Tensor

from nandiag import causes
from nandiag.compat import schemas
from nandiag.diagnosis import Kind
from nandiag.frames import on_line
from nandiag.tape.attribution import Trail
from nandiag.tape.interpreter import Interpreter
from nandiag.tape.ops import Op, Tape
from nandiag.tape.refs import TensorRef
from nandiag.tensors import stats
from nandiag.tensors.stats import bad_elements, first_true

_DEPTH = 4
_MOST_OPS = 24
_MOST_ITEMS = 8  # Of an argument that is a list.


def _named_views(op: Op) -> dict[str, TensorRef]:
    found = {}
    for name, value in op.named.items():
        if isinstance(value, TensorRef):
            found[name] = value
        elif isinstance(value, list):
            items = enumerate(value[:_MOST_ITEMS])
            found |= {f"{name}[{i}]": view for i, view in items if isinstance(view, TensorRef)}
    return found


def _producers(tape: Tape, index: int) -> dict[str, int]:
    wanted = _named_views(tape.op(index))
    found = {}
    for earlier in range(index - 1, -1, -1):
        storages = {view.storage for view in tape.entries[earlier].outputs}
        for name in [name for name, view in wanted.items() if view.storage in storages]:
            found[name] = earlier
            del wanted[name]
        if not wanted:
            break
    return found


def operations(
    tape: Tape, interpreter: Interpreter, roots: list[int]
) -> dict[int, causes.Operation]:
    """Run the tape as far as the last of `roots`, and keep those ops and their near ancestors."""
    links: dict[int, dict[str, int]] = {}
    level = roots
    for _ in range(_DEPTH + 1):
        for index in level:
            has_room = index in roots or len(links) < _MOST_OPS * len(roots)
            if index not in links and has_room:
                links[index] = _producers(tape, index)
        level = [source for index in level for source in links.get(index, {}).values()]

    def keep(view: TensorRef) -> Tensor:
        tensor = interpreter.tensor(view)
        return tensor.clone() if view.storage in tape.overwritten else tensor

    found: dict[int, causes.Operation] = {}
    for index, op in enumerate(tape.entries[: max(roots) + 1]):
        if isinstance(op, Op) and index in links:
            arguments = schemas.by_name(op.traits.op, *interpreter.operands(op, keep))
            interpreter.step(op)
            producers = {name: found[i] for name, i in links[index].items() if i in found}
            site, outputs = op.site, tuple(map(keep, op.outputs))
            found[index] = causes.Operation(
                op.name, arguments, outputs, site.phase, site.grad_fn, on_line(site), producers
            )
        elif isinstance(op, Op):
            interpreter.step(op)
        interpreter.release(index)
    return found


def scene(
    tape: Tape, found: dict[int, causes.Operation], index: int, kind: Kind, trail: Trail | None
) -> causes.Scene | None:
    """What the rules see of an op, or None if it made no `kind`. `trail` is the harmful part."""
    op, operation = tape.op(index), found[index]
    bad = [i for i, output in enumerate(operation.outputs) if stats.kind_of(output) == kind]
    if not bad:
        return None
    position = trail.output if trail and trail.output in bad else bad[0]
    # Other elements may be bad only because an operand's were.
    candidates = bad_elements(operation.outputs[position], kind)
    on_trail = trail and trail.output == position and candidates[trail.element]
    return causes.Scene(
        operation,
        position,
        trail.element if trail and on_trail else first_true(candidates),
        kind,
        forward=None if op.forward is None else found.get(op.forward),
        optimizer=op.optimizer,
        functions=tuple(frame.function for frame in op.site.stack),
        same_line=tuple(
            other.name
            for other in tape.entries
            if isinstance(other, Op) and other.site.stack == op.site.stack
        ),
        earlier_nodes=tuple(filter(None, (other.site.grad_fn for other in tape.entries[:index]))),
        scale_collapsed=tape.scale_collapsed,
    )
