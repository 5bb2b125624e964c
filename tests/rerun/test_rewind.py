"""A step that runs a second time leaves the job as it was, whatever state its code keeps."""

import runpy
from pathlib import Path

import pytest
import torch
from running import inside, line_of, write

from nandiag.protocol import Search

pytestmark = pytest.mark.usefixtures("scratch")

JOB = """
import array, collections, functools, itertools, logging, queue, threading, types
import numpy as np
class Slots:
    __slots__ = ("n", "later")
class Net(nn.Linear):
    shared = 0
    def forward(self, x):
        global calls
        {use}
        return super().forward(x.log()) * (1 + n / 100)
def counter():
    n = 0
    def count():
        nonlocal n
        n += 1
        return n
    return count
model, calls = Net(4, 1), 0
{setup}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    loss = model(torch.rand(8, 4) + 1 - 2 * (step == BAD)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    if loss.isfinite():
        optimizer.step()
torch.save(model.weight, "end.pt")
"""
COPIED = {
    "NumPy array": ("model.s = np.zeros(1)", "self.s += 1; n = self.s[0]"),
    "Python array": ("model.s = array.array('i')", "self.s.append(0); n = len(self.s)"),
    "counter": ("model.s = itertools.count()", "n = next(self.s)"),
    "long list": ("model.s = [0] * 5000", "self.s.append(0); n = len(self.s) - 5000"),
    "deep in containers": (
        "model.s = [[[[[[[[{'n': 0}]]]]]]]]",
        "d = self.s[0][0][0][0][0][0][0][0]; d['n'] += 1; n = d['n']",
    ),
    "dict subclass": (
        "model.s = type('D', (collections.OrderedDict,), {})()",
        "self.s[len(self.s)] = 0; n = len(self.s)",
    ),
    "slots": ("model.s = Slots(); model.s.n = 0", "self.s.n += 1; self.s.later = n = self.s.n"),
    "class variable": ("", "Net.shared += 1; n = Net.shared"),
    "global variable": ("", "calls += 1; n = calls"),
    "closure": ("model.s = functools.partial(counter())", "n = self.s()"),
    "bound method": ("seen = []; model.s = seen.append", "self.s(0); n = len(self.s.__self__)"),
    "library object": ("model.s = collections.UserList()", "self.s.append(0); n = len(self.s)"),
    "tensor through NumPy": ("model.s = torch.zeros(1)", "self.s.numpy()[0] += 1; n = self.s + 0"),
    "large tensor": ("model.s = torch.zeros(1 << 20)", "self.s[7] += 1; n = self.s[7] + 0"),
    "weight written in forward": ("", "self.weight.data.mul_(0.9); n = 0"),
    "gradient hook": (
        "seen = []; model.weight.register_hook(lambda g: seen.append(0) or g / len(seen))",
        "n = 0",
    ),
    "thread-local": ("model.s = threading.local(); model.s.n = 0", "self.s.n += 1; n = self.s.n"),
    "result of a cached function": (
        "model.s = functools.lru_cache(lambda: [])",
        "self.s().append(0); n = len(self.s())",
    ),
    "module that is imported in forward": (
        "import sys; sys.modules['own'] = types.ModuleType('own'); import own as o\n"
        "o.n, o.__file__ = 0, 'own.py'; del o",
        "import own; own.n += 1; n = own.n",
    ),
    "variable of a library": (
        "import sys; library = sys.modules['library'] = types.ModuleType('library')\n"
        "exec('seen = []\\ndef count(): seen.append(0); return len(seen)', vars(library))\n"
        "model.s = library.count\n"
        "model.s.__code__ = model.s.__code__.replace(co_filename='site-packages/a.py')",
        "n = self.s()",
    ),
    "own generator": ("model.s = np.random.default_rng(0)", "n = self.s.random()"),
}
NOT_COPIED = {
    "generator": ("model.s = (n for n in range(9999))", "n = next(self.s)"),
    "iterator in a tuple": ("model.s = (itertools.cycle(range(7)),)", "n = next(self.s[0])"),
    "queue": ("model.s = queue.Queue()", "self.s.put(0); n = self.s.qsize()"),
    "file that is read": ("model.s = open(__file__)", "n = ord(self.s.read(1))"),
    "file that is removed": (
        "import os; open('old', 'w').close()",
        "os.remove('old'); open('old', 'w').close(); n = 0",
    ),
    "other program": ("import os", "n = os.system('true')"),
    "large NumPy array": ("model.s = np.zeros(1 << 22)", "self.s[0] += 1; n = self.s[0]"),
}
STATES = COPIED | NOT_COPIED


