"""nandiag inside a real pytest and a real Jupyter kernel."""

import html
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import run_kernel
from running import environment

pytestmark = pytest.mark.usefixtures("scratch")

SUITE = """
import sys
import pytest

def train(distance):
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (model(torch.ones(2)).abs() * distance).sqrt().backward()
    optimizer.step()

def test_costs_nothing_without_the_flag(request):
    assert request.config.getoption("nandiag") or "torch" not in sys.modules

def test_nan():
    train(0)

def test_sound_after_it():
    train(1)

@pytest.mark.nandiag(check=False)
def test_meant_to():
    train(0)

class Old(__import__('unittest').TestCase):
    def test_nan(self):
        train(0)

def test_skips():
    pytest.skip()

def test_own_failure():
    assert train(1) == "something else"
"""


@pytest.mark.parametrize("flags", [[], ["--nandiag"], ["--nandiag=watch"]])
def test_pytest_checks_each_test_by_itself(flags):
    Path("test_it.py").write_text(SUITE)
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "nandiag.pytest_plugin",
        *flags,
        "test_it.py",
        "-rN",
    ]
    env = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", CI="")
    out = subprocess.run(words, env=env, capture_output=True, text=True).stdout
    assert ("3 failed, 3 passed, 1 skipped" if flags else "1 failed, 5 passed, 1 skipped") in out
    assert (out.count("test_it.py:9 in train"), "something else" in out) == (2 * bool(flags), True)


CELLS = [
    """import torch, nandiag
def build():
    global model, optimizer
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)""",
    """def train():
    optimizer.zero_grad()
    (model(torch.ones(2)) * 0).sqrt().backward()
    optimizer.step()
build(); train()""",
    "with nandiag.diagnose():\n    train()",
    "build()\nwith nandiag.diagnose() as block:\n    train()",
    "block.diagnosis",
]


def test_a_notebook_shows_the_page_with_cells_as_places():
    shown = []
    with run_kernel(env=environment()) as client:
        for cell in CELLS:
            messages = []
            client.execute_interactive(cell, output_hook=messages.append, timeout=240)
            shown.append([m["content"]["data"] for m in messages if "data" in m["content"]])
    (ruined,), (fresh,), (again,) = shown[2:]
    assert "as in an earlier cell" in ruined["text/html"] and "loaded" not in ruined["text/html"]
    assert "In[2]:3 in train" in html.unescape(fresh["text/html"]) and again == fresh
    assert again["text/plain"].startswith("<Diagnosis: NaN at step 0")
    assert "\n" not in again["text/plain"]
