import logging
import multiprocessing
import signal

import pytest
import torch

from nandiag import debugging

pytest.register_assert_rewrite("known_answers")
torch.set_num_threads(1)
# Scripts run inside this process, and a fork server would keep the first one's code.
multiprocessing.set_start_method("fork")
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Bugs(logging.Handler):
    def __init__(self):
        super().__init__(debugging.BUG)
        self.seen = []

    def emit(self, record):
        if record.levelno == debugging.BUG:
            self.seen.append(self.format(record))


@pytest.fixture(autouse=True)
def swallowed_bugs():
    """A rule that raises costs a user only the explanation, but it fails the test."""
    log, bugs = logging.getLogger("nandiag"), Bugs()
    log.setLevel(debugging.BUG)
    log.addHandler(bugs)
    yield bugs.seen
    log.removeHandler(bugs)
    assert not bugs.seen, bugs.seen[0]


@pytest.fixture(autouse=True)
def no_mode_is_left_behind():
    before = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    yield
    assert (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()) == before


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Scripts and their files go into a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["run", "watch"])
def command(request, scratch):
    return request.param


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A GPU, or the CPU on the path that accelerators take. Scripts find it in `DEVICE`."""
    monkeypatch.setenv("DEVICE", request.param)
    if request.param == "cpu":
        monkeypatch.setenv("NANDIAG_DEFER_CHECKS", "1")
    return request.param
