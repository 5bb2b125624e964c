"""A GPU's ops, with their real schemas, give on the CPU what the CPU's own kernels give."""

import pytest
import torch
import torch.nn.functional as F
from tape_building import Builder
from torch import nn
from torch.testing import assert_close

from nandiag.compat import schemas
from nandiag.engine import replaying

BYTES = torch.zeros(24, dtype=torch.uint8)  # A workspace.
SEED = torch.zeros((), dtype=torch.int64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*size):
    return torch.randn(size, requires_grad=True)


def gradients(outputs, inputs):
    upstream = [torch.randn_like(output) for output in outputs]
    return upstream, list(torch.autograd.grad(outputs, inputs, upstream))


def needs(name):
    if schemas.lookup(f"aten.{name}.default") is None:
        pytest.skip(f"this torch has no {name}")


def agree(tape, views, expected, **tolerance):
    tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}
    assert_close(tape.values(*views), list(expected), **tolerance)


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_batch_norm(library):
    x, weight, bias, mean, variance = randn(4, 3, 2, 2), randn(3), randn(3), *torch.rand(2, 3)
    tape, cudnn = Builder(), library == "cudnn"
    running = tape.leaf(mean), tape.leaf(variance)
    y = F.batch_norm(x, mean, variance, weight, bias, True, 0.3, 0.01)
    (upstream,), grads = gradients([y], [x, weight, bias])
    args = x, weight, bias, *running, True, 0.3, 0.01
    out, *saved = tape.op(f"{library}_batch_norm", *args, like=[y, mean, mean, BYTES][: 3 + cudnn])
    args = x, upstream, weight, *running, *saved[:2], 0.01, *saved[2:]
    back = tape.op(f"{library}_batch_norm_backward", *args, like=grads)
    agree(tape, [out, *running, *back], [y, mean, variance, *grads])


