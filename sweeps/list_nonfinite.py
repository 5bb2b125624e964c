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
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MOST_LINES = 8


def any_nonfinite(values: Any) -> bool:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return any(t.is_floating_point() and not t.is_meta and not t.isfinite().all() for t in tensors)


class Lister(TorchDispatchMode):
    def __init__(self, script: str) -> None:
        super().__init__()
        self.script = script
        self.updates: Counter[int] = Counter()  # By optimizer.
        self.listed: set[str] = set()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.listed) >= MOST_LINES or "empty" in str(op) or op.is_view:
            return op(*args, **(kwargs or {}))
        was_given_one = any_nonfinite(args[1:] if op is torch.ops.aten.copy_.default else args)
        result = op(*args, **(kwargs or {}))
        if any_nonfinite(args[0] if result is None else result):
            lines = [frame.line for frame in traceback.extract_stack() if frame[0] == self.script]
            node = torch._C._current_autograd_node()
            verb = "passed on" if was_given_one else "made"
            what = f"{op} {verb} one, in {node.name() if node else 'no node'}, at `{lines[-1]}`"
            if what not in self.listed:
                self.listed.add(what)
                print(f"NONFINITE after {max(self.updates.values(), default=0)} updates: {what}")
        return result


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    with Lister(sys.argv[0]) as lister:
        register_optimizer_step_post_hook(lambda own, *_: lister.updates.update([id(own)]))
        runpy.run_path(sys.argv[0], run_name="__main__")
