"""CUDA's ways of failing and waiting, imitated on the CPU for scripts under test.

Each follows torch's source, and has a `gpu` twin in the tests that uses the real thing.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def around_each_wait(guard, setter=setattr):
    """Run every way of getting a value out of a tensor inside `with guard():`."""

    def guarded(method):
        def wait(tensor, *args, **kwargs):
            with guard():
                return method(tensor, *args, **kwargs)

        return wait

    for name in ("tolist", "item", "cpu", "__bool__", "__float__"):
        setter(torch.Tensor, name, guarded(getattr(torch.Tensor, name)))


class Graph(TorchDispatchMode):
    """Like `torch.cuda.CUDAGraph`: a replay writes the captured tensors, unseen by any mode."""

    capturing = False

    def __init__(self):
        super().__init__()
        self._ops, self._overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C._DisableTorchDispatch():
            for declared, value in zip(op._schema.arguments, args):
                if declared.alias_info and declared.alias_info.is_write:
                    self._overwritten += [(t, t.clone()) for t in tree_leaves(value)]
        result = op(*args, **kwargs)
        if op.namespace == "aten" and not op.is_view:
            self._ops.append((op, args, kwargs, result))
        return result

    def capture_begin(self):
        Graph.capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.capturing = False
        with unseen():  # A capture computes nothing.
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)

    def replay(self):
        with unseen():
            for op, args, kwargs, result in self._ops:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


@contextlib.contextmanager
def unseen():
    """What runs in here is like a C++ kernel's work."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def install_graphs(setter):
    @contextlib.contextmanager
    def capture(graph):
        graph.capture_begin()
        yield
        graph.capture_end()

    @contextlib.contextmanager
    def refuse_in_capture():
        if Graph.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        yield

    around_each_wait(refuse_in_capture, setter)
    setter(torch.cuda, "CUDAGraph", Graph)
    setter(torch.cuda, "graph", capture)
    setter(torch.cuda, "is_current_stream_capturing", lambda: Graph.capturing)


def padded_attention():
    """Give efficient attention CPU kernels that pad logsumexp with +Inf. Keep what this returns."""
    flash = aten._scaled_dot_product_flash_attention_for_cpu

    def forward(q, k, v, *_, **__):
        out, lse = flash(q, k, v)
        padded = F.pad(lse, (0, -q.size(2) % 32), value=torch.inf)
        return out, padded, torch.tensor(0), torch.tensor(0)

    def backward(gradient, q, k, v, bias, out, lse, *_, **__):
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *run(gradient, q, k, v, out, lse[..., : q.size(2)].contiguous(), 0.0, False), None

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
    return library


def stateful_lstm_dropout():
    """Send LSTM to a `_cudnn_rnn` that only drops out, from a state of its own. Keep the result."""
    state = torch.zeros(8, dtype=torch.uint8)

    def rnn(x, weights, stride, buffer, hx, cx, *rest):
        count = rest[-1]
        generator = torch.Generator().manual_seed(int(count[0]))
        count.add_(1)
        kept = torch.rand(x.shape, generator=generator) < 0.5
        return x * kept, hx.clone(), cx.clone(), count.clone(), x.new_empty(0)

    def lstm(x, hidden, weights, biased, layers, dropout, train, both_ways, batch_first):
        settings = 2, x.size(-1), 0, layers, batch_first, dropout, train, both_ways, []
        return aten._cudnn_rnn(x, weights, 4, None, *hidden, *settings, state)[:3]

    library = torch.library.Library("aten", "IMPL")
    library.impl("_cudnn_rnn", rnn, "CPU")
    library.impl("lstm.input", lstm, "AutogradCPU")
    return library
