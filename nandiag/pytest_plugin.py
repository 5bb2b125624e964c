"""`pytest --nandiag`: check each test by itself. Without the flag, torch is not even imported."""

from __future__ import annotations

from collections.abc import Generator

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
    def __init__(self, mode: str) -> None:
        self._mode = mode

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        marker = item.get_closest_marker("nandiag")
        options = dict(marker.kwargs) if marker else {}
        if not options.pop("check", True):
            return (yield)
        block = nandiag.diagnose(mode=self._mode, **options)  # type: ignore[arg-type]
        try:
            with block:
                yield
        except nandiag.NonFiniteError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        for sentence in block.diagnosis.unobserved:
            item.warn(pytest.PytestWarning(f"nandiag: {sentence}"))
        return None
