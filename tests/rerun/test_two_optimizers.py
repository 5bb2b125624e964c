"""Loops in which one step has two updates, and the second loss goes wrong in step 3."""

import pytest
from running import diagnose, line_of

pytestmark = pytest.mark.usefixtures("scratch")

SETUP = """
G, D = nn.Linear(4, 4), nn.Linear(4, 1)
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
def loss_of(out):
    return (out.square() + (-99 if step == 3 else 1)).sqrt().mean()
def guarded(optimizer):
    if all(p.grad.isfinite().all() for p in optimizer.param_groups[0]["params"]): optimizer.step()
    optimizer.zero_grad()
for step in range(6):
    fake = G(torch.randn(8, 4))
"""
FIRST = "od.zero_grad(); value = D(fake.detach()); value.square().mean().backward()"
SECOND = "og.zero_grad(); loss_of(D(fake)).backward(); og.step()"
LOOPS = {
    "no model call after the first update": f"""
    {FIRST}; od.step()
    og.zero_grad(); loss_of(fake * value.detach()).backward(); og.step()
""",
    "a gradient is logged": f"""
    {FIRST}; norm = D.weight.grad.norm().item(); od.step()
    {SECOND}
""",
    "a gradient is clamped": f"""
    {FIRST}; D.weight.grad.clamp_(-1, 1); od.step()
    {SECOND}
""",
    "a scaler": """
    od.zero_grad(); scaler.scale(D(fake.detach()).square().mean()).backward(); scaler.step(od)
    og.zero_grad(); scaler.scale(loss_of(D(fake))).backward(); scaler.step(og); scaler.update()
""",
    "two passes from one output": """
    out = D(fake); first, second = out.square().mean(), loss_of(out); od.zero_grad(); og.zero_grad()
    first.backward(inputs=list(D.parameters()), retain_graph=True)
    second.backward(inputs=list(G.parameters()))
    od.step(); og.step()
""",
    "a guard, and a discriminator in evaluation mode": f"""
    D.train(); {FIRST}; guarded(od)
    D.eval(); loss_of(D(fake)).backward(); guarded(og)
""",
    "a guard, and an optimizer that rests": """
    loss_of(fake).backward(); guarded(og)
""",
    "a guard, and a second optimizer for the same weights": """
    if not step: later = torch.optim.SGD(G.parameters())
    loss_of(fake).backward(); guarded(og)
""",
}


@pytest.mark.parametrize("on_fault", ["stop", "skip"])
@pytest.mark.parametrize("name", LOOPS)
def test_the_origin_is_found_and_one_update_is_dropped(name, on_fault, command):
    found = diagnose(SETUP + LOOPS[name], command, on_fault=on_fault)
    origin = found.fault.origin
    assert origin, found.notes
    assert (origin.step, origin.line) == (3, line_of(".sqrt()"))
    assert found.skipped_updates == 1 or on_fault == "stop"


def test_an_update_inside_a_model_is_not_blamed_on_chance():
    loop = f"""
    class Trainer(nn.Module):
        def forward(self, fake):
            {FIRST}; od.step()
            {SECOND}
    trainer = Trainer(); trainer.D = D; trainer(fake)
"""
    found = diagnose(SETUP + loop, "watch")
    assert found.fault.blame is None
    assert "an update inside a model" in " ".join(found.notes)
