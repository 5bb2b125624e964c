"""Give the verdict to everyone who asked: the terminal, files, and CI."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nandiag import files
from nandiag.cli.options import Options
from nandiag.diagnosis import Diagnosis
from nandiag.render import github, html, junit, terminal


def deliver(diagnosis: Diagnosis, options: Options, out: Path, staged: str | None) -> int:
    """A file that can't be written becomes a note: the diagnosis itself is never lost to that."""
    if diagnosis.verdict == "nonfinite":
        try:
            files.publish(out, files.as_json(diagnosis), Path(staged) if staged else None)
        except OSError as error:
            next_command = None if diagnosis.checkpoint else diagnosis.next_command
            diagnosis = replace(diagnosis, checkpoint=None, next_command=next_command)
            diagnosis = _failed(diagnosis, out, error)
    formats: list[tuple[str | None, Callable[[Diagnosis], str]]] = [
        (options.html, html.page),
        (options.junit, junit.document),
        (options.json, files.as_json),
    ]
    for name, render in formats:
        try:
            if name:
                files.write_whole(Path(name), render(diagnosis))
        except OSError as error:
            diagnosis = _failed(diagnosis, name, error)
    _show(diagnosis, options.verbose)
    return diagnosis.exit_code


def _failed(diagnosis: Diagnosis, where: object, error: OSError) -> Diagnosis:
    return replace(
        diagnosis, notes=(f"Could not write {where}: {error.strerror}.", *diagnosis.notes)
    )


def _show(diagnosis: Diagnosis, verbose: bool) -> None:
    if sys.stdout is None:  # Started with `>&-`.
        return
    try:
        if os.getenv("GITHUB_ACTIONS") == "true":
            _tell_github(diagnosis)
        terminal.show(diagnosis, sys.stdout, verbose=verbose)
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


def stay_quiet(diagnosis: Diagnosis) -> int:
    """Another rank reports. Let it go first: the launcher ends all ranks at the first failure."""
    if diagnosis.exit_code:
        time.sleep(1)
    return diagnosis.exit_code


def with_next_command(diagnosis: Diagnosis, words: list[object]) -> Diagnosis:
    """The last line of a report is the command to run next."""
    if not words:
        return diagnosis
    program = "python -m nandiag" if sys.argv[0].endswith("__main__.py") else "nandiag"
    return replace(diagnosis, next_command=f"{program} {shlex.join(map(str, words))}")
