"""Equivalents, for any device, of the ops that only one device has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nandiag.tape.ops import Op

aten = torch.ops.aten
Arguments = dict[str, Any]  # By their names in the schema.
Run = Callable[[Arguments], Any]


@dataclass(frozen=True)
class Equivalent:
    name: str
    run: Run  # Returns the op's leading results; its workspaces are left as zeros.
    preferred: bool = False  # The op itself would run on another device, but not alike.


EQUIVALENTS: dict[str, Equivalent] = {}


def _equivalent(name: str, *ops: str, preferred: bool = False) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        EQUIVALENTS.update(dict.fromkeys(ops, Equivalent(name, run, preferred)))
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


# The pieces of SyncBatchNorm. Its statistics are float32 beside a half input.


def _by_channel(a: Arguments, *names: str) -> list[Any]:
    """These arguments, shaped to broadcast against the input. No weight is 1, and no bias 0."""
    shape = [-1] + [1] * (a["input"].dim() - 2)
    return [int(name == "weight") if a[name] is None else a[name].view(shape) for name in names]


def _across_channel(a: Arguments) -> list[int]:
    return [0, *range(2, a["input"].dim())]


@_equivalent("its arithmetic", "batch_norm_stats")
def _statistics(a: Arguments) -> Any:
    variance, mean = torch.var_mean(_wide(a["input"]), _across_channel(a), correction=0)
    return mean, (variance + a["eps"]).rsqrt()


@_equivalent("its arithmetic", "batch_norm_gather_stats_with_counts")
def _gather_statistics(a: Arguments) -> Any:
    counts = _wide(a["counts"]).view(-1, 1)
    total = counts.sum()
    mean = (a["mean"] * counts).sum(0) / total
    squares = ((a["invstd"] ** -2 - a["eps"] + (a["mean"] - mean).square()) * counts).sum(0)
    for running, value in ((a["running_mean"], mean), (a["running_var"], squares / (total - 1))):
        if running is not None:
            running.mul_(1 - a["momentum"]).add_(value, alpha=a["momentum"])
    return mean, (squares / total + a["eps"]).rsqrt()


@_equivalent("its arithmetic", "batch_norm_elemt")
def _normalise(a: Arguments) -> Any:
    mean, invstd, weight, bias = _by_channel(a, "mean", "invstd", "weight", "bias")
    return (a["input"] - mean) * invstd * weight + bias


@_equivalent("its arithmetic", "batch_norm_backward_reduce")
def _reduce_gradient(a: Arguments) -> Any:
    upstream, dims = _wide(a["grad_out"]), _across_channel(a)
    centred = (upstream * (a["input"] - _by_channel(a, "mean")[0])).sum(dims)
    return upstream.sum(dims), centred, centred * a["invstd"], upstream.sum(dims)


@_equivalent("its arithmetic", "batch_norm_backward_elemt")
def _normalise_backward(a: Arguments) -> Any:
    names = "mean", "invstd", "weight", "sum_dy", "sum_dy_xmu"
    mean, invstd, weight, plain, centred = _by_channel(a, *names)
    shared = (plain + (a["input"] - mean) * invstd.square() * centred) / a["count"].sum()
    return (a["grad_out"] - shared) * invstd * weight


# Each fused attention op, with the name of its SDPBackend.
_ATTENTION = {
    "_scaled_dot_product_flash_attention": "FLASH_ATTENTION",
    "_scaled_dot_product_flash_attention_for_cpu": "FLASH_ATTENTION",
    "_scaled_dot_product_efficient_attention": "EFFICIENT_ATTENTION",
    "_scaled_dot_product_cudnn_attention": "CUDNN_ATTENTION",
}


def attention_backend(op: Op) -> str | None:
    """The name of the SDPBackend that this op is the forward or backward kernel of."""
    return _ATTENTION.get(op.traits.base.removesuffix("_backward"))


def _attend(a: Arguments, backend: SDPBackend, *operands: Tensor) -> list[Tensor]:
    query, key, value, *bias = operands
    mask = bias[0] if bias else a.get("attn_bias", a.get("attn_mask"))
    grouped = query.size(-3) != key.size(-3)
    options = {"is_causal": a["is_causal"], "scale": a["scale"], "enable_gqa": grouped}
    if backend == SDPBackend.MATH:  # Its own op needs no switch that other threads would see.
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
        return [aten._scaled_dot_product_attention_math(query, key, value, mask, **options)[0]]
    with sdpa_kernel(backend):
        return [F.scaled_dot_product_attention(query, key, value, mask, **options)]


def attention(a: Arguments, backend: SDPBackend = SDPBackend.MATH) -> Any:
    """A fused attention op's result from this backend, without dropout."""
    return _attend(a, backend, a["query"], a["key"], a["value"])


