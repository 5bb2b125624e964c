"""In any mix of a loop's features, `run` and `watch` agree with each other and with Python."""

import runpy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from running import inside, line_of, write

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore")]

STEPS = 18
MODEL = """
import gc, random
class Result:
    def __init__(self, value): self.value = value
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.paths = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.drop, self.own, self.counts = nn.Dropout(0.1), random.Random(1), dict(calls=0)
        self.carried = torch.zeros(4)
    def forward(self, x, fault=None):
        self.counts["calls"] += 1
        out = self.paths[{path}](self.drop(x)) + self.carried
        if fault == "forward": out = (out - 100).log()
        if fault in ("backward", "endless"): out = (out * 0).abs().sqrt()
        if fault == "carried": self.carried = out.detach()[:0].mean(0)
        return {output}
model = Net(); weights = list(model.parameters()); optimizers = {{}}
average = {{k: v.clone() for k, v in model.state_dict().items()}}
def optimizer_of(weight):
    if weight not in optimizers: optimizers[weight] = torch.optim.Adam([weight])
    return optimizers[weight]
def call(*args):
    out = model(*args)
    return getattr(out, "value", out)
"""
LINES = {"forward": ".log()", "backward": ".sqrt()", "endless": ".sqrt()", "carried": ".mean(0)"}
UPDATES = {
    "sgd": "opt.step()",
    "adam": "opt.step()",
    "one each": "[optimizer_of(weight).step() for weight in weights]",
}


@dataclass
class Loop:
    path: str
    output: str
    update: str
    clearing: str
    micro_batches: int
    guarded: bool
    extras: set
    fault: str | None
    step: int

    def source(self):
        lines = [MODEL.format(path=self.path, output=self.output)]
        if self.update != "one each":
            kind = {"sgd": "SGD", "adam": "Adam"}[self.update]
            lines += [f"opt = torch.optim.{kind}(weights, lr=0.01)"]
        if "frozen" in self.extras:
            lines += ["gc.freeze()"]
        if "flop count" in self.extras:
            lines += ["with torch.no_grad(): call(torch.empty(1, 4))"]
        is_due = f"step {'>=' if self.fault == 'endless' else '=='} {self.step}"
        rows = f"0 if step == {STEPS - 1} else 6" if "empty batch" in self.extras else "6"
        body = ["model.train()", *["model.zero_grad()"] * (self.clearing == "before")]
        body += [
            f"for part in range({self.micro_batches}):",
            f"    is_last = part == {self.micro_batches - 1}",
            f"    fault = {self.fault!r} if {is_due} and is_last else None",
            f"    call(torch.randn({rows}, 4), fault).square().mean().backward()",
        ]
        test = "torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite()" if self.guarded else "True"
        body += [f"if {test}: {UPDATES[self.update]}"]
        body += ["model.zero_grad(set_to_none=False)"] * (self.clearing == "in place")
        body += ["for w in weights: w.grad = None"] * (self.clearing == "by hand")
        if "average" in self.extras:
            body += ["for k, v in model.state_dict().items(): average[k] = (average[k] + v) / 2"]
        if "evaluation" in self.extras and self.fault != "carried":
            evaluate = "F.mse_loss(call(torch.ones(2, 4)), torch.ones(2, 4)).item()"
            body += ["if step % 4 == 1:", f"    with torch.no_grad(): model.eval(); {evaluate}"]
        lines += [f"for step in range({STEPS}):", *(f"    {line}" for line in body)]
        return "\n".join([*lines, "torch.save([model.state_dict(), average], 'final.pt')"])


LOOPS = st.builds(
    Loop,
    path=st.sampled_from(["0", "self.own.randrange(3)", "self.counts['calls'] % 3"]),
    output=st.sampled_from(["out", "Result(out)"]),
    update=st.sampled_from(list(UPDATES)),
    clearing=st.sampled_from(["before", "in place", "by hand"]),
    micro_batches=st.integers(1, 3),
    guarded=st.booleans(),
    extras=st.sets(
        st.sampled_from(["frozen", "flop count", "empty batch", "average", "evaluation"])
    ),
    fault=st.sampled_from([None, *LINES]),
    step=st.integers(1, 5),
)


def final_weights():
    return torch.cat(
        [tensor.flatten() for own in torch.load("final.pt") for tensor in own.values()]
    )


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(LOOPS)
def test_run_watch_and_python_agree(loop):
    script = write(loop.source())
    runpy.run_path(script)
    plain = final_weights()
    is_handled = loop.fault is None or (loop.guarded and loop.fault == "backward")
    assert plain.isfinite().all() == (loop.guarded or loop.fault is None)
    for command in ("run", "watch"):
        found = inside(script, command)
        if is_handled:
            assert (found.verdict, found.steps_run) == ("clean", STEPS), command
            assert torch.equal(final_weights(), plain), command
        else:
            origin = found.fault and found.fault.origin
            assert origin, (command, found.verdict, found.notes)
            assert (origin.step, origin.line) == (loop.step, line_of(LINES[loop.fault])), command
