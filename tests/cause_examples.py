"""One tiny faulty training step per explanation, each with its remedy applied."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.optim import SGD, Adam, AdamW

INF, NAN = math.inf, math.nan
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


class Model(nn.Module):
    def __init__(self, x, function):
        super().__init__()
        self.x, self.function = nn.Parameter(x), function

    def forward(self):
        return self.function(self.x)


@dataclass(frozen=True)
class Step:
    """Minimise the sum of `f(x)` once."""

    f: Callable
    x: Any
    dtype: torch.dtype = FLOAT
    optimizer: Callable = field(default=partial(SGD, lr=0.01))
    lr: float | None = None  # Set as a scheduler would, past the constructor's checks.
    clip: Callable | None = None  # Returning False skips the update.

    def prepare(self):
        torch.manual_seed(0)
        model = Model(tensor(self.x, dtype=self.dtype), self.f)
        optimizer = self.optimizer(model.parameters())
        if self.lr is not None:
            optimizer.param_groups[0]["lr"] = self.lr

        def run():
            model().float().sum().backward()
            if self.clip is None or self.clip(model.parameters()) is not False:
                optimizer.step()
            optimizer.zero_grad()

        return run


class Example:
    def __init__(self, cause, why, remedy, step, *, first_nan=False, **fix):
        self.cause, self.why, self.remedy, self.first_nan = cause, why, remedy, first_nan
        self.faulty, self.fixed = step, replace(step, **fix)


def masked(x, value=-INF):
    """Hide the last position of row 0, and all of row 1."""
    return x.masked_fill(tensor([[False, True], [True, True]])[: len(x)], value)


def entropy(logits):
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p)


def mean_over_labels(x, labels, least):
    count = (labels != -100).sum().clamp(min=least)
    return F.cross_entropy(x, labels, reduction="sum") / count


def ctc(x, **options):
    return F.ctc_loss(x.log_softmax(-1), tensor([[1, 1]]), [2], [2], **options)


def batch_norm(x, mean, variance, *, training):
    return F.batch_norm(x, mean, variance, training=training)


def empty(x):
    # Deterministic mode fills new memory with NaN, which otherwise is there only by chance.
    torch.use_deterministic_algorithms(True)
    try:
        return x * torch.empty(2)
    finally:
        torch.use_deterministic_algorithms(False)


def float8(x, scale):
    return x * (x.detach() * scale).to(torch.float8_e5m2).float()


def weight_norm(x):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    return torch.func.functional_call(
        layer, {"parametrizations.weight.original1": x}, tensor([1.0, 2])
    )


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)


def solve(x):
    return torch.linalg.solve_triangular(x, torch.ones(2, 1), upper=True)


def clip(parameters):
    nn.utils.clip_grad_norm_(parameters, 1.0)


def clip_or_skip(parameters):
    return bool(nn.utils.clip_grad_norm_(parameters, 1.0).isfinite())


EYE, ROW, ROWS = [[1.0, 0], [0, 1]], [[1.0, 2]], [[1.0, 2], [3, 4]]
IMPLEMENTATIONS = ({"foreach": False}, {"foreach": True}, {"fused": True})
IGNORED = tensor([-100, -100])

# fmt: off
DOMAINS = [
    Example("log_of_negative", "log(-2) at [1] is the log of a negative number; that came from sub",
            "x.clamp(min=1e-8)", Step(lambda x: (x - 3).log(), [4, 1]),
            f=lambda x: (x - 3).clamp(min=1e-8).log()),
    Example("log_of_negative", "log1p(-2) at [0]", "x.clamp(min=-1 + 1e-6)",
            Step(torch.log1p, [-2]), f=lambda x: x.clamp(min=-1 + 1e-6).log1p()),
    Example("log_of_negative", "the log of a negative number", "log_target=True",
            Step(lambda x: F.kl_div(x, x.log_softmax(0), reduction="sum"), [1, 2]),
            f=lambda x: F.kl_div(x, x.log_softmax(0), reduction="sum", log_target=True)),
    Example("log_of_zero", "log(0) at [1] is -Inf", "x.clamp(min=1e-4)",
            Step(torch.log, [1, 0], HALF), f=lambda x: x.clamp(min=1e-4).log()),
    Example("log_of_zero", "the argument came from softmax", "log_softmax",
            Step(lambda x: x.softmax(0).log(), [0, 200]), f=lambda x: x.log_softmax(0)),
    Example("log_of_zero", "log(0) at [0]", "F.logsigmoid",
            Step(lambda x: (1 - x.sigmoid()).log(), [30]), f=lambda x: F.logsigmoid(-x)),
    Example("log_of_zero", "rounds to 0 in float16", "at least 1e-4",
            Step(lambda x: (x + 1e-8).log(), [0], HALF), f=lambda x: (x + 1e-4).log()),
    Example("log_of_zero", "the guard 0.99999999 on line", "at least 1e-6",
            Step(lambda x: (1 - x.clamp(max=1 - 1e-8)).log(), [1]),
            f=lambda x: (1 - x.clamp(max=1 - 1e-6)).log()),
    Example("sqrt_of_negative", "sqrt(-1e-07) at [1]", "x.clamp(min=1e-8).sqrt()",
            Step(torch.sqrt, [1, -1e-7]), f=lambda x: x.clamp(min=1e-8).sqrt()),
    Example("fractional_power_of_negative", "(-8) ** 0.25 at [0]", "x.abs()",
            Step(lambda x: x**0.25, [-8]), f=lambda x: x.abs() ** 0.25),
    Example("outside_domain", "acos(1.00000012) at [0] is outside the domain [-1, 1]",
            "x.clamp(-1 + 1e-6, 1 - 1e-6)", Step(torch.acos, [1.0000001]),
            f=lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6).acos()),
    Example("function_at_pole", "atanh(-1) at [0] is infinite", "x.clamp(-1 + 1e-2, 1 - 1e-2)",
            Step(torch.atanh, [-1], BFLOAT), f=lambda x: x.clamp(-1 + 1e-2, 1 - 1e-2).atanh()),
    Example("function_at_pole", "lgamma(0) at [0] is at a pole", "F.softplus(x) + 1e-8",
            Step(torch.lgamma, [0]), f=lambda x: (F.softplus(x) + 1e-8).lgamma()),
]

DIVISION = [
    Example("zero_over_zero", "0 / 0 at [1, 0]; the denominator came from norm on line",
            "x / magnitude.clamp(min=1e-8)",
            Step(lambda x: x / x.norm(dim=1, keepdim=True), [[1, 2], [0, 0]]),
            f=lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=1e-8)),
    Example("zero_over_zero", "the denominator came from sqrt", "x / (s + 1e-8).sqrt()",
            Step(lambda x: x / x.square().sum().sqrt(), [0, 0]),
            f=lambda x: x / (x.square().sum() + 1e-8).sqrt()),
    Example("zero_over_zero", "the denominator came from std", "(std + 1e-8)",
            Step(lambda x: (x - x.mean()) / x.std(), [2, 2]),
            f=lambda x: (x - x.mean()) / (x.std() + 1e-8)),
    Example("zero_over_zero", "0 / 0; the denominator came from sum", "its integer divisor is 0",
            Step(lambda x: (x * (x > 5)).sum() / (x > 5).sum(), [1, 2]),
            f=lambda x: (x * (x > 5)).sum() / (x > 5).sum().clamp(min=1)),
    Example("zero_over_zero", "the guard 1e-12 on line", "at least 1e-4",
            Step(F.normalize, [[0, 0]], HALF), f=partial(F.normalize, eps=1e-4)),
    Example("division_by_zero", "3 / 0 at [1]", "Skip this term",
            Step(lambda x: x / tensor([1.0, 0]), [2, 3]),
            f=lambda x: x[:1] / tensor([1.0])),
    Example("division_by_zero", "0 ** (-2) at [0] divides by 0", "Leave out the elements",
            Step(lambda x: x**-2, [0]), f=lambda x: x[x != 0] ** -2),
]

INFINITIES = [
    Example("zero_times_inf", "0 × (-Inf) at [0, 1] is NaN; an infinite constant was filled in",
            "such as -1e9", Step(lambda x: entropy(masked(x)), ROW),
            f=lambda x: entropy(masked(x, -1e9))),
    Example("zero_times_inf", "the Inf is a Python number", "masked_fill",
            Step(lambda x: (x + (x > 1) * -INF).softmax(0), [1, 2]),
            f=lambda x: x.masked_fill(x > 1, -INF).softmax(0)),
    Example("zero_times_inf", "Term 1 of the dot product at [0, 0] is 0 × -Inf", "such as -1e9",
            Step(lambda x: masked(x) @ tensor([[1.0], [0]]), ROW),
            f=lambda x: masked(x, -1e9) @ tensor([[1.0], [0]])),
    Example("inf_minus_inf", "-Inf - (-Inf) at [0, 1]", "such as -1e9",
            Step(lambda x: masked(x) - masked(2 * x), ROW),
            f=lambda x: masked(x, -1e9) - masked(2 * x, -1e9)),
    Example("inf_minus_inf", "The sum adds up 1 Inf and 1 -Inf", "Remove the Inf",
            Step(lambda x: (x.exp() * tensor([1, -1])).sum(), [99, 99]), first_nan=True, x=[9, 9]),
    Example("inf_minus_inf", "The dot product at [0] adds up 1 Inf and 1 -Inf", "Remove the Inf",
            Step(lambda x: x.exp() @ tensor([1.0, -1]), [[99, 99]]), first_nan=True, x=[[9, 9]]),
    Example("inf_minus_inf", "The var takes in 1 infinite value", "such as -1e9",
            Step(lambda x: masked(x).var(), ROW), f=lambda x: masked(x, -1e9).var()),
    Example("inf_over_inf", "Inf / Inf at [0] is NaN; the Inf came from exp", "Remove the Inf",
            Step(lambda x: (e := x.exp()) / (1 + e), [99]), first_nan=True, f=torch.sigmoid),
    Example("nan_from_inf", "sin(-Inf) at [0, 1] has no value", "such as -1e9",
            Step(lambda x: masked(x).sin(), ROW), f=lambda x: masked(x, -1e9).sin()),
    Example("nan_from_inf", "convolution turns the 1 infinite value in input into NaN", "-1e9",
            Step(lambda x: F.conv1d(masked(x)[None], tensor([[[1.0, 0]]])), ROW),
            f=lambda x: F.conv1d(masked(x, -1e9)[None], tensor([[[1.0, 0]]]))),
    Example("infinite_operand", "an infinite constant was filled in on line", "such as -1e9",
            Step(lambda x: masked(x).mean(), ROW), f=lambda x: masked(x, -1e9).mean()),
    Example("infinite_operand", "max was given 3 infinite values", "such as -1e9",
            Step(lambda x: masked(x).max(1)[0], ROWS), f=lambda x: masked(x, -1e9).max(1)[0]),
]

OVERFLOW = [
    Example("cast_overflow", "71,204 at [1] exceeds float16's 65,504 in the cast from float32",
            "bfloat16", Step(lambda x: x.half(), [1, 71204]), f=lambda x: x.bfloat16()),
    Example("exp_overflow", "exp(100) at [0] exceeds float32's 3.403e+38, as exp does beyond 88.72",
            "x.clamp(max=20)", Step(lambda x: x.exp() * x, [100], optimizer=Adam),
            f=lambda x: x.clamp(max=20).exp() * x),
    Example("exp_overflow", "exp(12) at [0] exceeds float16's 65,504", "x.clamp(max=9)",
            Step(torch.exp, [12], HALF), f=lambda x: x.clamp(max=9).exp()),
    Example("arithmetic_overflow", "300 ** 2 = 90,000 at [0] exceeds float16's 65,504", "bfloat16",
            Step(lambda x: x**2, [300], HALF), dtype=BFLOAT),
    Example("arithmetic_overflow", "1e+200 × 1e+200 at [0] exceeds float64's 1.798e+308",
            "Scale the inputs down", Step(lambda x: (x * x).log(), [1e200], torch.float64), x=[1]),
    Example("division_overflow", "100 / 0.0009766 = 102,400 at [0] exceeds", "divide in float32",
            Step(lambda x: x / 2**-10, [100], HALF), f=lambda x: x.float() / 2**-10),
    Example("matmul_overflow",
            "The 2 products at [0, 0] sum to 102,500, which exceeds float16's 65,504; the largest "
            "is 250 × 250", "float32",
            Step(lambda x: x @ x.T, [[200, 250]], HALF), f=lambda x: x.float() @ x.float().T),
    Example("matmul_overflow", "at [0, 0, 0] sum to 102,500", "before the product",
            Step(lambda x: x @ x.mT / 8, [[[200, 250]]], HALF), f=lambda x: (x / 8) @ x.mT),
    Example("matmul_overflow", "convolution gives 102,500 at [0, 0, 0]", "bfloat16",
            Step(lambda x: F.conv1d(x, x), [[[200, 250]]], HALF), dtype=BFLOAT),
    Example("reduction_overflow", "2 values of up to 40,000 sum to 80,000", "dtype=torch.float32",
            Step(torch.sum, [4e4, 4e4], HALF), f=partial(torch.sum, dtype=FLOAT)),
    Example("reduction_overflow", "The squares of 2 values of up to 4e+19 sum to 2.5e+39",
            "Scale the inputs down", Step(torch.norm, [3e19, 4e19]), x=[3, 4]),
    Example("reduction_overflow", "The var of 2 values of up to 300 is 180,000", ".float()",
            Step(torch.var, [300, -300], HALF), f=lambda x: x.float().var()),
    Example("reduction_overflow", "The product of 3 values reaches about 1e+45", "Sum logarithms",
            Step(torch.prod, [1e15] * 3), f=lambda x: x.log().sum()),
    Example("loss_overflow", "Errors of up to 300 have squares that sum to 90,000", ".float()",
            Step(lambda x: F.mse_loss(x, torch.zeros_like(x)), [300], HALF),
            f=lambda x: F.mse_loss(x.float(), torch.zeros(1))),
    Example("overflow", "In float64, index_add gives 80,000 at [0]", "bfloat16",
            Step(lambda x: x.new_zeros(1).index_add(0, tensor([0, 0]), x), [4e4, 4e4], HALF),
            dtype=BFLOAT),
    Example("overflow", "embedding_bag gives 80,000 at [0, 0]", "bfloat16",
            Step(lambda x: F.embedding_bag(tensor([[0, 0]]), x, mode="sum"), [[4e4]], HALF),
            dtype=BFLOAT),
    Example("insufficient_precision", "In float64, softplus(100, 1, 200) gives 100", "float64",
            Step(partial(F.softplus, threshold=200), [100]),
            f=lambda x: F.softplus(x.double(), threshold=200)),
]

STATISTICS = [
    Example("empty_reduction", "The mean of an empty tensor, of shape [0], is 0 / 0", "numel()",
            Step(lambda x: x[x > 5].mean(), [1]),
            f=lambda x: x[x > 5].mean() if x[x > 5].numel() else 0 * x),
    Example("empty_reduction", "The nanmean has no value left", "Skip this term",
            Step(lambda x: x[x > 5].nanmean(), [1]), f=lambda x: 0 * x),
    Example("variance_of_one_element", "standard deviation of one element divides by n - 1 = 0",
            "correction=0", Step(lambda x: x.std(1), [[1], [2]]),
            f=lambda x: x.std(1, correction=0)),
    Example("normalisation_over_inf", "Row [0] holds 1 infinite value",
            "after the normalisation", Step(lambda x: F.layer_norm(masked(x), [2]).exp(), ROW),
            f=lambda x: masked(F.layer_norm(x, [2])).exp()),
    Example("normalisation_over_inf", "Group 1 of sample 0 holds 1 infinite", "Remove the Inf",
            Step(lambda x: F.group_norm(x.exp(), 2), [[[1, 2], [3, 99]]]), first_nan=True,
            x=[ROWS]),
    Example("normalisation_zero_variance", "The variance of row [1] is 0 and so is eps", "1e-5",
            Step(lambda x: F.layer_norm(x, [2], eps=0), [[1, 2], [3, 3]]),
            f=lambda x: F.layer_norm(x, [2], eps=1e-5)),
    Example("normalisation_overflow", "The values of row [0] reach 3e+38", "Scale the inputs down",
            Step(lambda x: F.layer_norm(x, [2]), [[3e38, -3e38]]), x=[[3, -3]]),
    Example("negative_running_variance", "The running variance of channel 1 is -0.5", "estimate",
            Step(lambda x: batch_norm(x, torch.zeros(2), tensor([1, -0.5]), training=False), ROWS),
            f=lambda x: batch_norm(x, torch.zeros(2), torch.ones(2), training=False)),
    Example("weight_norm_of_zero", "Slice 1 of the weight is all 0", "non-zero values",
            Step(weight_norm, [[1, 2], [0, 0]]), x=ROWS),
]

LOSSES = [
    Example("all_labels_ignored", "Every label (2 in all) is the ignore_index -100", "at least 1",
            Step(lambda x: F.cross_entropy(x, IGNORED), ROWS),
            f=lambda x: mean_over_labels(x, IGNORED, 1)),
    Example("all_labels_ignored", "the summed loss is divided by a count of 0", "at least 1",
            Step(lambda x: mean_over_labels(x, IGNORED, 0), ROWS),
            f=lambda x: mean_over_labels(x, IGNORED, 1)),
    Example("zero_class_weights", "the batch's classes [0] sum to 0", "above 0",
            Step(lambda x: F.cross_entropy(x, tensor([0]), tensor([0.0, 1])), ROW),
            f=lambda x: F.cross_entropy(x, tensor([0]), tensor([0.1, 1]))),
    Example("masked_target", "The label at [0] is class 1, whose log-probability is -Inf", "mask",
            Step(lambda x: F.cross_entropy(masked(x), tensor([1])), ROW),
            f=lambda x: F.cross_entropy(masked(x), tensor([0]))),
    Example("ctc_impossible_target", "Sample 0 has 2 frames, but its target of 2 symbols needs 3",
            "zero_infinity=True", Step(ctc, [ROW, ROW]), f=partial(ctc, zero_infinity=True)),
    Example("softmax_fully_masked", "Row [1, :] of the softmax is all -Inf", "-1e9",
            Step(lambda x: masked(x).softmax(1), ROWS), f=lambda x: masked(x, -1e9).softmax(1)),
    Example("softmax_over_inf", "Row [0, :] of the softmax holds Inf", "should be negative",
            Step(lambda x: masked(x, INF).softmax(1), ROW), f=lambda x: masked(x).softmax(1)),
    Example("attention_overflow", "reaches 2.5e+39", "Normalise the queries and keys",
            Step(attend, [[3e19, 4e19]]), f=lambda x: attend(x / x.abs().max())),
]

SLOPES = [
    Example("sqrt_gradient_at_zero",
            "The input of sqrt at [1] is 0, where its slope is infinite: the backward pass "
            "computes 1 / 0; the input came from pow on line", "(x + 1e-8).sqrt()",
            Step(lambda x: (x**2).sqrt(), [1, 0]), f=lambda x: (x**2 + 1e-8).sqrt()),
    Example("pow_gradient_at_zero", "The base of x ** 0.3 at [0] is 0", "x.clamp(min=1e-8)",
            Step(lambda x: x**0.3, [0]), f=lambda x: x.clamp(min=1e-8) ** 0.3),
    Example("exponent_gradient_of_negative_base", "which at [0] is -2", "x.clamp(min=1e-8)",
            Step(lambda x: tensor([-2.0]) ** x, [2]),
            f=lambda x: tensor([-2.0]).clamp(min=1e-8) ** x),
    Example("inverse_trig_gradient_at_edge", "The input of acos at [0] is -1", "1 - 1e-6).acos()",
            Step(torch.acos, [-1]),
            f=lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6).acos()),
    Example("norm_gradient_at_zero", "hypot has no slope at 0: the backward pass computes 0 / 0",
            "adding 1e-8", Step(lambda x: x.hypot(x), [0]), f=lambda x: (x + 1e-8).hypot(x)),
    Example("angle_gradient_at_zero", "The slope of atan2 divides by the squared distance",
            "torch.where(magnitude < 1e-6, 1.0, x)", Step(lambda x: x.atan2(x), [1e-20]),
            f=lambda x: x.atan2(torch.where(x.abs() < 1e-6, 1.0, x))),
    Example("xlogy_gradient_at_zero", "its slope x / y is 0 / 0", "y.clamp(min=1e-8)",
            Step(lambda x: F.kl_div(x, x, reduction="sum"), [0]),
            f=lambda x: F.kl_div(x, x.clamp(min=1e-8), reduction="sum")),
    Example("steep_gradient_near_zero", "1 / 0.001 at [0] is finite, but", "x.clamp(min=1e-2)",
            Step(torch.reciprocal, [1e-3], HALF), f=lambda x: x.clamp(min=1e-2).reciprocal()),
    Example("steep_gradient_near_zero", "The probability at [0] is 0 and its target 1", "logits",
            Step(lambda x: F.binary_cross_entropy(x.sigmoid(), x.new_ones(1)), [-30], HALF),
            f=lambda x: F.binary_cross_entropy_with_logits(x, x.new_ones(1))),
    Example("logsumexp_gradient_of_masked_row", "Every input of logsumexp at [1, 0] is -Inf",
            "-1e4", Step(lambda x: (x + masked(0 * x)).logsumexp(1).exp(), ROWS),
            f=lambda x: (x + masked(0 * x, -1e4)).logsumexp(1).exp()),
    Example("unselected_branch", "log(0) at [1] was -Inf in the forward pass", "Mask the input",
            Step(lambda x: torch.where(x > 0, x.log(), 0), [1, 0]),
            f=lambda x: torch.where(x > 0, torch.where(x > 0, x, 1.0).log(), 0)),
    Example("unselected_branch", "multiplies the gradient 0 by Inf", "Mask the input",
            Step(lambda x: torch.where(x < 0, x.exp(), x), [99]), first_nan=True,
            f=lambda x: torch.where(x < 0, torch.where(x < 0, x, 1.0).exp(), x)),
    Example("repeated_eigenvalues", "Eigenvalues 0 and 1 are both 1", "noise",
            Step(lambda x: torch.linalg.eigh(x)[1], EYE),
            f=lambda x: torch.linalg.eigh(x + 1e-4 * torch.randn(2, 2))[1]),
    Example("repeated_singular_values", "Singular values 0 and 1 are both 1", "noise",
            Step(lambda x: torch.linalg.svd(x)[0], EYE),
            f=lambda x: torch.linalg.svd(x + 1e-4 * torch.randn(2, 2))[0]),
    Example("singular_matrix", "its determinant is 0", "1e-6 * torch.eye(n)",
            Step(lambda x: x.slogdet()[1], [[1, 1], [1, 1]]),
            f=lambda x: (x + 1e-6 * torch.eye(2)).slogdet()[1]),
    Example("singular_matrix", "the 0 at [1] on the diagonal", "1e-6 * torch.eye(n)",
            Step(solve, [[1, 1], [0, 0]]), f=lambda x: solve(x + 1e-6 * torch.eye(2))),
]

UPDATES = [
    *(
        Example("nonfinite_learning_rate", "scaled its update by NaN", "schedule",
                Step(torch.sin, [1], optimizer=partial(optimizer, **way), lr=NAN), lr=0.01)
        for optimizer in (SGD, Adam, AdamW) for way in IMPLEMENTATIONS
    ),
    *(
        Example("optimizer_epsilon_underflow",
                "Adam computes 0 / 0 at [1]: the second moment there is 0, and eps = 1e-08 rounds "
                "to 0 in float16", "eps=1e-4",
                Step(torch.relu, [1, -1], HALF, partial(Adam, foreach=foreach)),
                optimizer=partial(Adam, eps=1e-4, foreach=foreach))
        for foreach in (False, True)
    ),
    Example("optimizer_epsilon_underflow", "eps is 0", "eps=1e-8",
            Step(torch.relu, [-1], optimizer=partial(Adam, eps=0.0, fused=True)),
            optimizer=partial(Adam, eps=1e-8, fused=True)),
    *(
        Example("optimizer_moment_overflow",
                "The gradient at [0] is 1e+25, and its square takes Adam's second moment past",
                "clip_grad_value_",
                Step(lambda x: x * 1e25, [1], optimizer=partial(Adam, **way)),
                clip=partial(nn.utils.clip_grad_value_, clip_value=1))
        for way in IMPLEMENTATIONS
    ),
    Example("optimizer_update_overflow", "a step of -100 × 1,000 goes past float16's 65,504",
            "Lower the learning rate", Step(lambda x: x * 1e3, [1], HALF, lr=100), lr=0.01),
    Example("clipping_infinite_norm", "the clipping factor is 0, and Inf × 0 is NaN", "skip",
            Step(torch.sqrt, [0], clip=clip), first_nan=True, clip=clip_or_skip),
]

CONSTANTS = [
    Example("nonfinite_scalar", "mul was given the Python number NaN as its argument other",
            "Python or NumPy", Step(lambda x: x * NAN, [1]), f=lambda x: x * 2.0),
    Example("nonfinite_scalar", "mul was given a tensor made of the number NaN", "Python or NumPy",
            Step(lambda x: x * tensor(NAN), [1]), f=lambda x: x * tensor(2.0)),
    Example("nonfinite_scalar", "masked_fill was given the Python number NaN", "Python or NumPy",
            Step(lambda x: masked(x, NAN), ROW), f=lambda x: masked(x, 0.0)),
    Example("nonfinite_scalar", "assigned a constant NaN", "indexing with a mask",
            Step(lambda x: x.index_put((x > 1,), tensor(NAN)), [1, 2]),
            f=lambda x: x.index_put((x > 1,), tensor(NAN))[x <= 1]),
    Example("nonfinite_scalar", "whose determinant is negative", "slogdet",
            Step(torch.logdet, [[0, 1], [1, 0]]), f=lambda x: x.slogdet()[1]),
    Example("stale_float8_scale", "1.744 times too large", "this tensor's own amax",
            Step(lambda x: float8(x, 1e3), [1, 100]),
            f=lambda x: float8(x, 57344 / x.detach().amax())),
    Example("uninitialised_memory", "empty allocated 2 elements of uninitialised", "torch.zeros",
            Step(empty, [1, 2]), f=lambda x: x * torch.zeros(2)),
]
# fmt: on

EXAMPLES = [
    *(*DOMAINS, *DIVISION, *INFINITIES, *OVERFLOW, *STATISTICS),
    *(*LOSSES, *SLOPES, *UPDATES, *CONSTANTS),
]