def ends_as_under_python(name, bad, **options):
    setup, use = STATES[name]
    runpy.run_path(write(JOB.format(setup=setup, use=use).replace("BAD", str(bad))))
    expected = torch.load("end.pt")
    Path("end.pt").unlink()
    found = inside(**options)
    assert torch.equal(torch.load("end.pt"), expected)
    return found


@pytest.mark.parametrize("name", STATES)
def test_a_job_that_goes_on_after_a_fault(name):
    found = ends_as_under_python(name, 4, command="watch", on_fault="continue")
    assert found.fault.step == 4
    if name in COPIED:
        assert found.fault.origin.line == line_of("x.log()")
    else:
        assert found.fault.origin is None and "could not pin the origin" in found.notes[0]


@pytest.mark.parametrize("name", STATES)
def test_a_healthy_job_under_probe(name):
    found = ends_as_under_python(name, -1, command="probe", steps=99, search=Search(budget=0.5))
    assert bool(found.probe.trials) == (name in COPIED)
    assert name in COPIED or found.verdict == "inconclusive"


def test_a_job_that_stops_gets_its_origin_although_it_uses_a_generator():
    setup, use = NOT_COPIED["generator"]
    write(JOB.format(setup=setup, use=use).replace("BAD", "4"))
    assert inside(command="watch").fault.origin.line == line_of("x.log()")


@pytest.mark.parametrize("on_fault", ["stop", "continue"])
def test_what_a_model_writes_and_logs_is_written_once(on_fault):
    setup = "model.f = open('held', 'w', 1); log = logging.Logger('own'); model.log = log.error\n"
    setup += "log.addHandler(logging.FileHandler('logged'))"
    use = "print(file=self.f); self.log(''); n = 0; calls += 1\n"
    use += "        with open('opened', 'a') as f: print(file=f)\n"
    use += "        torch.save(x, f'saved-{len(os.listdir())}')"
    write("import os" + JOB.format(setup=setup, use=use).replace("BAD", "7"))
    assert inside(command="watch", on_fault=on_fault).fault.origin.step == 7
    assert [Path(name).read_text() for name in ("held", "logged", "opened")] == ["\n" * 8] * 3
    assert len(list(Path().glob("saved-*"))) == 8


def test_probe_is_not_clean_if_one_of_two_models_could_never_be_tried():
    write("""
        class Cycling(nn.Linear):
            scales = (n for n in range(99))
            def forward(self, x):
                return super().forward(x) * next(self.scales)
        models = nn.Linear(4, 1), Cycling(4, 1)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for x in torch.randn(5, 8, 4):
            for model, optimizer in zip(models, optimizers):
                model(x).mean().backward()
                optimizer.step()
    """)
    found = inside(command="probe", search=Search(budget=1))
    assert found.probe.trials and found.verdict == "inconclusive"
    assert "generator, which can't be copied" in found.message


def test_a_signal_during_the_second_run_is_handled_after_it():
    setup = """import signal; model.s = []
signal.signal(signal.SIGUSR1, lambda *_: model.s.append(0))"""
    use = "n = 0; torch.is_anomaly_enabled() and signal.raise_signal(signal.SIGUSR1)"
    source = JOB.format(setup=setup, use=use).replace("BAD", "4")
    write(source + "signal.signal(signal.SIGUSR1, signal.SIG_DFL); assert model.s == [0]")
    assert inside(command="watch", on_fault="continue").message is None


def test_another_thread_keeps_using_what_the_second_run_may_not():
    setup = """model.s, got, done = queue.Queue(), [], threading.Event()
def feed():
    while not done.wait(0.001):
        model.s.put(0); got.append(model.s.get())
thread = threading.Thread(target=feed); thread.start()"""
    source = JOB.format(setup=setup, use="n = 0").replace("BAD", "4")
    write(source + "assert thread.is_alive(); done.set(); thread.join(); assert got")
    found = inside(command="watch", on_fault="continue")
    assert found.fault.origin.step == 4 and found.message is None
