"""The tape as plain data for `checkpoint.pt`, and back. Loading trusts nothing in the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from nandiag import plain
from nandiag.compat.tensors import is_dense
from nandiag.diagnosis import Event, Frame, Kind, Reached, Sample
from nandiag.harm import Nature
from nandiag.plain import expect
from nandiag.tape import guard
from nandiag.tape.ops import Carried, Check, Leaf, Op, Tape, refs_among
from nandiag.tape.refs import TensorRef
from nandiag.tensors.stats import INEXACT

_DEEPEST = 3  # Lists within lists. A file can make one list stand for very many.
_EXACT = ("torch.bool", "torch.int", "torch.uint", "torch.float")  # With the packed floats.
_RECURRENT = ("aten._cudnn_rnn.default", "aten.miopen_rnn.default")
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

    def entry(item: Op | Check) -> dict[str, Any]:
        if isinstance(item, Check):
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
        return {"data": item.data, "arrival": site(item.arrival), "trained": item.trained, **rest}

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
    if isinstance(value, TensorRef):
        return {
            "storage": value.storage,
            "dtype": _name(value.dtype),
            "offset": value.offset,
            "size": list(value.size),
            "stride": list(value.stride),
            "bits": value.bits and list(value.bits),
        }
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
    """Read a tape. Raises UsageError if it must not run, and a built-in error if it is damaged."""
    frames = [plain.load(Frame, frame) for frame in data["frames"]]
    sites = []
    for site in data["sites"]:
        event = plain.load(Event, {**site, "stack": []})
        sites.append(replace(event, stack=tuple(frames[i] for i in site["stack"])))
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
    if not any(isinstance(entry, Check) and entry.tensors for entry in tape.entries):
        raise ValueError("the tape checks nothing")
    if len(tape.dataset_indices) not in (0, tape.batch_size):
        raise ValueError("the dataset indices do not fit the batch")
    guard.check_memory(tape)
    return tape


def _device(name: Any) -> torch.device:
    """Parse a device. A type that this torch has never heard of is as absent as any other."""
    try:
        return torch.device(expect(name, str))
    except RuntimeError:
        return torch.device("cuda")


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


def _view(data: Any) -> TensorRef:
    size, stride = (tuple(map(_count, data[key])) for key in ("size", "stride"))
    if len(size) != len(stride) or len(size) > 64:
        raise ValueError("a view's sizes and strides do not match")
    guard.check_size(size)
    dtype = expect(vars(torch).get(data["dtype"]), torch.dtype)
    if dtype not in INEXACT and not str(dtype).startswith(_EXACT):
        raise ValueError(f"{dtype} is not a type of plain tensors")
    bits = _optional(lambda pair: (bool(pair[0]) and dtype.is_complex, bool(pair[1])), data["bits"])
    return TensorRef(_count(data["storage"]), dtype, _count(data["offset"]), size, stride, bits)


def _value(data: Any, depth: int = 0) -> Any:
    if isinstance(data, list):
        if depth == _DEEPEST:
            raise ValueError("an op's arguments are nested too deeply")
        return [_value(item, depth + 1) for item in data]
    if not isinstance(data, dict):
        return expect(data, bool | int | float | str | None)
    if "storage" in data:
        return _view(data)
    ((key, value),) = data.items()
    if key == "device":
        return _device(value)
    return complex(*value) if key == "complex" else expect(vars(torch).get(value), _NAMED[key])


def _entry(data: Any, sites: list[Event], index: int) -> Op | Check:
    site = sites[data["site"]]
    if "check" in data:
        tensors = [(expect(name, str), _view(view)) for name, view in data["tensors"]]
        only = _optional(lambda kind: _choice(kind, Kind), data["only"])
        return Check(_choice(data["check"], Reached), tensors, site, only)
    forward = data["forward"]
    traits = guard.traits_of_allowed(expect(data["op"], str))
    args = _value(expect(data["args"], list))
    kwargs = {expect(name, str): _value(value) for name, value in data["kwargs"].items()}
    written = [_view(view) for view in data["written"]]
    if traits.name in _RECURRENT and not written:  # An older tape leaves their dropout state out.
        written = traits.written(args, kwargs)
    op = Op(
        traits,
        args,
        kwargs,
        refs_among(args, kwargs),
        written,
        [_optional(_view, view) for view in data["results"]],
        site,
        expect(data["rng"], Tensor | None),
        forward=forward if forward is not None and _count(forward) < index else None,
        optimizer=expect(data["optimizer"], str | None),
        garbage=bool(data["garbage"]),
    )
    guard.check_op(op)
    return op


def _leaf(data: Any, sites: list[Event]) -> Leaf:
    tensor = expect(data["data"], Tensor)
    is_plain = is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()
    if not is_plain:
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
    trained = bool(data.get("trained")) and flat.dtype in INEXACT
    return Leaf(flat, sites[data["arrival"]], bool(data["literal"]), carried, sample, trained)
