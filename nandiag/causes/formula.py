"""An elementwise op, written out with its numbers."""

from __future__ import annotations

from nandiag.causes.failing_op import OpArguments
from nandiag.causes.phrases import number, operand

_TEMPLATES = {
    "add": "{self} + {alpha}{other}",
    "sub": "{self} - {alpha}{other}",
    "rsub": "{other} - {alpha}{self}",
    "mul": "{self} × {other}",
    "div": "{self} / {other}",
    "floor_divide": "{self} // {other}",
    "remainder": "{self} % {other}",
    "reciprocal": "1 / {self}",
    "pow": "{self} ** {exponent}",
    "square": "{self} ** 2",
    "addcmul": "{self} + {value}{tensor1} × {tensor2}",
    "addcdiv": "{self} + {value}{tensor1} / {tensor2}",
}


def formula(call: OpArguments) -> str:
    """The op with its numbers, such as "0 / 0", "(-2) ** 0.5" or "log(-1)"."""
    # A bool is an operand in `x / (n > 0)`, and an option in `x.sum(keepdim=True)`.
    kinds = (int, float, complex, bool) if call.name in _TEMPLATES else (int, float, complex)
    numeric = (name for name, value in call.arguments.items() if type(value) in kinds)
    values = {name: call.at(name) for name in (*call.tensors, *numeric)}
    if call.name not in _TEMPLATES:
        ordered = (number(values[name]) for name in call.arguments if name in values)
        return f"{call.name.removeprefix('special_')}({', '.join(ordered)})"
    parts = {name: operand(value) for name, value in values.items()}
    if call.name not in ("pow", "square", "rsub", "reciprocal"):
        parts["self"] = number(values["self"])  # It leads, so a minus sign needs no brackets.
    for factor in ("alpha", "value"):
        parts[factor] = "" if values.get(factor, 1) == 1 else f"{parts[factor]} × "
    return _TEMPLATES[call.name].format_map(parts)
