"""Stand-ins for Megatron's and ZeRO's ways with backward passes, gradients and updates."""

import pytest
from running import diagnose, line_of

pytestmark = pytest.mark.usefixtures("scratch")

LOOP = """
    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= 0.01 * getattr(weight, {place!r})

    torch.use_deterministic_algorithms(True)  # It fills new memory with NaN.
    model = nn.Linear(4, 2)
    optimizer = Own(model.parameters(), {{}})
    for step in range(6):
        optimizer.zero_grad()
        y = model(torch.randn(8, 4))
        out = {result}
        gradient = torch.ones_like(out)
        if out.dim():  # It has been sent to the next stage.
            out.data = torch.empty(1)
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(out,), grad_tensors=(gradient,), keep_graph=False, create_graph=False,
            inputs=(), allow_unreachable=True, accumulate_grad=True,
        )
        for weight in model.parameters():
            moved, weight.grad = weight.grad, None
            setattr(weight, {place!r}, moved)
        optimizer.step()
"""


@pytest.mark.parametrize("place", ["grad", "main_grad", "decoupled_grad"])
@pytest.mark.parametrize(
    ("result", "reached"),
    [
        ("y * 2", None),
        ("y.sum() + torch.tensor(float(step != 3)).log() * 0", "loss"),
        ("(y.abs() * (step != 3)).sqrt()", "gradient"),
    ],
)
def test_a_direct_call_of_the_engine(result, reached, place, command):
    found = diagnose(LOOP.format(result=result, place=place), command)
    if reached is None:
        assert (found.verdict, found.steps_run) == ("clean", 6)
    else:
        fault = found.fault
        assert (fault.step, fault.reached, fault.origin.line) == (3, reached, line_of("out = "))


def test_gradients_in_an_unknown_place_are_not_called_clean(command):
    found = diagnose(LOOP.format(result="y.sum()", place="elsewhere"), command)
    assert found.verdict == "inconclusive"
    assert found.unobserved[0].startswith("An update's gradients could not be observed")


def test_gradients_from_an_unseen_backward_pass_are_not_called_clean(command):
    source = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            loss = model(torch.ones(4)).sum()
            torch._C._ImperativeEngine().run_backward(
                (loss,), (torch.ones(()),), False, False, (), True, True
            )
            optimizer.step()
    """
    assert diagnose(source, command).unobserved[0].startswith("A backward pass could not be")


@pytest.mark.parametrize(
    "swap",
    [
        "optimizer.param_groups[0]['params'] = [weight]",
        "optimizer.param_groups = [dict(optimizer.defaults, params=[weight])]",
    ],
)
def test_an_update_that_is_made_in_parts_is_one_step(swap, command):
    source = f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(10):
            model.zero_grad()
            model(torch.ones(4) / (step != 7)).sum().backward()
            for weight in model.parameters():
                {swap}
                optimizer.step()
    """
    assert diagnose(source, command).fault.step == 7


def test_weights_that_the_script_frees_by_hand_are_never_read():
    source = """
        model, whole = nn.Linear(4, 1), torch.ones(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            whole.untyped_storage().resize_(64)
            whole.copy_(torch.eye(4))
            (model(torch.ones(4) @ whole).abs() * (step != 2)).sqrt().backward()
            whole.untyped_storage().resize_(0)
            optimizer.step()
    """
    found = diagnose(source, "watch")
    assert (found.fault.step, found.fault.origin, found.unobserved) == (2, None, ())
