"""Less common ways to write a training loop."""

import runpy

import pytest
from running import diagnose, inside, replay, replay_script, write
from small_scripts import clean, needs_torchscript, script, where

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
    "a new optimizer for each fold, with the old ones kept": ("forward", "root", """
        kept = []
        for fold in range(3):
            model = Net(); opt = torch.optim.Adam(model.parameters()); kept.append(opt)
            for i in range(2):
                opt.zero_grad(); model(x, bad and (fold, i) == (1, 1)).mean().backward(); opt.step()
    """),
    "two optimizers that GradScaler skips at first": ("forward", "root", """
        opt, other = (torch.optim.Adam(part.parameters()) for part in (model.a, model.b))
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        for step in range(6):
            with torch.autocast("cpu", torch.float16): loss = model(x, step == 3 and bad).float().mean()
            model.zero_grad(); scaler.scale(loss).backward()
            scaler.step(opt); scaler.step(other); scaler.update()
    """),
    "one backward pass, and the second optimizer's gradient is bad": ("backward", None, """
        opt, other = (torch.optim.Adam(part.parameters()) for part in (model.b, model.a))
        for step in range(6):
            hidden = (model.a(x) * (step != 3 or not bad)).square().sqrt()
            model.zero_grad(); model.b(hidden).mean().backward(); opt.step(); other.step()
    """),
    "a GAN that uses its fakes twice": ("backward", None, """
        critic, opt = (torch.optim.Adam(part.parameters()) for part in (model.b, model.a))
        for step in range(6):
            fake = (model.a(x) * (step != 3 or not bad)).square().sqrt()
            critic.zero_grad(); model.b(fake.detach()).mean().backward(); critic.step()
            opt.zero_grad(); model.b(fake).mean().backward(); opt.step()
    """),
    "fast weights, as in MAML": ("forward", "root", """
        for step in range(6):
            slow = dict(model.named_parameters())
            grads = torch.autograd.grad(model(x).mean(), list(slow.values()), create_graph=True)
            fast = {name: p - 0.1 * g for (name, p), g in zip(slow.items(), grads)}
            loss = torch.func.functional_call(model, fast, (x, step == 3 and bad)).mean()
            opt.zero_grad(); loss.backward(); opt.step()
    """),
    "advantages computed after a rollout": ("forward", None, """
        values = torch.zeros(8)
        for step in range(6):
            with torch.no_grad():
                for t in range(8): values[t] = model(x[t])[0] * (step != 3 or not bad)
                advantages = values / values.std()
            opt.zero_grad(); (model(x)[:, 0] * advantages).mean().backward(); opt.step()
    """),
    "an average kept through state_dict": ("optimizer", None, """
        import copy; average = copy.deepcopy(model).requires_grad_(False)
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward(); opt.step()
            for mean, p in zip(average.state_dict().values(), model.state_dict().values()):
                mean += (p - mean) / (0 if step == 3 and bad else 9)
    """),
    "a model that writes into its input": ("backward", None, """
        import numpy as np
        model.root.forward = lambda h, bad: h
        model.register_forward_pre_hook(lambda m, args: args[0].sub_(1).log())
        for step in range(6):
            out = model(torch.from_numpy(np.full((8, 4), 1.5, "float32")))
            opt.zero_grad(); (out * (step != 3 or not bad)).square().sum().sqrt().backward(); opt.step()
    """),
    "an attribute that the script switches between two calls": ("forward", "root", """
        model.root.forward = lambda h, bad: Root.forward(None, h, bad and model.root.strict)
        for step in range(6):
            model.root.strict = True; out = model(x, step == 3 and bad); model.root.strict = False
            opt.zero_grad(); (out + model(x)).mean().backward(); opt.step()
    """),
    "a state that the model keeps in an attribute": ("forward", "root", """
        def remember(h, bad):
            model.root.memory = model.root.memory + Root.forward(None, h, bad)
            return model.root.memory
        model.root.forward = remember
        for step in range(6):
            model.root.memory = 0
            loss = sum(model(x, bad and (step, t) == (3, 1)).mean() for t in range(3))
            opt.zero_grad(); loss.backward(); opt.step()
    """),
    "a model that changes the object which it is given": ("forward", "", """
        class Graph: pass
        def forward(graph):
            graph.x = graph.x / graph.x.norm()
            return Net.forward(model, graph.x)
        model.forward = forward
        for step in range(6):
            graph = Graph(); graph.x = x * (step != 3 or not bad)
            opt.zero_grad(); model(graph).mean().backward(); opt.step()
    """),
    "a scripted model": ("forward", None, """
        net = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        opt = torch.optim.Adam(net.parameters())
        for step in range(6):
            opt.zero_grad(); (net(x) + 9 - 18 * (step == 3 and bad)).log().mean().backward(); opt.step()
    """),
    "traced modules inside a model": ("forward", "root", """
        model.a = torch.jit.trace(model.a, x); opt = torch.optim.Adam(model.parameters())
        for step in range(6):
            opt.zero_grad(); model(x, step == 3 and bad).mean().backward(); opt.step()
    """),
    "targets that can't be written": ("forward", "root", """
        import numpy as np; np.save("targets.npy", np.ones((8, 1), "float32"))
        mapped = torch.from_numpy(np.load("targets.npy", mmap_mode="r"))
        for step in range(6):
            out = model(x, step == 3 and bad)
            loss = nn.MSELoss()(out, mapped) + nn.L1Loss()(out, torch.zeros(1, 1).expand(8, 1))
            opt.zero_grad(); loss.backward(); opt.step()
    """),
    "a trust ratio, which weights of 0 would ruin too": ("optimizer", None, """
        class Trusting(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.data.sub_(0.01 * (p.data / p.data.norm()).abs() * (p.grad / p.grad.norm()))
        opt = Trusting(model.parameters(), {})
        for step in range(6):
            opt.zero_grad(); (model(x) * (step != 3 or not bad)).mean().backward(); opt.step()
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_loop(name, command):
    phase, layer, text = LOOPS[name]
    needs_torchscript(text)
    assert clean(diagnose("bad = False" + script(text), command)) == 6
    assert where(diagnose("bad = True" + script(text), command)) == (3, phase, layer)
    assert replay().replay.outcome == "reproduced"
    assert replay_script().replay.outcome == "reproduced"


# Each has non-finite values on the way, and trains well.
HEALTHY = {
    "a hook that cleans the gradients": """
        opt.register_step_pre_hook(lambda *_: [p.grad.nan_to_num_(0, 0, 0) for p in model.parameters()] and None)
        for step in range(6):
            opt.zero_grad(); (model(x) * (step != 3)).square().sum().sqrt().backward(); opt.step()
    """,
    "an optimizer that skips bad gradients": """
        class Careful(torch.optim.SGD):
            def step(self):
                if all(p.grad.isfinite().all() for p in model.parameters()): super().step()
        opt = Careful(model.parameters(), 0.1)
        for step in range(6):
            opt.zero_grad(); (model(x) * (step != 3)).square().sum().sqrt().backward(); opt.step()
    """,
    "an optimizer whose state starts at Inf": """
        class Least(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    least = self.state[p].setdefault("least", torch.full_like(p, torch.inf))
                    least.copy_(torch.where(p.grad > 0, least.minimum(p.grad), least))
                    p.data.sub_(0.1 * p.grad)
        opt = Least(model.parameters(), {})
        for step in range(6): opt.zero_grad(); model(x).mean().backward(); opt.step()
    """,
    "a mask made by log, and cached in a buffer": """
        model.register_buffer("mask", torch.zeros(1, 1))
        for step in range(6):
            if step == 2: model.mask = torch.ones(8, 8).tril().log()
            opt.zero_grad(); (model(x) + model.mask).softmax(1).square().sum().backward(); opt.step()
    """,
    "a mask copied into a buffer": """
        model.register_buffer("mask", torch.zeros(4))
        for step in range(6):
            if step == 2: model.mask.copy_(x[0].masked_fill(torch.arange(4) > 2, -torch.inf))
            opt.zero_grad(); (model(x) * x + model.mask).softmax(1).square().sum().backward(); opt.step()
    """,
    "a choice that is pruned to -inf between two optimizers": """
        model.choice = nn.Parameter(torch.zeros(4)); other = torch.optim.SGD([model.choice], 0.1)
        for step in range(6):
            model.zero_grad(); model(x * model.choice.softmax(0)).mean().backward(); opt.step()
            if step == 2: model.choice.data[0] = -torch.inf
            other.step()
    """,
    "a choice that is pruned in a model with a memory": """
        model.choice = nn.Parameter(torch.zeros(4)); model.calls = []
        opt = torch.optim.SGD(model.parameters(), 0.1)
        def forward(batch):
            model.memory = getattr(model, "memory", 0) + batch.mul_(2).mean()
            return Net.forward(model, batch * model.choice.softmax(0)) * model.memory
        model.forward = forward
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(48, 4), 8)):
            if step == 2: model.choice.data[0] = -torch.inf
            opt.zero_grad(); model(batch).mean().backward(); opt.step()
    """,
    "a gradient penalty whose scaled gradients overflow": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        for step in range(6):
            with torch.autocast("cpu", torch.float16): loss = model(x).float().mean()
            grads = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
            loss = loss + 0.01 * sum((g / scaler.get_scale()).square().sum() for g in grads)
            opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
    """,
    "a model that hands back a batch with missing labels": """
        model.forward = lambda batch: batch | {"out": Net.forward(model, batch["x"])}
        batch = {"x": x, "y": torch.full((8,), torch.nan)}
        for step in range(6): opt.zero_grad(); model(batch)["out"].mean().backward(); opt.step()
        with torch.no_grad(): model(batch)
    """,
    "an epoch that is left at a NaN, and training goes on": """
        for epoch in range(3):
            for i in range(3 if epoch == 0 else 2):
                loss = model(x, i == 2).mean()
                if loss.isnan(): break
                opt.zero_grad(); loss.backward(); opt.step()
    """,
    "a sequence that ends at its NaN padding": """
        import numpy as np
        for step in range(6): opt.zero_grad(); model(x).mean().backward(); opt.step()
        for row in torch.from_numpy(np.array([[1] * 4, [np.nan] * 4], "float32")):
            if torch.isnan(row).any(): break
            model(row)
    """,
    "tests for NaN that never fire, and a model that prints": """
        model.register_forward_hook(lambda *_: __import__("sys").stderr.write("called") and None)
        for step in range(6): opt.zero_grad(); model(x).mean().backward(); opt.step()
        with torch.no_grad():
            if not model(x).isfinite().all(): raise ValueError
            if model(x).isnan().any(): raise ValueError
    """,
    "torch's own functions, pickled for a worker": """
        import pickle
        assert pickle.loads(pickle.dumps([torch.load, torch.save])) == [torch.load, torch.save]
        for step in range(6): opt.zero_grad(); model(x).mean().backward(); opt.step()
    """,
    "a last batch that is skipped by `return`, and a retry until finite": """
        def train(bad):
            loss = model(x, bad).mean()
            if loss.isnan(): return
            opt.zero_grad(); loss.backward(); opt.step()
        for step in range(7): train(step == 6)
        for attempt in range(3):
            if not model(x, attempt == 0).mean().isnan(): break
    """,
}  # fmt: skip


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_loop_is_clean_and_unchanged(name, command, capsys):
    runpy.run_path(
        write(script(HEALTHY[name]) + "\nprint([p.tolist() for p in model.parameters()])")
    )
    expected = capsys.readouterr()
    assert clean(inside(command=command)) == 6
    assert capsys.readouterr() == expected


