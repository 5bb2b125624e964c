"""The tape as plain data for `checkpoint.pt`, and back. Loading trusts nothing in the file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from nandiag import plain
from nandiag.diagnosis import Event, Frame, Kind, Reached, Sample
from nandiag.errors import UsageError
from nandiag.internals import schemas
from nandiag.internals.tensors import is_dense
from nandiag.observe.probe import INEXACT
from nandiag.tape.model import Carried, Leaf, Mark, Op, Tape, View
from nandiag.trace.chains import Nature
from nandiag.trace.ops import facts_of, is_refused

_MOST_ELEMENTS = 1 << 33  # In one tensor. A view with stride 0 needs no memory, but takes time.
_FREE_ELEMENTS = 1 << 28  # An op may ask for this many without a tensor of that order to show.
_DEEPEST = 3  # Lists within lists. A file can make one list stand for very many.
_SIZE_ARGUMENTS = ("size", "repeats", "output_size", "input_sizes", "shape")
_ATEN_NAME = re.compile(r"aten\.(?!__)\w{1,100}\.(?!__)\w{1,100}", re.ASCII)
_EXACT = ("torch.bool", "torch.int", "torch.uint", "torch.float")  # With the packed floats.
_NAMED: dict[str, type] = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
}


def dump(tape: Tape) -> dict[str, Any]:
    frames: dict[Frame, int] = {}
    sites: dict[Event, int] = {}

    def site(event: Event) -> int:
        return sites.setdefault(event, len(sites))

    def entry(item: Op | Mark) -> dict[str, Any]:
        if isinstance(item, Mark):
            tensors = [[name, _dump(view)] for name, view in item.tensors]
            return {"check": item.reached, "tensors": tensors, "only": item.only}
        return {
            "op": item.name,
            "args": _dump(item.args),
            "kwargs": {name: _dump(value) for name, value in item.kwargs.items()},
            "written": _dump(item.written),
            "results": _dump(item.results),
            "rng": item.rng,
            "forward": item.forward,
            "optimizer": item.optimizer,
            "garbage": item.garbage,
        }

    def leaf(item: Leaf) -> dict[str, Any]:
        carried = [
            vars(c)
            | {"view": _dump(c.view), "origin": site(c.origin)}
            | {"first_nan": c.first_nan and site(c.first_nan)}
            for c in item.carried
        ]
        rest = {"literal": item.literal, "carried": carried, "sample": plain.dump(item.sample)}
        return {"data": item.data, "arrival": site(item.arrival), **rest}

    def event(item: Event) -> dict[str, Any]:
        stack = [frames.setdefault(frame, len(frames)) for frame in item.stack]
        fields = plain.dump(replace(item, stack=()))
        return {key: value for key, value in fields.items() if value is not None} | {"stack": stack}

    return {
        "entries": [entry(item) | {"site": site(item.site)} for item in tape.entries],
        "leaves": {number: leaf(item) for number, item in tape.leaves.items()},
        "sites": [event(item) for item in sites],
        "frames": plain.dump(list(frames)),
        "devices": tape.devices,
        "batch_size": tape.batch_size,
        "dataset_indices": list(tape.dataset_indices),
        "input_shapes": plain.dump(tape.input_shapes),
        "scale_collapsed": tape.scale_collapsed,
        "reproduced": tape.reproduced,
    }


def _dump(value: Any) -> Any:
    if isinstance(value, View):
        fields = {
            "size": list(value.size),
            "stride": list(value.stride),
            "dtype": _name(value.dtype),
        }
        return value._asdict() | fields | {"bits": value.bits and list(value.bits)}
    if isinstance(value, list | tuple):
        return [_dump(item) for item in value]
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    for key, kind in _NAMED.items():
        if isinstance(value, kind):
            return {key: _name(value)}
    # NumPy's scalars pass for Python's, and would not load as plain data.
    return next((kind(value) for kind in (bool, int, float, str) if isinstance(value, kind)), None)


def _name(value: Any) -> str:
    return str(value).removeprefix("torch.")


def load(data: Any) -> Tape:
    """Raises UsageError for a tape that must not run, and a built-in error for a damaged one."""
    frames = [plain.load(Frame, frame) for frame in data["frames"]]
    sites = [
        replace(
            plain.load(Event, {**site, "stack": []}), stack=tuple(frames[i] for i in site["stack"])
        )
        for site in data["sites"]
    ]
    leaves = {_count(number): _leaf(leaf, sites) for number, leaf in data["leaves"].items()}
    tape = Tape(
        [_entry(entry, sites, index) for index, entry in enumerate(data["entries"])],
        leaves,
        {_count(number): str(_device(name)) for number, name in data["devices"].items()},
        _optional(_count, data["batch_size"]),
        tuple(map(int, data["dataset_indices"])),
        tuple(tuple(map(_count, shape)) for shape in data["input_shapes"]),
        bool(data["scale_collapsed"]),
        bool(data["reproduced"]),
    )
    if not any(isinstance(entry, Mark) and entry.tensors for entry in tape.entries):
        raise ValueError("the tape checks nothing")
    if len(tape.dataset_indices) not in (0, tape.batch_size):
        raise ValueError("the dataset indices do not fit the batch")
    _check_memory(tape)
    return tape


def _device(name: Any) -> torch.device:
    """A device type that this torch has never heard of is as absent as any other."""
    try:
        return torch.device(_typed(name, str))
    except RuntimeError:
        return torch.device("cuda")


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} where another type belongs")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r:.40} is not a size or an index")
    return value


def _optional(read: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else read(value)


def _choice(value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        raise ValueError(f"{value!r:.40} is not one of {get_args(choices)}")
    return value


def _view(data: Any) -> View:
    size, stride = (tuple(map(_count, data[key])) for key in ("size", "stride"))
    if len(size) != len(stride) or len(size) > 64:
        raise ValueError("a view's sizes and strides do not match")
    if math.prod(size) > _MOST_ELEMENTS:
        raise UsageError(
            f"the tape holds a tensor of {math.prod(size):,} elements, which is absurd"
        )
    dtype = _typed(vars(torch).get(data["dtype"]), torch.dtype)
    if dtype not in INEXACT and not str(dtype).startswith(_EXACT):
        raise ValueError(f"{dtype} is not a type of plain tensors")
    bits = _optional(lambda pair: (bool(pair[0]) and dtype.is_complex, bool(pair[1])), data["bits"])
    return View(_count(data["storage"]), dtype, _count(data["offset"]), size, stride, bits)


def _value(data: Any, depth: int = 0) -> Any:
    if isinstance(data, list):
        if depth == _DEEPEST:
            raise ValueError("an op's arguments are nested too deeply")
        return [_value(item, depth + 1) for item in data]
    if not isinstance(data, dict):
        return _typed(data, bool | int | float | str | None)
    if "storage" in data:
        return _view(data)
    ((key, value),) = data.items()
    if key == "device":
        return _device(value)
    return complex(*value) if key == "complex" else _typed(vars(torch).get(value), _NAMED[key])


def _entry(data: Any, sites: list[Event], index: int) -> Op | Mark:
    site = sites[data["site"]]
    if "check" in data:
        tensors = [(_typed(name, str), _view(view)) for name, view in data["tensors"]]
        only = _optional(lambda kind: _choice(kind, Kind), data["only"])
        return Mark(_choice(data["check"], Reached), tensors, site, only)
    forward = data["forward"]
    op = Op(
        _typed(data["op"], str),
        _value(_typed(data["args"], list)),
        {_typed(name, str): _value(value) for name, value in data["kwargs"].items()},
        [_view(view) for view in data["written"]],
        [_optional(_view, view) for view in data["results"]],
        site,
        _typed(data["rng"], Tensor | None),
        forward if forward is not None and _count(forward) < index else None,
        _typed(data["optimizer"], str | None),
        bool(data["garbage"]),
    )
    _check_op(op)
    return op


def _check_op(op: Op) -> None:
    found = schemas.lookup(op.name)
    if found is None and _ATEN_NAME.fullmatch(op.name) and not is_refused(op.name.split(".")[1]):
        return  # Another version of torch has it. Running the tape will say so.
    if found is None or not schemas.has_kernel(found) or not facts_of(found).replayable:
        raise UsageError(
            f"the tape calls {op.name!r:.80}, which is not an ATen op that only computes"
        )
    # Writing to any other storage would change the checkpoint's own tensors.
    targets = [_typed(view, View).storage for view in facts_of(found).written(op.args, op.kwargs)]
    if len(targets) != len(op.written) or not set(targets) <= {v.storage for v in op.written}:
        raise ValueError(f"{op.name} does not write what the tape says")
    named = schemas.by_name(found, op.args, op.kwargs)
    largest = max((math.prod(view.size) for view in op.reads + op.outputs), default=0)
    most = min(_MOST_ELEMENTS, max(_FREE_ELEMENTS, 1024 * largest))
    for name in _SIZE_ARGUMENTS:
        sizes = named.get(name)
        if isinstance(sizes, list) and math.prod(_typed(s, int) for s in sizes[:64]) > most:
            raise UsageError(f"the tape asks {op.name} for size {sizes!s:.80}, which is absurd")


def _leaf(data: Any, sites: list[Event]) -> Leaf:
    tensor = _typed(data["data"], Tensor)
    if not (is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("a leaf is not a plain tensor")
    carried = [
        Carried(
            _view(c["view"]),
            sites[c["origin"]],
            _choice(c["nature"], Nature),
            None if c["first_nan"] is None else sites[c["first_nan"]],
            bool(c["dated"]),
            _count(c["rivals"]),
            _optional(_count, c["made_by"]),
        )
        for c in data["carried"]
    ]
    sample = _optional(lambda fields: plain.load(Sample, fields), data["sample"])
    flat = tensor.detach().resolve_conj().resolve_neg().view(-1)
    return Leaf(flat, sites[data["arrival"]], bool(data["literal"]), carried, sample)


def peak_bytes(tape: Tape) -> int:
    """The most memory that the tape's tensors take at one time."""
    sizes: dict[int, int] = {}
    for view in tape.views():
        sizes[view.storage] = max(sizes.get(view.storage, 0), view.end * view.dtype.itemsize)
    alive: set[int] = set()
    now = peak = 0
    for index, entry in enumerate(tape.entries):
        used = {view.storage for view in entry.reads + entry.outputs}
        now += sum(sizes[storage] for storage in used - alive)
        alive |= used
        peak = max(peak, now)
        now -= sum(sizes[storage] for storage in used if tape.last_use[storage] == index)
    return peak


def _check_memory(tape: Tape) -> None:
    for view in tape.views():
        if view.storage not in tape.devices:
            raise ValueError("a view is of a storage that does not exist")
        leaf = tape.leaves.get(view.storage)
        if leaf and view.end * view.dtype.itemsize > leaf.data.nbytes:
            raise UsageError("the tape holds a view that reaches outside its tensor")
    # A capture from a large accelerator may go back to one, so allow a few times this machine.
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    on_cpu = set(tape.devices.values()) <= {"cpu"}
    if (needed := peak_bytes(tape)) > (memory if on_cpu else 8 * memory):
        raise UsageError(
            f"the tape needs {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:.0f}"
        )
