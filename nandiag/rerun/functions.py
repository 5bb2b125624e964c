"""What the name of a torch function says about recording it."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from nandiag import harm


class FunctionTraits(NamedTuple):
    idle: bool = False  # It neither makes a tensor nor changes one.
    writes: bool = False
    has_effect: bool = False  # It must run again, even if it returns no tensor.
    random: bool = False
    moves: bool = False  # What it makes of the script's data is still that data.
    reads_number: bool = False
    shows_values: bool = False  # It hands them to Python, and a tracer sees no op.
    tests: bool = False  # It may be how a script asks whether a value is finite.
    reads: bool = False  # It hands a tensor's values or its size to Python.
    can_assert: bool = False  # On an accelerator it may fail by a device-side assert.
    blank: bool = False  # It leaves its result unwritten.
    casts: bool = False
    hands_out_memory: bool = False
    receives: bool = False  # A collective that overwrites its first argument.
    is_result: bool = False  # In evaluation, it gives a loss or shows a number.


OPAQUE = FunctionTraits(has_effect=True)
OPAQUE_RANDOM = FunctionTraits(has_effect=True, random=True)

_NAMES = {
    "idle": """
        _set_grad_enabled _record_function.* size dim numel stride __len__ __hash__ element_size
        is_floating_point is_complex is_contiguous data_ptr __format__ __repr__ tolist numpy device
        __index__
    """,
    "writes": """
        (?!requires_grad_).*[^_]_ __setitem__
        __i(add|sub|mul|truediv|div|pow|mod|floordiv|and|or|xor)__
    """,
    "has_effect": """
        backward __set__ item __bool__ __float__ __int__ equal allclose register_hook retain_grad
        requires_grad_
    """,
    "random": """
        .*(rand|normal|bernoulli|drop|multinomial|uniform|poisson|gumbel|exponential).*
        .*(rrelu|attention|gamma|dirichlet).*
    """,
    "moves": """
        __getitem__ to cuda cpu float half double clone contiguous index_select cat stack reshape
        tensor as_tensor pin_memory __setitem__ copy_ set_
    """,
    "reads_number": "item __bool__ __float__",
    "shows_values": "tolist numpy __format__",
    "tests": "is(nan|inf|finite) (__)?(eq|ne|lt|le|gt|ge)(__)?",
    "reads": """
        item __bool__ __float__ __int__ __index__ __contains__ equal allclose is_nonzero tolist
        numpy __array__ size numel __len__
    """,
    "blank": "(new_)?empty(_like|_strided)?",
    "casts": "to cuda cpu float half bfloat16 double type type_as detach requires_grad_",
    "hands_out_memory": "numpy data_ptr",
    "receives": "i?recv broadcast all_gather.* all_to_all.* reduce_scatter.*",
    "is_result": " ".join(("item __float__ __format__", *harm.LOSS_FUNCTIONS)),
    "can_assert": """
        .*(cross_entropy|nll_loss|margin_loss|embedding|index|gather|scatter|take|unpool|assert).*
        __getitem__ __setitem__ one_hot put_? multinomial bernoulli_? poisson repeat_interleave
    """,
}


@functools.cache
def function_traits(name: str) -> FunctionTraits:
    name = name.partition(".")[0]  # An operator's name ends in its overload's.
    patterns = {trait: "|".join(text.split()) for trait, text in _NAMES.items()}
    return FunctionTraits(
        **{trait: bool(re.fullmatch(own, name)) for trait, own in patterns.items()}
    )