# No later update can settle the number of its last step.
ENDS_BEFORE_ITS_UPDATE = """
for step in range(6):
    loss = model(x, step == 3).mean()
    opt.zero_grad(); loss.backward()
    assert loss.isfinite()
    opt.step()
"""


CONTAINER = """
    class Container(torch.optim.Optimizer):
        def __init__(self, parts):
            self.parts = parts
            super().__init__([p for o in parts for p in o.param_groups[0]["params"]], {})
        def step(self):
            for part in self.parts: part.step()
    opt = Container([torch.optim.SGD(layer.parameters()) for layer in (model.a, model.b)])
"""


def test_a_container_and_the_optimizers_that_it_steps_count_as_one(command):
    found = diagnose(script(CONTAINER) + ENDS_BEFORE_ITS_UPDATE, command)
    assert where(found) == (3, "forward", "root")


@pytest.mark.parametrize("spare", ["", "spare = torch.optim.SGD(model.b.parameters())"])
def test_the_script_may_go_on_with_a_containers_parts(spare, command):
    text = f"""
    {spare}
    for step in range(6):
        opt.zero_grad(); model(torch.randn(8, 4), step == 4).mean().backward()
        for own in opt.parts if step >= 2 else [opt]: own.step()
"""
    assert where(diagnose(script(CONTAINER + text), command)) == (4, "forward", "root")


def test_an_optimizer_that_is_never_stepped_does_not_hold_back_the_last_step(command):
    text = """
        spare = torch.optim.SGD(model.b.parameters())
    """
    assert where(diagnose(script(text) + ENDS_BEFORE_ITS_UPDATE, command)) == (3, "forward", "root")


def test_the_first_model_call_may_be_under_inference_mode(command):
    text = """
        with torch.inference_mode():
            model(x)
        for step in range(6):
            opt.zero_grad(); model(torch.randn(8, 4), step == 3 and bad).mean().backward(); opt.step()
    """
    assert clean(diagnose("bad = False" + script(text), command)) == 6
    assert where(diagnose("bad = True" + script(text), command)) == (3, "forward", "root")


def test_a_model_may_be_traced_before_its_first_call(command):
    text = """
        traced = torch.jit.trace(lambda x: x * 0.5 + 0.25, x)
        for step in range(6):
            opt.zero_grad(); model(traced(x), step == 3 and bad).mean().backward(); opt.step()
    """
    needs_torchscript(text)
    assert clean(diagnose("bad = False" + script(text), command)) == 6
    assert where(diagnose("bad = True" + script(text), command)) == (3, "forward", "root")
