"""Tapes written by hand, for ops and devices that can't be recorded here."""

from pathlib import Path

import torch

from nandiag import plain
from nandiag.compat import schemas
from nandiag.diagnosis import Diagnosis, Event, Fault
from nandiag.tape import checkpoint
from nandiag.tape import format as tape_format
from nandiag.tape.interpreter import Interpreter
from nandiag.tape.investigate import undisturbed
from nandiag.tape.operators import substitute, traits_of, traits_of_kernel
from nandiag.tape.ops import Check, Leaf, Op, Tape, refs_among
from nandiag.tape.refs import TensorRef

SITE = Event(0, "forward", "nan", file="train.py", line=1)
FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
CPU = torch.device("cpu")


class Builder:
    def __init__(self, device="cuda:0"):
        self.tape, self._device = Tape([], {}, {}, reproduced=True), device

    def _view(self, like):
        number = len(self.tape.devices)
        self.tape.devices[number] = self._device
        return TensorRef(number, like.dtype, 0, tuple(like.shape), like.contiguous().stride())

    def leaf(self, tensor):
        view = self._view(tensor)
        self.tape.leaves[view.storage] = Leaf(tensor.detach().reshape(-1).clone(), SITE)
        return view

    def op(self, name, *args, like, **kwargs):
        """Tensors become leaves. `like` has a tensor of each result's shape and dtype, or None."""
        name = name if name.count(".") == 2 else f"aten.{name}.default"
        args, kwargs = substitute([list(args), kwargs], torch.Tensor, self.leaf)
        results = [None if tensor is None else self._view(tensor) for tensor in like]
        traits = traits_of(found) if (found := schemas.lookup(name)) else traits_of_kernel(name)
        written = traits.written(args, kwargs)
        rng = torch.zeros(16, dtype=torch.uint8) if traits.random else None
        self.tape.entries.append(
            Op(traits, args, kwargs, refs_among(args, kwargs), written, results, SITE, rng)
        )
        return results

    def _checked(self, views):
        self.tape.entries.append(Check("loss", [("loss", view) for view in views], SITE))
        return tape_format.dump(self.tape)

    def values(self, *views):
        """What these hold after the tape was loaded and run on the CPU."""
        tape = tape_format.load(self._checked(views))
        interpreter = Interpreter(tape, CPU)
        with undisturbed(tape, CPU):
            for op in tape.entries[:-1]:
                interpreter.step(op)
        self.notes = list(interpreter.notes)
        return [interpreter.tensor(view) for view in views]

    def checkpoint(self, *views):
        """Read back from a file's content in which non-finite values in `views` are the harm."""
        diagnosis = plain.dump(Diagnosis("nonfinite", fault=Fault(0, "loss", SITE)))
        content = fixture() | {"tape": self._checked(views), "diagnosis": diagnosis}
        return read(content)


def fixture():
    return torch.load(FIXTURE / "checkpoint.pt", weights_only=True)


def read(content):
    return checkpoint.read(content, Path("checkpoint.pt"))
