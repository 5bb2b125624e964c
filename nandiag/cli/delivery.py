"""Give the verdict to everyone who asked: the terminal, files, and CI."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from nandiag import files
from nandiag.cli.options import Options
from nandiag.diagnosis import Diagnosis
from nandiag.render import github, html, junit, terminal, wording

Lines = tuple[str, ...]


class Reports:
    """Delivers one command's verdict: once, or also at the faults that the script goes on after.

    A file that can't be written becomes a note: the diagnosis itself is never lost to that.
    """

    def __init__(self, options: Options, out: Path) -> None:
        self._options, self._out = options, out
        self._published: tuple[str, str | None] | None = None  # Its text, and what was staged.
        self._shown: Diagnosis | None = None

    def deliver(self, diagnosis: Diagnosis, staged: str | None = None, sample: Lines = ()) -> int:
        """Write the files and show the report. Returns the exit code. No file gets the `sample`."""
        diagnosis = self.write(diagnosis, staged)
        _show(diagnosis, self._options.verbose, sample)
        return diagnosis.exit_code

    def deliver_interim(self, diagnosis: Diagnosis, staged: str | None) -> None:
        """Report while the script goes on: the first fault in full, each later one in a line."""
        diagnosis = self.write(diagnosis, staged, streams_too=False)
        shown, self._shown = self._shown, diagnosis
        with _printing():
            if shown is None:
                terminal.show(diagnosis, sys.stdout, verbose=self._options.verbose)
            for fault in diagnosis.later_faults[len(shown.later_faults) :] if shown else ():
                print(f"nandiag: {wording.printable(wording.later_fault(fault, diagnosis))}")

    def deliver_stop(self, diagnosis: Diagnosis, staged: str | None) -> None:
        """Give a later fault that has stopped the job a report and a checkpoint of its own."""
        without_files = replace(self._options, html=None, junit=None, json=None)
        Reports(without_files, self._out).deliver(diagnosis, staged)

    def write(
        self, diagnosis: Diagnosis, staged: str | None, streams_too: bool = True
    ) -> Diagnosis:
        """Write the files, and show nothing."""
        options = self._options
        if diagnosis.verdict == "nonfinite":
            try:
                diagnosis = self._publish(diagnosis, staged)
            except OSError as error:
                next_command = None if diagnosis.checkpoint else diagnosis.next_command
                diagnosis = replace(diagnosis, checkpoint=None, next_command=next_command)
                diagnosis = _failed(diagnosis, self._out, error)
        formats: list[tuple[str | None, Callable[[Diagnosis], str]]] = [
            (options.html, html.page),
            (options.junit, junit.document),
            (options.json, files.as_json),
        ]
        for name, render in formats:
            try:
                if name and (streams_too or not files.is_stream(Path(name))):
                    files.write_whole(Path(name), render(diagnosis))
            except OSError as error:
                diagnosis = _failed(diagnosis, name, error)
        return diagnosis

    def _publish(self, diagnosis: Diagnosis, staged: str | None) -> Diagnosis:
        """Put the fault's files in `out`, or update a published report wherever it now lies."""
        text, was_staged = self._published or ("", "")
        if found := was_staged == staged and files.find_report(self._out, text):
            report, checkpoint = found
            if diagnosis.checkpoint and diagnosis.checkpoint != str(checkpoint):
                old, new = shlex.quote(diagnosis.checkpoint), shlex.quote(str(checkpoint))
                command = diagnosis.next_command and diagnosis.next_command.replace(old, new, 1)
                diagnosis = replace(diagnosis, checkpoint=str(checkpoint), next_command=command)
            files.write_whole(report, files.as_json(diagnosis))
        else:
            if staged and not os.path.exists(staged):  # Published before, and moved away since.
                diagnosis, staged = replace(diagnosis, checkpoint=None, next_command=None), None
            files.publish(self._out, files.as_json(diagnosis), Path(staged) if staged else None)
        self._published = files.as_json(diagnosis), staged
        return diagnosis


def _failed(diagnosis: Diagnosis, where: object, error: OSError) -> Diagnosis:
    return replace(
        diagnosis, notes=(f"Could not write {where}: {error.strerror}.", *diagnosis.notes)
    )


def _show(diagnosis: Diagnosis, verbose: bool, sample: Lines) -> None:
    with _printing():
        if os.getenv("GITHUB_ACTIONS") == "true":
            _tell_github(diagnosis)
        terminal.show(diagnosis, sys.stdout, verbose=verbose, sample=sample)


@contextlib.contextmanager
def _printing() -> Iterator[None]:
    if sys.stdout is None:  # Started with `>&-`.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        yield
        sys.stdout.flush()
    except (OSError, SystemExit):  # The reader has gone, as after `| head`. Rich exits on that.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _tell_github(diagnosis: Diagnosis) -> None:
    if annotation := github.annotation(diagnosis, Path(os.getenv("GITHUB_WORKSPACE", "."))):
        sys.stdout.buffer.write(f"\n{annotation}\n".encode(errors="replace"))
    if summary := os.getenv("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(github.summary(diagnosis))
        except OSError as error:
            print(f"nandiag: could not write the step summary: {error.strerror}", file=sys.stderr)


def stay_quiet(diagnosis: Diagnosis) -> None:
    """Wait for the rank that reports, since the launcher ends all ranks at the first failure."""
    if diagnosis.exit_code:
        time.sleep(1)


def with_next_command(diagnosis: Diagnosis, words: list[object]) -> Diagnosis:
    """Add the command to run next, which is the last line of a report."""
    if not words:
        return diagnosis
    return replace(diagnosis, next_command=f"{own_name()} {shlex.join(map(str, words))}")


def own_name() -> str:
    """How the user starts nandiag."""
    return "python -m nandiag" if sys.argv[0].endswith("__main__.py") else "nandiag"
