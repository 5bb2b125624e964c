"""A small model with a known fault, and what tests ask of its diagnosis."""

import textwrap

import pytest
import torch

# `Root` takes the square root of a negative number when its input is marked.
MODEL = """
class Root(nn.Module):
    def forward(self, x, bad=False):
        return (x.square() + (-9 if bad else 1)).sqrt()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.root, self.b = nn.Linear(4, 4), Root(), nn.Linear(4, 1)
    def forward(self, x, bad=False):
        return self.b(self.root(self.a(x), bad))
model = Net()
opt = torch.optim.AdamW(model.parameters())
x = torch.randn(8, 4)
"""


def script(text):
    return MODEL + textwrap.dedent(text)


def needs_torchscript(text):
    if "torch.jit." in text and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")


def where(found):
    assert found.verdict == "nonfinite", (found.verdict, found.message, found.notes)
    assert found.fault.origin, found.notes
    origin = found.fault.origin
    return origin.step, origin.phase, origin.layer


def clean(found):
    assert (found.verdict, found.message) == ("clean", None), found.fault
    assert not [note for note in found.notes if "could not" in note]
    return found.steps_run


LOOP = """
for step in range(6):
    loss = {loss}
    opt.zero_grad(); loss.backward(); opt.step()
"""
