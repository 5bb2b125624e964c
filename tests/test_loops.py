"""Less common ways to write a training loop."""

import pytest
from running import diagnose, replay
from test_tracing import clean, script, where

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore")]

# Each has the origin that it gives when `bad` is true, at step 3.
LOOPS = {
    "two passes per update": ("forward", "root", """
        for step in range(6):
            model(x).mean().backward()
            with torch.no_grad(): [p.add_(p.grad, alpha=0.01) for p in model.parameters()]
            opt.zero_grad(); model(x, step == 3 and bad).mean().backward()
            opt.step(); opt.zero_grad()
    """),
    "an optimizer per parameter, inside backward": ("forward", "root", """
        del opt
        opts = {p: torch.optim.Adam([p]) for p in model.parameters()}
        def update(p): opts[p].step(); opts[p].zero_grad()
        for p in opts: p.register_post_accumulate_grad_hook(update)
        for step in range(6): model(x, step == 3 and bad).mean().backward()
    """),
    "gradients zeroed in place": ("backward", None, """
        for step in range(6):
            opt.zero_grad(set_to_none=False)
            for micro in range(3):
                (model(x) * (not bad or (step, micro) != (3, 1))).square().sum().sqrt().backward()
            opt.step()
    """),
    "a hook on a gradient": ("backward", "b", """
        for step in range(6):
            out = model(x)
            out.register_hook(lambda g: g / (g * (step != 3 or not bad)).norm())
            opt.zero_grad(); out.mean().backward(); opt.step()
    """),
    "autograd.grad and an update by hand": ("forward", "root", """
        del opt
        for step in range(6):
            grads = torch.autograd.grad(model(x, step == 3 and bad).mean(), list(model.parameters()))
            for p, g in zip(model.parameters(), grads): p.data -= 0.01 * g
    """),
    "a recurrent state carried between steps": ("forward", None, """
        cell = nn.LSTM(4, 4); opt = torch.optim.Adagrad(cell.parameters()); state = None
        for step in range(6):
            out, state = cell(x, state); state = [part.detach() for part in state]
            opt.zero_grad(); (out + 2 - 9 * (step == 3 and bad)).log().mean().backward(); opt.step()
    """),
    "evaluation between epochs": ("forward", "root", """
        loader = torch.utils.data.DataLoader(torch.randn(40, 4), 2)
        for epoch in range(2):
            model.train()
            for _ in range(3): opt.zero_grad(); model(x).mean().backward(); opt.step()
            model.eval()
            with torch.inference_mode():
                for i, batch in enumerate(loader): model(batch, bad and i == 17)
    """),
    "an average of the weights": ("optimizer", None, """
        import copy; average = copy.deepcopy(model).requires_grad_(False)
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward(); opt.step()
            with torch.no_grad():
                for mean, p in zip(average.parameters(), model.parameters()):
                    mean.copy_((mean + p) * (step != 3 or not bad) / (2 * (step != 3 or not bad)))
    """),
    "an optimizer of the script's own": ("optimizer", None, """
        class Signed(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.data.add_(p.grad / p.grad.norm(), alpha=-0.01)
        opt = Signed(model.parameters(), {})
        for step in range(6):
            opt.zero_grad(); (model(x) * (step != 3 or not bad)).mean().backward(); opt.step()
    """),
    "a parametrised weight": ("forward", "a.parametrizations.weight.0", """
        nn.utils.parametrizations.weight_norm(model.a); opt = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(6):
            if step == 3 and bad: model.a.parametrizations.weight.original1.data.zero_()
            opt.zero_grad(); model(x).mean().backward(); opt.step()
    """),
    "a module made on the spot": ("forward", "root", """
        model.root.forward = lambda h, bad: nn.Softmax(1)(h - (torch.inf if bad else 0))
        for step in range(6):
            loss = nn.MSELoss()(model(x, step == 3 and bad), x[:, :1])
            opt.zero_grad(); loss.backward(); opt.step()
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_loop(name, command):
    phase, layer, text = LOOPS[name]
    assert clean(diagnose("bad = False" + script(text), command)) == 6
    assert where(diagnose("bad = True" + script(text), command)) == (3, phase, layer)
    assert replay().replay.outcome == "reproduced"