def attention_backward(a: Arguments, backend: SDPBackend = SDPBackend.MATH) -> Any:
    """The same for its backward op."""
    upstream = [a.get("grad_out", a.get("grad_out_"))]
    inputs = [a["query"], a["key"], a["value"]]
    if "grad_input_mask" in a and a["grad_input_mask"][3]:  # A learned bias, as in T5.
        inputs.append(a["attn_bias"])
    return _gradients(lambda *tensors: _attend(a, backend, *tensors), inputs, upstream)


_MPS_ATTENTION = "_scaled_dot_product_attention_math_for_mps"
_equivalent("plain attention, without dropout", *_ATTENTION, _MPS_ATTENTION)(attention)
_equivalent("plain attention's backward", *(f"{op}_backward" for op in _ATTENTION))(
    attention_backward
)


def _recur(a: Arguments, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> Any:
    cell = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[a["mode"]]
    hidden: Any = state if len(state) == 2 else state[0]
    biased = a["weight_stride0"] >= 4  # Two matrices a layer, two biases, and maybe a projection.
    shared = (weights, biased, a["num_layers"], 0.0, True, a["bidirectional"])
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


@_equivalent("nothing: only cuDNN reads that state", "_cudnn_init_dropout_state")
def _dropout_state(a: Arguments) -> Any:
    return None


@_equivalent("its arithmetic", "_thnn_fused_gru_cell")
def _gru_cell(a: Arguments) -> Any:
    given, hidden = (
        (a[f"{side}_gates"] + (0 if a[f"{side}_bias"] is None else a[f"{side}_bias"])).chunk(3, 1)
        for side in ("input", "hidden")
    )
    reset, keep = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    new = (given[2] + reset * hidden[2]).tanh()
    return new + keep * (a["hx"] - new), torch.cat([reset, keep, new, a["hx"], hidden[2]], 1)


@_equivalent("its arithmetic", "_thnn_fused_gru_cell_backward")
def _gru_cell_backward(a: Arguments) -> Any:
    reset, keep, new, before, hidden = a["workspace"].chunk(5, 1)
    to_new = a["grad_hy"] * (1 - keep) * (1 - new.square())
    to_reset = to_new * hidden * reset * (1 - reset)
    to_keep = a["grad_hy"] * (before - new) * keep * (1 - keep)
    gates = [torch.cat([to_reset, to_keep, last], 1) for last in (to_new, to_new * reset)]
    return *gates, a["grad_hy"] * keep, *(part.sum(0) for part in gates)


@_equivalent("its arithmetic", "_thnn_fused_lstm_cell")
def _lstm_cell(a: Arguments) -> Any:
    biases = (a[name] for name in ("input_bias", "hidden_bias") if a[name] is not None)
    gates = sum(biases, a["input_gates"] + a["hidden_gates"]).chunk(4, 1)
    into, forget = gates[0].sigmoid(), gates[1].sigmoid()
    new, out = gates[2].tanh(), gates[3].sigmoid()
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


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@_equivalent("a cast and the plain op", "_softmax")
def _softmax_to_float(a: Arguments) -> Any:
    return _wide(a["self"]).softmax(a["dim"])


@_equivalent("a cast and the plain op", "_log_softmax")
def _log_softmax_to_float(a: Arguments) -> Any:
    return _wide(a["self"]).log_softmax(a["dim"])


@_equivalent("the plain op and a cast", "_softmax_backward_data")
def _softmax_backward_to_half(a: Arguments) -> Any:
    return _softmax_backward(aten._softmax_backward_data, a)


@_equivalent("the plain op and a cast", "_log_softmax_backward_data")
def _log_softmax_backward_to_half(a: Arguments) -> Any:
    return _softmax_backward(aten._log_softmax_backward_data, a)


def _softmax_backward(op: Any, a: Arguments) -> Any:
    output = a["output"]
    return op(a["grad_output"], output, a["dim"], output.dtype).to(a["input_dtype"])


@_equivalent(
    "convolution",
    *("cudnn_convolution", "cudnn_convolution_transpose", "_conv_depthwise2d"),
    *("miopen_convolution", "miopen_convolution_transpose", "miopen_depthwise_convolution"),
    *("_mps_convolution", "_mps_convolution_transpose"),
)
def _convolution(a: Arguments) -> Any:
    operands = a["self"], a["weight"], a.get("bias"), a["stride"], a["padding"], a["dilation"]
    groups = a.get("groups", a["self"].size(1))
    return aten.convolution(*operands, "output_padding" in a, a.get("output_padding", [0]), groups)


@_equivalent("convolution and relu", "cudnn_convolution_relu", "cudnn_convolution_add_relu")
def _convolution_relu(a: Arguments) -> Any:
    result = _convolution(a)
    if "z" in a:
        result = result + a["z"] * (1 if a["alpha"] is None else a["alpha"])
    return result.relu()


@_equivalent("affine_grid_generator", "cudnn_affine_grid_generator")
def _affine_grid(a: Arguments) -> Any:
    return aten.affine_grid_generator(a["theta"], [a[name] for name in "NCHW"], True)


@_equivalent("affine_grid_generator_backward", "cudnn_affine_grid_generator_backward")
def _affine_grid_backward(a: Arguments) -> Any:
    return aten.affine_grid_generator_backward(a["grad"], [a[name] for name in "NCHW"], True)


@_equivalent("itself, with the bag of each index worked out", "_embedding_bag", preferred=True)
def _embedding_bag(a: Arguments) -> Any:
    """Add the bag of each index, which the CPU leaves out and another device's backward needs."""
    output, _, *rest = aten._embedding_bag(*a.values())
    positions = torch.arange(len(a["indices"]), device=output.device)
    return output, torch.bucketize(positions, a["offsets"], right=True) - 1, *rest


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


@_equivalent("its arithmetic", "_fused_rms_norm", preferred=True)
def _rms_norm(a: Arguments) -> Any:
    x, dims = _wide(a["input"]), tuple(range(-len(a["normalized_shape"]), 0))
    eps = torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"]
    rstd = (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return x * rstd * (1 if a["weight"] is None else a["weight"]), rstd


@_equivalent("its arithmetic", "_fused_rms_norm_backward")
def _rms_norm_backward(a: Arguments) -> Any:
    count = len(a["normalized_shape"])
    dims, scaled = tuple(range(-count, 0)), a["input"] * a["rstd"]
    upstream = a["grad_out"] if a["weight"] is None else a["grad_out"] * a["weight"]
    to_input = (upstream - scaled * (upstream * scaled).mean(dims, keepdim=True)) * a["rstd"]
    return to_input, (a["grad_out"] * scaled).reshape(-1, *a["normalized_shape"]).sum(0)


# MPS has kernels of its own for functions that other devices build from smaller ops.


@_equivalent("the gradients of linear", "linear_backward")
def _linear_backward(a: Arguments) -> Any:
    upstream, x, weight = a["grad_output"], a["self"], a["weight"]
    rows = upstream.reshape(-1, upstream.size(-1))
    return upstream @ weight, rows.T @ x.reshape(-1, x.size(-1)), rows.sum(0)


@_equivalent("the plain op's backward", "max_pool2d_backward")
def _max_pool_backward(a: Arguments) -> Any:
    settings = [a[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    return _gradients(lambda x: [torch.max_pool2d(x, *settings)], [a["self"]], [a["grad_output"]])


@_equivalent(
    "convolution_backward", "mps_convolution_backward", "mps_convolution_transpose_backward"
)
def _mps_convolution_backward(a: Arguments) -> Any:
    operands = a["grad_output"], a["self"], a["weight"], [a["grad_output"].size(1)]
    settings = a["stride"], a["padding"], a["dilation"], "output_padding" in a
    rest = a.get("output_padding", [0]), a["groups"], [True] * 3
    return aten.convolution_backward(*operands, *settings, *rest)


def _mps_recur(a: Arguments, x: Tensor, *tensors: Tensor) -> Any:
    settings = a["has_biases"], a["num_layers"], 0.0, True, a["bidirectional"], a["batch_first"]
    return torch.lstm(x, tensors[:2], tensors[2:], *settings)


@_equivalent("the plain recurrent layer, without dropout", "_lstm_mps")
def _mps_lstm(a: Arguments) -> Any:
    return _mps_recur(a, a["input"], *a["hx"], *a["params"])


@_equivalent("the plain recurrent layer's backward", "lstm_mps_backward")
def _mps_lstm_backward(a: Arguments) -> Any:
    return _gradients(
        lambda *tensors: _mps_recur(a, *tensors),
        [a["input"], *a["hx"], *a["params"]],
        [a["grad_y"], a["grad_hy"], a["grad_cy"]],
    )
