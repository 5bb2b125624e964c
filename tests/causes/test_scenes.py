"""`describe` and `summarise` on odd operands, and on scenes that lack their context."""

import math

import pytest
import torch
from torch import tensor

from nandiag.causes import Operation, Scene, describe, explain_arrival, summarise
from nandiag.diagnosis import Event, TensorSummary

INF, NAN = math.inf, math.nan


def scene(op, phase="forward", grad_fn=None, context=None, /, **arguments):
    """Run a functional op, and point at the first non-finite element of its outputs."""
    name, overload = op.split(".")
    result = getattr(getattr(torch.ops.aten, name), overload)(**arguments)
    outputs = (result,) if isinstance(result, torch.Tensor) else tuple(result)
    index = next(i for i, output in enumerate(outputs) if not output.isfinite().all())
    element = tuple((~outputs[index].isfinite()).nonzero()[0].tolist())
    kind = "nan" if outputs[index][element].isnan() else "inf"
    operation = Operation(f"aten.{op}", arguments, outputs, phase, grad_fn)
    return Scene(operation, index, element, kind, **context or {})


def test_operands_are_shown_at_the_element_that_they_broadcast_to():
    found = describe(scene("div.Tensor", self=tensor([[1.0, 2], [3, 4]]), other=tensor([[1], [0]])))
    assert found["why"] == "3 / 0 at [1, 0]."
    assert found["element"] == (1, 0)
    assert found["inputs"] == (
        TensorSummary("self", (2, 2), "float32", largest=4, value="3"),
        TensorSummary("other", (2, 1), "int64", largest=1, value="0"),
    )
    assert found["output"] == TensorSummary("output", (2, 2), "float32", 0, 2, 2, "Inf")


def test_of_a_foreach_op_only_the_offending_items_are_shown():
    found = describe(
        scene("_foreach_div.ScalarList", self=[torch.ones(3), tensor([5.0])], scalars=[2.0, 0.0])
    )
    assert found["why"] == "5 / 0 at [0]; the denominator is a Python number."
    assert [(s.name, s.value) for s in found["inputs"]] == [("self[1]", "5"), ("scalars[1]", "0")]


def test_operands_that_do_not_line_up_with_the_output_have_no_value():
    found = describe(scene("mm.default", self=torch.full((2, 2), 1e30), mat2=1e30 * torch.eye(2)))
    assert [summary.value for summary in found["inputs"]] == [None, None]


def test_an_inf_in_a_list_of_tensors_is_found():
    found = describe(scene("cat.default", tensors=[torch.ones(1), tensor([-INF])]))
    assert found["why"] == "cat was given 1 infinite value in tensors[1], and passes Inf on."


def test_complex_and_zero_dimensional_operands():
    assert describe(scene("div.Tensor", self=tensor(0j), other=tensor(0.0)))["why"] == "0 / 0."
    found = describe(scene("div.Tensor", self=tensor(1 - 2j), other=tensor(0.0)))
    assert found["why"] == "(1-2j) / 0."


def test_a_slope_is_named_without_the_forward_op_and_arithmetic_without_a_known_node():
    operands = {"self": tensor([1.0]), "other": tensor([0.0])}
    causes = [
        describe(scene("div.Tensor", "backward", node, **operands))["cause"]
        for node in ("SqrtBackward0", "SpikeBackward")
    ]
    assert causes == ["sqrt_gradient_at_zero", "division_by_zero"]


def test_a_number_that_lbfgs_computed_is_not_called_the_learning_rate():
    context = {"optimizer": "LBFGS"}
    found = describe(scene("mul.Tensor", "optimizer", None, context, self=torch.ones(1), other=NAN))
    assert found["cause"] == "nonfinite_scalar"


@pytest.mark.parametrize("op", ["aten.div.Tensor", "aten._softmax.default", "mine.kernel.default"])
def test_a_claim_that_the_operands_do_not_bear_out_is_not_made(op):
    # As after a fault of the hardware: the operands are harmless, and yet the result is NaN.
    operands = {"self": torch.ones(2), "other": torch.ones(2)}
    operation = Operation(op, operands, (tensor([1, NAN]),), "forward")
    found = describe(Scene(operation, 0, (1,), "nan"))
    assert (found["cause"], found["why"], found["remedy"]) == ("unknown", None, None)
    assert [summary.name for summary in found["inputs"]] == ["self", "other"]
    collapsed = describe(Scene(operation, 0, (1,), "nan", scale_collapsed=True))
    assert collapsed["cause"] == "loss_scale_collapse"


def test_a_broken_scene_is_unknown(swallowed_bugs):
    assert describe(Scene(Operation("?", {}, (), "forward"), 3, (9,), "nan"))["cause"] == "unknown"
    assert "IndexError" in swallowed_bugs.pop()


def test_running_an_op_again_touches_neither_its_operands_nor_the_generator():
    values = tensor([[INF, -INF]], dtype=torch.float64)
    state, before = torch.get_rng_state(), values.clone()
    found = describe(scene("avg_pool1d.default", self=values, kernel_size=[2]))
    assert found["cause"] == "nan_from_inf"
    assert torch.equal(values, before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.half,
        torch.Tensor.cfloat,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda values: values.to(torch.float8_e5m2),
        lambda values: torch.nested.nested_tensor(list(values)),
        lambda values: values.T.requires_grad_(),
    ],
)
def test_summaries_of_every_layout_and_dtype(convert):
    summary = summarise("x", convert(tensor([[NAN, -INF], [-3, INF]])))
    assert (summary.nan, summary.inf, summary.largest) == (1, 2, 3)


def test_summaries_of_large_empty_and_unreadable_tensors():
    large = tensor([NAN, 2]).expand(3_000_000, 2)
    assert summarise("x", large) == TensorSummary("x", (3_000_000, 2), "float32", 3_000_000, 0, 2)
    assert summarise("x", torch.ones(0, 2)) == TensorSummary("x", (0, 2), "float32")
    assert summarise("x", torch.ones(2, device="meta")) == TensorSummary("x", (2,), "float32")


def test_an_arrival_says_what_is_known_of_it():
    held = TensorSummary("image", (4, 8), "float32", nan=3)
    event = Event(0, "input", "nan", tensor="image", output=held, element=(2, 5))
    why = explain_arrival(event).why
    assert why.startswith("The data in image already held NaN at [2, 5] (3 of 32 values)")
    assert explain_arrival(Event(0, "input", "inf")).why.startswith(
        "The data already held Inf when"
    )
    assert explain_arrival(Event(0, "forward", "nan")).cause == "unknown"
