"""What is concluded from a script's source about the place at which it calls `here()`."""

import linecache
import sys
import textwrap
from pathlib import Path

import pytest

from nandiag import frames
from nandiag.source import flow, guards, loops, nan_tests, reactions

pytestmark = pytest.mark.usefixtures("scratch")


class Reached(BaseException):
    pass


def stack_of(source):
    """Run the source until it calls `here`, and return its own frames at that point."""
    path = Path("script.py").resolve()
    path.write_text(textwrap.dedent(source))
    linecache.clearcache()
    frames._frame.cache_clear()

    def here():
        raise Reached(frames.capture(sys._getframe(1), stop=stack_of.__code__))

    with pytest.raises(Reached) as reached:
        exec(compile(path.read_text(), str(path), "exec"), {"here": here, "isnan": bool})
    return reached.value.args[0]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(): return here()\nfor _ in [0]:\n  if f(): break", "STOPS"),
        ("def f():\n  for _ in [0]:\n    if here(): return\nf()", "STOPS"),
        ("go = True\nwhile go:\n  go = here()", "STOPS"),
        ("def f():\n  if here(): s.stop = True\nfor _ in [0]:\n  f()\n  if s.stop: break", "STOPS"),
        ("for _ in [0]:\n  if here():\n    if n > 3: break", "MAY_STOP"),
        ("for _ in [0]:\n  x = here()\n  if isnan(x): continue\n  if late: break", "SKIPS"),
        ("for _ in [0]:\n  if not isnan(here()):\n    if late: break", "SKIPS"),
        ("for _ in [0]:\n  try:\n    if here(): raise E\n  except OSError: pass", "SKIPS"),
        ("for _ in [0]:\n  print(here())\n  break", "NONE"),
        ("t = 0\nfor _ in [0]:\n  t += here()\n  if t > 9: break", "NONE"),
    ],
)
def test_the_reaction_to_a_bad_value(source, expected):
    assert reactions.reaction_to(stack_of(source)).name == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("here()\nloss.backward()", True),
        ("def train(): loss.backward()\ndef prepare(): here()\nprepare()\ntrain()", True),
        ("here()\nself.trainer.train()", True),
        ("here()\nmodel.train()", False),
        ("here()\ndef train(): loss.backward()", False),
        ("if True:\n  here()\nelse:\n  trainer.fit()", False),
    ],
)
def test_trains_later(source, expected):
    assert loops.trains_later(stack_of(source)) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("n = here()\nm = n + 1\nif m: pass", True),
        ("y = 1 if here() else 2", True),
        ("def f(): return here()\nfor _ in range(f()): pass", True),
        ("def f():\n  global n\n  n = here()\nf()\nassert n", True),
        ("def f(d): d['n'] = here()\nd = {}\nf(d)\nif d['n']: pass", True),
        ("total = here()\nif other: print(total)", False),
        ("if 1 > 0: print(here())", False),
        ("with open(__import__('os').devnull) as f: print(here())", False),
        ("def f(): print(here())\nif f(): pass", False),
    ],
)
def test_whether_a_value_is_tested(source, expected):
    assert flow.flow_from(stack_of(source)).is_tested == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for _ in [0]:\n  if isnan(here()): break", True),
        ("assert not isnan(here())", True),
        ("try:\n  for _ in [0]:\n    assert not isnan(here())\nexcept OSError: pass", True),
        ("for _ in [0]:\n  if isnan(here()): continue", False),
        ("for _ in [0]:\n  try:\n    assert not isnan(here())\n  except OSError: pass", False),
    ],
)
def test_gives_up_at(source, expected):
    assert guards.gives_up_at(stack_of(source)) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("loss = here()\nif isnan(loss): pass", True),
        ("loss = here()\nvalue = float(loss)\nok = value == value", True),
        ("loss = here()\nloss = 0\nif isnan(loss): pass", False),
        ("loss = here()\nprint(loss)", False),
    ],
)
def test_whether_a_loss_is_tested_for_nan(source, expected):
    assert nan_tests.is_tested(stack_of(source)) == expected
