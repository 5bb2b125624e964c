"""Values made by an op whose inside torch does not show: a custom op or kernel, or a CUDA graph."""

from __future__ import annotations

from nandiag import words
from nandiag.causes.scene import Explanation
from nandiag.diagnosis import Event

CUSTOM_KERNEL = "custom_kernel"
GRAPH_REPLAY = "CUDAGraph.replay"


def explain_kernel(event: Event) -> Explanation:
    kind = words.kind(event.kind)
    if event.op == GRAPH_REPLAY:
        return Explanation(
            "inside_cuda_graph",
            f"The {kind} was made during the replay of a CUDA graph, whose ops can't be checked.",
            "Run the same step without the graph, under `nandiag run`, to get the op.",
        )
    return Explanation(
        CUSTOM_KERNEL,
        f"The result of {event.op} held {kind}. Torch does not show what happens inside it: its "
        "code computed that value, or left that memory unwritten.",
        "Compare it with a plain PyTorch version on the same input, and check that it writes "
        "every element of its result.",
    )
