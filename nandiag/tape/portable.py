"""Equivalents, for any device, of the ops that only one device has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
Arguments = dict[str, Any]  # By their names in the schema.
Run = Callable[[Arguments], Any]


@dataclass(frozen=True)
class Equivalent:
    name: str
    run: Run  # Returns the op's leading results; its workspaces are left as zeros.


EQUIVALENTS: dict[str, Equivalent] = {}


def _equivalent(name: str, *ops: str) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        EQUIVALENTS.update(dict.fromkeys(ops, Equivalent(name, run)))
        return run

    return register


def _gradients(forward: Callable[..., Any], inputs: list[Tensor], upstream: list[Any]) -> Any:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    pairs = [(out, grad) for out, grad in zip(forward(*leaves), upstream) if grad is not None]
    return torch.autograd.grad([o for o, _ in pairs], leaves, [g for _, g in pairs])


@_equivalent("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(a: Arguments) -> Any:
    return aten.native_batch_norm(*(a[name] for name in list(a)[:8]))


@_equivalent(
    "native_batch_norm_backward", "cudnn_batch_norm_backward", "miopen_batch_norm_backward"
)
def _batch_norm_backward(a: Arguments) -> Any:
    statistics = a["running_mean"], a["running_var"], a["save_mean"], a["save_var"]
    return aten.native_batch_norm_backward(
        a["grad_output"], a["input"], a["weight"], *statistics, True, a["epsilon"], [True] * 3
    )


_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "efficient_attention", "cudnn_attention")
] + ["_scaled_dot_product_flash_attention_for_cpu"]


def _attend(a: Arguments, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    mask = a.get("attn_bias", a.get("attn_mask"))
    grouped = query.size(-3) != key.size(-3)
    options = {"is_causal": a["is_causal"], "scale": a["scale"], "enable_gqa": grouped}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return [F.scaled_dot_product_attention(query, key, value, mask, **options)]


@_equivalent("plain attention, without dropout", *_ATTENTION)
def _attention(a: Arguments) -> Any:
    return _attend(a, a["query"], a["key"], a["value"])


@_equivalent("plain attention's backward", *(f"{op}_backward" for op in _ATTENTION))
def _attention_backward(a: Arguments) -> Any:
    upstream = [a.get("grad_out", a.get("grad_out_"))]
    return _gradients(lambda *qkv: _attend(a, *qkv), [a["query"], a["key"], a["value"]], upstream)


def _recur(a: Arguments, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> Any:
    cell = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[a["mode"]]
    hidden: Any = state if len(state) == 2 else state[0]
    shared = (weights, a["weight_stride0"] >= 4, a["num_layers"], 0.0, True, a["bidirectional"])
    if a["batch_sizes"]:
        return cell(x, torch.tensor(a["batch_sizes"]), hidden, *shared)
    return cell(x, hidden, *shared, a["batch_first"])


def _state(a: Arguments) -> list[Tensor]:
    return [a["hx"]] if a["cx"] is None else [a["hx"], a["cx"]]


@_equivalent("the plain recurrent layer, without dropout", "_cudnn_rnn", "miopen_rnn")
def _rnn(a: Arguments) -> Any:
    return _recur(a, a["input"], _state(a), a["weight"])


@_equivalent("the plain recurrent layer's backward", "_cudnn_rnn_backward", "miopen_rnn_backward")
def _rnn_backward(a: Arguments) -> Any:
    count = len(_state(a))
    found = _gradients(
        lambda x, *rest: _recur(a, x, list(rest[:count]), list(rest[count:])),
        [a["input"], *_state(a), *a["weight"]],
        [a["grad_output"], a["grad_hy"], a["grad_cy"]],
    )
    return *found[: 1 + count], *[None] * (2 - count), *found[1 + count :]


@_equivalent("its arithmetic", "_thnn_fused_lstm_cell")
def _lstm_cell(a: Arguments) -> Any:
    biases = (a[name] for name in ("input_bias", "hidden_bias") if a[name] is not None)
    gates = sum(biases, a["input_gates"] + a["hidden_gates"]).chunk(4, 1)
    into, forget, new, out = (
        gates[0].sigmoid(),
        gates[1].sigmoid(),
        gates[2].tanh(),
        gates[3].sigmoid(),
    )
    cell = forget * a["cx"] + into * new
    return out * cell.tanh(), cell, torch.cat([into, forget, new, out], 1)


@_equivalent("its arithmetic", "_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(a: Arguments) -> Any:
    into, forget, new, out = a["workspace"].chunk(4, 1)
    squashed = a["cy"].tanh()
    hidden, cell = (torch.zeros_like(out) if a[n] is None else a[n] for n in ("grad_hy", "grad_cy"))
    cell = cell + hidden * out * (1 - squashed.square())
    parts = (
        cell * new * into * (1 - into),
        cell * a["cx"] * forget * (1 - forget),
        cell * into * (1 - new.square()),
        hidden * squashed * out * (1 - out),
    )
    gates = torch.cat(parts, 1)
    return gates, cell * forget, gates.sum(0)


@_equivalent("a cast and the plain op", "_softmax")
def _softmax_to_float(a: Arguments) -> Any:
    return a["self"].float().softmax(a["dim"])


@_equivalent("a cast and the plain op", "_log_softmax")
def _log_softmax_to_float(a: Arguments) -> Any:
    return a["self"].float().log_softmax(a["dim"])


@_equivalent("_ctc_loss", "_cudnn_ctc_loss")
def _ctc(a: Arguments) -> Any:
    def loss(log_probs: Tensor) -> list[Tensor]:
        lengths = a["input_lengths"], a["target_lengths"]
        return [F.ctc_loss(log_probs, a["targets"], *lengths, a["blank"], "none")]

    (value,) = loss(a["log_probs"])
    return value, *_gradients(loss, [a["log_probs"]], [torch.ones_like(value)])


@_equivalent("grid_sampler_2d", "cudnn_grid_sampler")
def _grid_sampler(a: Arguments) -> Any:
    return aten.grid_sampler_2d(a["self"], a["grid"], 0, 0, True)


@_equivalent("grid_sampler_2d_backward", "cudnn_grid_sampler_backward")
def _grid_sampler_backward(a: Arguments) -> Any:
    return aten.grid_sampler_2d_backward(
        a["grad_output"], a["self"], a["grid"], 0, 0, True, [True, True]
    )


@_equivalent("its arithmetic", "_fused_rms_norm_backward")
def _rms_norm_backward(a: Arguments) -> Any:
    count = len(a["normalized_shape"])
    dims, scaled = tuple(range(-count, 0)), a["input"] * a["rstd"]
    upstream = a["grad_out"] if a["weight"] is None else a["grad_out"] * a["weight"]
    to_input = (upstream - scaled * (upstream * scaled).mean(dims, keepdim=True)) * a["rstd"]
    return to_input, (a["grad_out"] * scaled).reshape(-1, *a["normalized_shape"]).sum(0)
