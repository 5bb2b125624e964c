"""List where a script first meets non-finite values, with plain torch and none of nandiag's code.

    python sweeps/list_nonfinite.py SCRIPT [ARGS]

It judges nothing, so harmless values are listed too. The answers of the library sweep are read from
this list and from the script.
"""

from __future__ import annotations

import runpy
import sys
import traceback
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MOST_LINES = 8  # After these, only the ops that make a non-finite value are listed.


def any_nonfinite(values: Any) -> bool:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return any(t.is_floating_point() and not t.is_meta and not t.isfinite().all() for t in tensors)


class Lister(TorchDispatchMode):
    def __init__(self, script: str) -> None:
        super().__init__()
        self.script = script
        self.updates: Counter[int] = Counter()  # By optimizer.
        self.backward_passes = 0  # They count the steps of a library with optimizers of its own.
        self.listed: set[str] = set()

    def count_backward(self, backward: Any, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        self.backward_passes += 1

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "empty" in str(op) or op.is_view:
            return op(*args, **(kwargs or {}))
        was_given_one = any_nonfinite(args[1:] if op is torch.ops.aten.copy_.default else args)
        result = op(*args, **(kwargs or {}))
        if any_nonfinite(args[0] if result is None else result):
            lines = [frame.line for frame in traceback.extract_stack() if frame[0] == self.script]
            node = torch._C._current_autograd_node()
            verb = "passed on" if was_given_one else "made"
            what = f"{op} {verb} one, in {node.name() if node else 'no node'}, at `{lines[-1]}`"
            if what not in self.listed and not (was_given_one and len(self.listed) >= MOST_LINES):
                self.listed.add(what)
                updates = max(self.updates.values(), default=0)
                print(f"NONFINITE after {updates} updates, {self.backward_passes} passes: {what}")
        return result


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    with Lister(sys.argv[0]) as lister:
        register_optimizer_step_post_hook(lambda own, *_: lister.updates.update([id(own)]))
        torch.autograd.backward = partial(lister.count_backward, torch.autograd.backward)
        runpy.run_path(sys.argv[0], run_name="__main__")
