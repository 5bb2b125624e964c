"""Small faulty scripts, each with the first suspect that it must get, or None for no suspect."""

from typing import NamedTuple


class Example(NamedTuple):
    setup: str
    body: str  # One step, up to its loss.
    kind: str | None
    steps: int = 60
    step: int | None = None
    line: str | None = None  # Text on the suspect's line.
    tensor: str | None = None
    says: str = ""  # In its reason or its remedy.

    @property
    def script(self):
        body = "".join(f"    {line.strip()}\n" for line in self.body.strip().splitlines())
        setup = "".join(f"{line.strip()}\n" for line in self.setup.strip().splitlines())
        update = "    opt.zero_grad(); loss.backward(); opt.step()\n"
        return f"{setup}for step in range({self.steps}):\n{body}{update}"


def mlp(optimizer="SGD(model.parameters(), 0.03, momentum=0.9)", middle=""):
    return f"""
        X = torch.randn(4096, 8); Y = X[:, :1] * X[:, 1:2] + X[:, 2:3]
        model = nn.Sequential(nn.Linear(8, 32), {middle} nn.ReLU(), nn.Linear(32, 1))
        opt = torch.optim.{optimizer}
    """


ADAM = "Adam(model.parameters(), 0.01)"
BATCH = "x, y = X[32 * step : 32 * step + 32], Y[32 * step : 32 * step + 32]\n"
MSE = BATCH + "loss = F.mse_loss(model(x), y)"
TWO_GROUPS = (
    "SGD([dict(params=model[0].parameters(), lr=1e-3), dict(params=model[2].parameters(), lr=4)])"
)

