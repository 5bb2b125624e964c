"""A pytest plugin that keeps a table of the tests' outcomes at the end of a Markdown file.

Every test starts as not run, and the file is written anew after each one. So the table is whole and
true whenever pytest is stopped.
"""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import pytest

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--table", type=Path, help="the file that gets the table")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the first process.
        config.pluginmanager.register(Table(config.getoption("table")))


class Table:
    def __init__(self, path: Path) -> None:
        self.path, self.heading = path, path.read_text(encoding="utf-8")
        self.rows: dict[str, tuple[str, str]] = {}  # Each test's outcome and note.
        self.details: list[str] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.expect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.expect(ids)

    def expect(self, tests: list[str]) -> None:
        self.rows = dict.fromkeys(tests, (NOT_RUN, "not reached")) | self.rows
        self.write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note how a test's setup, call or teardown ended, and what it gave `record_property`."""
        test = report.nodeid
        if report.failed:
            self.rows[test] = FAILED, "see below"
        elif report.skipped:
            self.rows[test] = NOT_RUN, report.longrepr[2].removeprefix("Skipped: ")
        elif report.when == "setup":
            self.rows[test] = NOT_RUN, "started, but did not finish"
        elif report.when == "call":
            self.rows[test] = PASSED, f"{report.duration:.0f} s"
        facts = report.user_properties if report.when == "call" else []
        lines = [f"{name}: {value}" for name, value in facts]
        lines += [report.longreprtext] if report.failed else []
        if lines:
            self.details += [f"### {Path(test).name}\n", "```", *lines, "```\n"]
        self.write()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Fail a run in which every test was skipped."""
        if not self.counts()[PASSED]:
            session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED

    def counts(self) -> Counter[str]:
        return Counter(outcome for outcome, _ in self.rows.values())

    def write(self) -> None:
        counts = self.counts()
        lines = ["| check | outcome | note |", "|---|---|---|"]
        for test, (outcome, note) in self.rows.items():
            lines.append(f"| {Path(test).name} | {outcome} | {' '.join(note.split())} |")
        total = f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} not run."
        text = "\n".join([*lines, "", *self.details, total])
        self.path.write_text(f"{self.heading}{text}\n\n", encoding="utf-8")
