"""`pytest --nandiag`: check each test by itself. Without the flag, torch is not even imported."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

import nandiag


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nandiag")
    # Whole words, since an option with an optional value would swallow the path after it.
    for mode, flags, text in (
        ("run", ("--nandiag", "--nandiag=run"), "fail each test in which a NaN or Inf does harm"),
        ("watch", ("--nandiag=watch",), "the same, at nearly full speed"),
    ):
        group.addoption(*flags, dest="nandiag", action="store_const", const=mode, help=text)


def pytest_configure(config: pytest.Config) -> None:
    marker = "nandiag(check=True, ignore=()): leave a test, or some of its values, unchecked"
    config.addinivalue_line("markers", marker)
    if mode := config.getoption("nandiag"):
        config.pluginmanager.register(_Checker(mode))


class _Checker:
    """Its hooks are wrappers of the old kind, which every pytest can load."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._report: str | None = None  # Of the test that has just run.

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        marker = item.get_closest_marker("nandiag")
        options = dict(marker.kwargs) if marker else {}
        if not options.pop("check", True):
            yield
            return
        block = nandiag.diagnose(mode=self._mode, **options).__enter__()
        outcome = yield
        try:
            block.__exit__(*(outcome.excinfo or (None, None, None)))
        except nandiag.NonFiniteError as error:
            self._report = str(error)
        for sentence in block.diagnosis.unobserved:
            item.warn(pytest.PytestWarning(f"nandiag: {sentence}"))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        """Put the report in place here, since unittest catches whatever ends its test."""
        outcome = yield
        if self._report:
            result = outcome.get_result()
            result.outcome, result.longrepr, self._report = "failed", self._report, None