EXAMPLES = {
    "rate_jumps": Example(
        mlp(),
        f"opt.param_groups[0]['lr'] = 0.03 if step < 25 else 2.0\n{MSE}",
        "learning_rate",
        step=25,
    ),
    "rate_of_the_second_group": Example(
        mlp(TWO_GROUPS), MSE, "learning_rate", says="4 in group 1 of SGD"
    ),
    "rate_keeps_growing": Example(
        mlp(),
        f"opt.param_groups[0]['lr'] = 0.01 * 1.1**step\n{MSE}",
        "learning_rate",
        120,
        says="risen",
    ),
    "rate_ruins_the_first_update": Example(
        mlp("Adam(model.parameters(), 10.0)"),
        BATCH + "loss = (model(x).exp() + (-model(x)).exp()).mean()",
        "learning_rate",
        step=0,
    ),
    "rate_overflows_masked_attention": Example(
        mlp("Adam(model.parameters(), 1e20)")
        + "mask = torch.full((32, 32), -torch.inf).triu(1)[None, None]",
        BATCH + "h = model[0](x)[None, None]\n"
        "loss = F.scaled_dot_product_attention(h, h, h, mask).square().mean()",
        "learning_rate",
    ),
    "rate_beside_weights_of_many_sizes": Example(
        mlp("Adam(model.parameters(), 1e20)") + "W = torch.full((32, 1), 1e-4); W[3] = 0.4",
        BATCH + "loss = (model(x) * W).square().mean()",
        "learning_rate",
    ),
    "norm_never_in_training_mode": Example(
        mlp(middle="nn.BatchNorm1d(32),") + "X = 30 + X; model.eval()", MSE, "mode", step=0
    ),
    "wild_target_without_a_loader": Example(
        mlp() + "Y[32 * 20 + 3] = -9999", MSE, "data", step=20, says="-9999"
    ),
    "wild_target_that_is_indexed": Example(
        mlp() + "Y[32 * 20 + 3] = 9999",
        "rows = torch.arange(32) + 32 * step; x, y = X[rows], Y[rows]\n"
        "loss = (model(x) - y).square().mean()",
        "data",
        step=20,
    ),
    "wild_input_in_the_first_steps": Example(mlp() + "X[32 * 2, 1] = 999", MSE, "data", step=2),
    "inputs_in_another_unit": Example(mlp() + "X[32 * 30 :] *= 255", MSE, "data", step=30),
    "labels_of_minus_one": Example(
        mlp("SGD(model.parameters(), 0.5, momentum=0.9)"),
        BATCH + "loss = F.binary_cross_entropy_with_logits(model(x), y.sign())",
        "data",
        128,
        says="-1 to 1",
    ),
    "nll_of_logits": Example(
        mlp("SGD(model.parameters(), 0.5, momentum=0.9)"),
        BATCH + "out = model(x)\n"
        "loss = F.nll_loss(torch.cat([out, out / 2], 1), (y[:, 0] > 0).long())",
        "computation",
        128,
        line="nll_loss",
    ),
    "unused_code_decays_to_zero": Example(
        mlp(ADAM) + "model.register_buffer('usage', torch.ones(4))",
        BATCH + "model.usage.mul_(0.1).add_(torch.tensor([1.0, 1, 1, 0]))\n"
        "loss = (model(x) * (model.usage / model.usage)).square().mean()",
        "state",
        tensor="usage",
    ),
    "learnt_variance_goes_negative": Example(
        mlp(ADAM) + "model.variance = nn.Parameter(torch.tensor(0.105))\n"
        "opt.add_param_group(dict(params=[model.variance]))",
        MSE + " + model.variance.sqrt()",
        "state",
        tensor="variance",
    ),
    "loaded_scale_is_no_logarithm": Example(
        mlp(ADAM) + "model.log_scale = nn.Parameter(torch.tensor(100.0))",
        BATCH + "loss = F.mse_loss(model(x) * model.log_scale.exp(), y)",
        "state",
        tensor="log_scale",
    ),
    "one_weight_is_garbage": Example(
        mlp(ADAM) + "model[0].weight.data[3, 2] = 3e30", MSE, "state", tensor="0.weight"
    ),
    "product_of_probabilities": Example(
        mlp(ADAM),
        "each = model(X[: 8 * (step + 1)]).tanh().mul(0.1).sigmoid()\n"
        "likelihood = each.prod()\nloss = -likelihood.log() / len(each)",
        "precision",
        line="each.prod()",
    ),
    "sigmoid_rounds_to_one": Example(
        mlp(ADAM),
        BATCH + "p = (model(x).tanh() + step).sigmoid()\nloss = -(1 - p).log().mean()",
        "precision",
        line=".sigmoid()",
    ),
    "times_cast_to_bfloat16": Example(
        mlp(ADAM),
        BATCH + "t = torch.arange(33.0) + 32 * step\nt = t.bfloat16()\ngap = t[1:] - t[:-1]\n"
        "loss = F.mse_loss(model(x)[:, 0] / gap, y[:, 0])",
        "precision",
        line="t.bfloat16()",
    ),
    "distance_to_itself_rounds_below_zero": Example(
        mlp(ADAM),
        BATCH + "h = model[0](x); n = h.square().sum(1)\nd = n[:, None] + n - 2 * h @ h.T\n"
        "loss = d.sqrt().mean()",
        "precision",
        line="d = n",
        says="clamp is the cure",
    ),
    "variance_straight_from_a_layer": Example(
        mlp(ADAM),
        BATCH + "variance = model(x)\nloss = variance.log().mean()",
        "computation",
        line="variance = ",
        says="softplus",
    ),
    "recurrence_grows": Example(
        mlp(ADAM) + "W = torch.randn(8, 8)",
        BATCH + "h = x\nfor _ in range(4 + 12 * step): h = h @ W\n"
        "loss = F.mse_loss(model(h).tanh() + 0 * h.square().sum(), y)",
        "computation",
        line="h @ W",
    ),
    "temperature_annealed_too_far": Example(
        mlp(ADAM),
        BATCH + "scores = model(x).tanh()\nscaled = scores / 0.5**step\n"
        "loss = (scaled.exp() + (-scaled).exp()).log().mean()",
        "computation",
        line="scaled = ",
    ),
    "schedule_made_before_training": Example(
        mlp(ADAM) + "ramp = torch.linspace(0, 1, 60)\nnoise = 1.5 * ramp\nkept = 1 - noise",
        BATCH + "loss = F.mse_loss(model(x) * kept[step].sqrt(), y)",
        "computation",
        line="noise = 1.5",
    ),
    "mask_taken_as_a_value": Example(
        mlp(ADAM),
        BATCH
        + "hidden = model(x).masked_fill(x[:, :1] > (9 if step < 3 else -9), -1e30)\n"
        + "loss = hidden.amax(0).square().sum()",
        "computation",
        line="masked_fill",
        says="amax on line",
    ),
    "rounding_behind_a_backward_nan": Example(
        mlp(ADAM),
        BATCH
        + "p = (model(x).abs() * -1e-4).bfloat16().exp()\n"
        + "loss = F.logsigmoid(-torch.log1p(-p)).mean()",
        "precision",
        line="p = (",
    ),
    "weight_that_was_loaded_as_zero": Example(
        mlp(ADAM) + "model[0].bias.data[3] = 0",
        MSE + " + (1 / model[0].bias).sum()",
        "state",
        tensor="0.bias",
        says="initialised or loaded",
    ),
    "buffer_that_to_empty_left": Example(
        "torch.use_deterministic_algorithms(True)\n"
        + mlp(ADAM, "nn.BatchNorm1d(32, affine=False, device='meta').to_empty(device='cpu'),"),
        MSE,
        "state",
        tensor="1.running_mean",
        says="Compute the buffer 1.running_mean again",
    ),
    "warm_up_to_a_huge_rate": Example(
        mlp("SGD(model.parameters(), 60.0, momentum=0.9)")
        + "ramp = torch.optim.lr_scheduler.LinearLR(opt, 0.02, total_iters=50)",
        f"if step: ramp.step()\n{MSE}",
        "learning_rate",
        says="Lower the configured rate from 60 to",
    ),
    "outlier_just_before_a_zero_in_the_data": Example(
        mlp(ADAM) + "Y[32 * 29] = 5e4",
        MSE + " * (weight := torch.tensor(float(step != 30))) / weight",
        None,
    ),
    "warm_up_and_a_blank_row": Example(
        mlp(ADAM) + "X[32 * 4] = 0",
        "opt.param_groups[0]['lr'] = 1e-8 + 1e-3 * step\n"
        + BATCH
        + "loss = F.mse_loss(model(x / x.norm(dim=1, keepdim=True)), y)",
        None,
    ),
    "restart_that_did_no_harm": Example(
        mlp(ADAM),
        "opt.param_groups[0]['lr'] = 1e-4 if step < 20 else 1e-2\n"
        + MSE
        + " + (model(x) * 0 + (step != 22)).log().mean()",
        None,
    ),
    "norm_frozen_on_purpose_midway": Example(
        mlp(middle="nn.BatchNorm1d(32),"),
        "if step == 20: model[1].eval().requires_grad_(False)\n" + MSE + " + x[: 21 - step].mean()",
        None,
    ),
    "outlier_that_was_survived": Example(
        mlp(ADAM) + "Y[32 * 5] = 999",
        MSE + " + torch.tensor(100.0 * (step == 50)).exp()",
        None,
    ),
}
