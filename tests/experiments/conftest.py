import threading

import pytest


@pytest.fixture(autouse=True)
def without_the_threads_of_earlier_tests(monkeypatch):
    """Some experiments are made only if no other thread runs, and libraries leave idle ones."""
    earlier, count = threading.active_count() - 1, threading.active_count
    monkeypatch.setattr(threading, "active_count", lambda: max(1, count() - earlier))