def test_sync_batch_norm_over_two_ranks():
    x, weight, bias, mean, variance = randn(5, 3, 2), randn(3), randn(3), *torch.rand(2, 3)
    tape, parts, pair = Builder(), [x[:2], x[2:]], [mean, mean]
    running = tape.leaf(mean), tape.leaf(variance)
    y = F.batch_norm(x, mean, variance, weight, bias, True, 0.3, 0.01)
    (upstream,), (to_x, *to_affine) = gradients([y], [x, weight, bias])
    local = [tape.op("batch_norm_stats", part, 0.01, like=pair) for part in parts]
    joined = [tape.op("stack", list(own), like=[torch.stack(pair)])[0] for own in zip(*local)]
    args = parts[0], *joined, *running, 0.3, 0.01, torch.tensor([4.0, 6.0])
    shared = tape.op("batch_norm_gather_stats_with_counts", *args, like=pair)
    out = tape.op("batch_norm_elemt", parts[0], weight, bias, *shared, 0.01, like=[y[:2]])
    args = upstream, x, *shared, weight, True, True, True
    sums = tape.op("batch_norm_backward_reduce", *args, like=pair * 2)
    args = upstream[:2], parts[0], *shared, weight, *sums[:2], torch.tensor([4, 6]).int()
    back = tape.op("batch_norm_backward_elemt", *args, like=[y[:2]])
    agree(tape, [*out, *running, *back, *sums[2:]], [y[:2], mean, variance, to_x[:2], *to_affine])


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention(kernel):
    heads = 2 if kernel == "flash" else 4  # Grouped queries.
    q, k, v, bias = (
        randn(2, 4, 5, 8),
        randn(2, heads, 5, 8),
        randn(2, heads, 5, 8),
        randn(2, 4, 5, 5),
    )
    mask = torch.full((5, 5), -torch.inf).triu(1) if kernel == "flash" else bias
    keys, values = (tensor.repeat_interleave(4 // heads, 1) for tensor in (k, v))
    y = (q @ keys.mT * 0.2 + mask).softmax(-1) @ values
    (upstream,), grads = gradients([y], [q, k, v, bias][: 3 + (kernel == "efficient")])
    tape, name, lse = Builder(), f"_scaled_dot_product_{kernel}_attention", y[..., 0]
    args = (0.0, True) if kernel == "flash" else (bias, True, 0.0, False)
    out, lse = tape.op(name, q, k, v, *args, scale=0.2, like=[y, lse])
    args = {
        "flash": (out, lse, None, None, 5, 5, 0.0, True, SEED, SEED),
        "efficient": (bias, out, lse, SEED, SEED, 0.0, [True] * 4, False),
        "cudnn": (out, lse, SEED, SEED, bias, None, None, 5, 5, 0.0, False),
    }[kernel]
    back = tape.op(f"{name}_backward", upstream, q, k, v, *args, scale=0.2, like=grads)
    agree(tape, [out, *back], [y, *grads])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", ["_cudnn_rnn", "miopen_rnn"])
@pytest.mark.parametrize(
    ("mode", "kind", "options", "packed"),
    [
        (0, nn.RNN, {"nonlinearity": "relu", "bias": False}, False),
        (1, nn.RNN, {"batch_first": True}, False),
        (2, nn.LSTM, {"bidirectional": True, "num_layers": 2}, True),
        (2, nn.LSTM, {"proj_size": 2, "bias": False}, False),
        (3, nn.GRU, {"num_layers": 2}, False),
    ],
)
def test_recurrent_layers(name, mode, kind, options, packed):
    layer, cudnn, lstm = kind(3, 4, **options), name == "_cudnn_rnn", kind is nn.LSTM
    depth, sizes = len(layer.all_weights), [2, 2, 1] if packed else []
    x = randn(5, 3) if packed else randn(2, 2, 3)
    state = [randn(depth, 2, layer.proj_size or 4), randn(depth, 2, 4)][: 1 + lstm]
    given = nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)) if packed else x
    y, after = layer(given, state if lstm else state[0])
    outputs = [y.data if packed else y, *(after if lstm else [after])]
    weights, absent = list(layer.parameters()), [] if lstm else [None]
    upstream, grads = gradients(outputs, [x, *state, *weights])
    tape = Builder()
    (noise,) = tape.op("_cudnn_init_dropout_state", 0.5, True, 1, dtype=torch.uint8, like=[BYTES])
    head = x, weights, len(layer.all_weights[0])
    tail = (mode, 4, *[layer.proj_size] * cudnn, layer.num_layers, layer.batch_first, 0.0, True)
    tail = *tail, layer.bidirectional, sizes, noise
    like = [*outputs, *absent, BYTES, torch.zeros(7)]
    *out, reserve, flat = tape.op(name, *head, *[None] * cudnn, *state, *absent, *tail, like=like)
    args = *head, flat, *state, *absent, out[0], *upstream, *absent, *tail, reserve, [True] * 4
    like = [*grads[: 2 + lstm], *absent, *grads[2 + lstm :]]
    back = tape.op(f"{name}_backward", *args, like=like)
    agree(tape, list(filter(None, out + back)), outputs + grads)


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_fused_cells(kind, biased):
    lstm = kind == "lstm"
    cell, x, h, c = (
        (nn.LSTMCell if lstm else nn.GRUCell)(3, 4, biased),
        *map(randn, [2] * 3, [3, 4, 4]),
    )
    outputs = list(cell(x, (h, c))) if lstm else [cell(x, h)]
    biases = [cell.bias_ih, cell.bias_hh] if biased else []
    upstream, grads = gradients(outputs, [x, h, *biases, *[c] * lstm])
    tape, gates = Builder(), (x @ cell.weight_ih.T, h @ cell.weight_hh.T)
    args, like = (*gates, c if lstm else h, *biases), [*outputs, torch.zeros(2, 16 if lstm else 20)]
    *out, workspace = tape.op(f"_thnn_fused_{kind}_cell", *args, like=like)
    if lstm:
        args, like = (*upstream, c, out[1], workspace, biased), [gates[0], c, *biases[:1]]
        first, carried, *rest = tape.op("_thnn_fused_lstm_cell_backward_impl", *args, like=like)
        to_h = tape.op("mm", first, cell.weight_hh, like=[h])
        rest = [*rest, *rest, carried]
    else:
        args, like = (*upstream, workspace, biased), [*gates, h, *biases]
        first, second, direct, *rest = tape.op("_thnn_fused_gru_cell_backward", *args, like=like)
        to_h = tape.op("addmm", direct, second, cell.weight_hh, like=[h])
    to_x = tape.op("mm", first, cell.weight_ih, like=[x])
    agree(tape, out + to_x + to_h + rest, outputs + grads)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_from_half_to_float_and_back(name):
    x, tape = randn(3, 5).half(), Builder()
    y = getattr(x.float(), name)(1)
    (upstream,), grads = gradients([y], [x])
    out = tape.op(f"_{name}", x, 1, True, like=[y])
    back = tape.op(f"_{name}_backward_data", upstream, *out, 1, torch.float16, like=grads)
    agree(tape, out + back, [y, *grads])
    assert not any("float32" in note for note in tape.notes)


