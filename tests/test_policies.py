"""A session under a policy other than the commands' own, which stop at the first harm."""

import gc
from contextlib import ExitStack

import torch
from torch import nn

from nandiag.engine.session import Ending, Session
from nandiag.protocol import ScriptRequest


class GoOn:
    goes_on = False

    def __init__(self):
        self.harms, self.limits, self.monitor = [], 0, None

    def on_harm(self, incident):
        harm = incident.harms[0]
        step = self.monitor.counter.step(harm.site.moment)
        origin = incident.checks[0].provenances[0].origin
        self.harms.append((step, harm.reached, origin.op, self.monitor.cancel_update()))

    def on_limit(self):
        self.limits += 1

    def on_progress(self, steps):
        pass


def train(steps, bad=(), left_out=()):
    """In a bad step the loss is finite, and the slope of its square root is not."""
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in range(steps):
        if step not in left_out:
            optimizer.zero_grad()
            (model(torch.ones(2)).square() * float(step not in bad)).sqrt().sum().backward()
            optimizer.step()
    return model.weight.tolist()


def under(policy, request, run):
    session = Session(request, policy)
    policy.monitor = session.monitor
    gc.collect()
    session.monitor.registry.overlook_existing()
    with ExitStack() as undo:
        session.install(undo)
        result = run()
        return result, session.conclude(Ending()).diagnosis


def test_training_goes_on_after_each_fault_without_its_update(command):
    policy = GoOn()
    weights, diagnosis = under(policy, ScriptRequest(command), lambda: train(7, bad=(2, 5)))
    assert policy.harms == [(step, "gradient", "aten.div.Tensor", True) for step in (2, 5)]
    assert weights == train(7, left_out=(2, 5))
    assert (diagnosis.verdict, diagnosis.steps_run) == ("clean", 7)  # The incidents were dropped.


def test_a_limit_is_lifted_if_the_policy_returns(command):
    policy = GoOn()
    _, diagnosis = under(policy, ScriptRequest(command, steps=2), lambda: train(5))
    assert (policy.limits, diagnosis.steps_run) == (1, 5)