def test_layer_norm_with_float_statistics_beside_half_values():
    x, weight, bias = (tensor.half() for tensor in (randn(3, 5), randn(5), randn(5)))
    y, tape = F.layer_norm(x.float(), [5], weight.float(), bias.float()).half(), Builder()
    (upstream,), grads = gradients([y], [x, weight, bias])
    like = [y, *torch.zeros(2, 3, 1)]
    out, *saved = tape.op("native_layer_norm", x, [5], weight, bias, 1e-5, like=like)
    args = upstream, x, [5], *saved, weight, bias, [True] * 3
    back = tape.op("native_layer_norm_backward", *args, like=grads)
    agree(tape, [out, *back], [y, *grads], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("weighted", [True, False])
def test_rms_norm(weighted):
    needs("_fused_rms_norm_backward")
    x, weight, tape = randn(3, 2, 5), randn(2, 5) if weighted else None, Builder()
    y = F.rms_norm(x, [2, 5], weight, 0.1)
    (upstream,), grads = gradients([y], [x, weight][: 1 + weighted])
    out, rstd = tape.op("_fused_rms_norm", x, [2, 5], weight, 0.1, like=[y, torch.zeros(3, 1, 1)])
    args = upstream, x, [2, 5], rstd, weight, [True, weighted]
    agree(tape, [out, *tape.op("_fused_rms_norm_backward", *args, like=grads)], [y, *grads])


def test_ctc_loss():
    log_probs, targets = randn(6, 2, 4).log_softmax(2), torch.tensor([1, 2, 3, 1, 1]).int()
    loss, tape = F.ctc_loss(log_probs, targets, [6, 6], [3, 2], reduction="none"), Builder()
    expected = [loss, *torch.autograd.grad(loss.sum(), log_probs)]
    args = log_probs, targets, [6, 6], [3, 2], 0, True, False
    agree(tape, tape.op("_cudnn_ctc_loss", *args, like=expected), expected)


def test_spatial_transformer():
    x, theta, tape = randn(2, 3, 4, 5), randn(2, 2, 3), Builder()
    grid = F.affine_grid(theta, x.shape, align_corners=True)
    y = F.grid_sample(x, grid, align_corners=True)
    (upstream,), grads = gradients([y], [x, theta])
    points = tape.op("cudnn_affine_grid_generator", theta, *x.shape, like=[grid])
    out = tape.op("cudnn_grid_sampler", x, *points, like=[y])
    to_x, to_grid = tape.op("cudnn_grid_sampler_backward", x, *points, upstream, like=[x, grid])
    to_theta = tape.op("cudnn_affine_grid_generator_backward", to_grid, *x.shape, like=[theta])
    agree(tape, [*out, to_x, *to_theta], [y, *grads])


def test_convolutions():
    x, w, b, thin = randn(2, 4, 7, 7), randn(4, 2, 3, 3), randn(4), randn(4, 1, 3, 3)
    stride, padding, dilation, extra, z = [2, 2], [1, 0], [1, 2], [1, 0], randn(2, 4, 4, 2)
    usual, flipped = (stride, padding, dilation), (padding, stride, dilation)
    y, deep = F.conv2d(x, w, b, *usual, 2), F.conv2d(x, thin, b, *usual, 4)
    up = F.conv_transpose2d(x, w, None, stride, padding, extra, 2, dilation)
    upwards = padding, extra, stride, dilation, 2, False, False
    calls = [
        ("cudnn_convolution", (w, *flipped, 2, False, False, True), y - b.view(4, 1, 1)),
        ("cudnn_convolution_transpose", (w, *upwards, True), up),
        ("cudnn_convolution_relu", (w, b, *usual, 2), y.relu()),
        ("cudnn_convolution_add_relu", (w, z, 3, b, *usual, 2), (y + 3 * z).relu()),
        ("_conv_depthwise2d", (thin, [3, 3], b, *usual), deep),
        ("miopen_convolution", (w, b, *flipped, 2, False, False), y),
        ("miopen_convolution_transpose", (w, None, *upwards), up),
        ("miopen_depthwise_convolution", (thin, b, *flipped, 4, False, False), deep),
    ]
    tape = Builder()
    views = [tape.op(name, x, *args, like=[expected])[0] for name, args, expected in calls]
    agree(tape, views, [expected for *_, expected in calls])


def test_mps_convolutions():
    x, w, b = randn(2, 4, 7, 7), randn(4, 2, 3, 3), randn(4)
    stride, padding, dilation, extra = [2, 2], [1, 0], [1, 2], [1, 0]
    y = F.conv2d(x, w, b, stride, padding, dilation, 2)
    up = F.conv_transpose2d(x, w, None, stride, padding, extra, 2, dilation)
    (to_y,), grads = gradients([y], [x, w, b])
    (to_up,), up_grads = gradients([up], [x, w])
    tape, usual, upwards = Builder("mps:0"), (padding, stride, dilation, 2), (padding, extra)
    upwards += (stride, dilation, 2)
    views = tape.op("_mps_convolution", x, w, b, *usual, like=[y])
    views += tape.op("mps_convolution_backward", x, to_y, w, *usual, [True] * 3, like=grads)
    views += tape.op("_mps_convolution_transpose", x, w, *upwards, like=[up])
    name = "mps_convolution_transpose_backward"
    views += tape.op(name, x, to_up, w, *upwards, [True] * 2, like=up_grads)
    agree(tape, views, [y, *grads, up, *up_grads])


def test_mps_linear_pooling_and_attention():
    x, w, b = randn(2, 3, 4, 4), randn(5, 4), randn(5)
    (to_linear,), grads = gradients([F.linear(x, w, b)], [x, w, b])
    (to_pool,), pooled = gradients([F.max_pool2d(x, 2)], [x])
    mixed = (x @ x.mT * 0.3).softmax(-1) @ x
    tape = Builder("mps:0")
    views = tape.op("linear_backward", x, to_linear, w, [True] * 3, like=grads)
    views += tape.op("max_pool2d_backward", to_pool, x, [2, 2], like=pooled)
    name = "_scaled_dot_product_attention_math_for_mps"
    views += tape.op(name, x, x, x, scale=0.3, like=[mixed, x])[:1]
    agree(tape, views, [*grads, *pooled, mixed])


def test_mps_lstm():
    layer, x, state = nn.LSTM(3, 4, 2), randn(5, 2, 3), [randn(2, 2, 4), randn(2, 2, 4)]
    y, after = layer(x, state)
    weights, settings = list(layer.parameters()), (True, 2, 0.0, True, False, False)
    upstream, grads = gradients([y, *after], [x, *state, *weights])
    tape = Builder("mps:0")
    *out, z, cells, inner = tape.op(
        "_lstm_mps", x, state, weights, *settings, like=[y, *after, y, y, y]
    )
    args = *upstream, z, cells, x, inner, state, weights, *settings
    agree(tape, out + tape.op("lstm_mps_backward", *args, like=grads), [y, *after, *grads])


def test_a_format_1_tape_may_leave_out_that_cudnn_writes_its_dropout_state():
    layer, x, hidden, tape = nn.GRU(3, 4), randn(2, 2, 3), randn(1, 2, 4), Builder()
    args = x, list(layer.parameters()), 4, None, hidden, None, 3, 4, 0, 1, False, 0.5, True, False
    outputs = layer(x, hidden)
    views = tape.op("_cudnn_rnn", *args, [], BYTES, like=outputs)
    tape.tape.entries[-1].written = []
    agree(tape, views, outputs)


def test_embedding_bag():
    weight, indices, offsets = randn(6, 3), torch.tensor([1, 5, 2, 2, 0]), torch.tensor([0, 2, 2])
    y, tape = F.embedding_bag(indices, weight, offsets, mode="sum"), Builder()
    (upstream,), grads = gradients([y], [weight])
    like = [y, indices, offsets, offsets[:0]]
    out, *saved = tape.op("_embedding_bag", weight, indices, offsets, like=like)
    args = upstream, indices, offsets, *saved, 6, False, 0, False, None
    agree(tape, [out, *tape.op("_embedding_bag_backward", *args, like=grads)], [y, *grads])


def test_a_fault_from_a_gpu_is_replayed_here_and_says_what_was_replaced():
    x, tape = torch.tensor([[0.0, -200.0]]), Builder()
    (soft,) = tape.op("_softmax", x.half(), 1, True, like=[x])
    found = replaying.replay(tape.checkpoint(*tape.op("log", soft, like=[x])), "cpu", None)
    assert (found.fault.origin.op, found.fault.origin.reexecuted) == ("aten.log.default", True)
    assert "aten._softmax.default ran as a cast and the plain op." in found.notes


def test_staying_finite_with_other_random_numbers_proves_nothing():
    x, tape = torch.ones(64), Builder()
    views = [tape.op("native_dropout", x, 0.5, True, like=[x, x.bool()])[0] for _ in range(2)]
    assert not torch.equal(*tape.values(*views))
    found = replaying.replay(tape.checkpoint(*views), "cpu", None)
    assert found.verdict == "inconclusive" and "other random numbers" in found.message


@pytest.mark.parametrize("name", ["_cslt_compress", "an_op_of_a_later_torch"])
def test_an_op_that_cannot_run_is_inconclusive_and_named(name):
    x, tape = torch.ones(4, 4), Builder()
    found = replaying.replay(tape.checkpoint(*tape.op(name, x, like=[x])), "cpu", None)
    assert (found.verdict, found.replay.outcome) == ("inconclusive", "inconclusive")
    assert f"aten.{name}.default" in found.message
