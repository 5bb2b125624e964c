"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

from nandiag import files
from nandiag.diagnosis import Diagnosis
from nandiag.errors import UsageError
from nandiag.internals import compiling, names
from nandiag.job import Job
from nandiag.render import terminal
from nandiag.session.session import Session
from nandiag.tape import replaying


class NonFiniteError(FloatingPointError):
    """A NaN or Inf did harm. The message is the report; `diagnosis` has the JSON report's fields."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis

    def __str__(self) -> str:
        return terminal.text(self.diagnosis)


class _Stop(BaseException):
    """Leaves the block past the `except Exception` clauses inside it."""


class diagnose:
    """Check the training code in a `with` block, and raise NonFiniteError at the first harm.

    Afterwards `diagnosis` holds the verdict, also a clean one. With `out`, a fault's report and
    checkpoint are written into that folder.
    """

    diagnosis: Diagnosis

    def __init__(self, *, ignore: Sequence[str] = (), out: str | os.PathLike[str] | None = None):
        self._out = None if out is None else Path(out)
        staging = self._out and files.staging_prefix(self._out)
        patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        self._job = Job(folder=os.getcwd(), ignore=patterns, staging=staging)

    def __enter__(self) -> diagnose:
        if reason := names.unsupported():
            raise UsageError(reason)
        self._session = Session(self._job, self._stop)
        with ExitStack() as undo:
            compiling.force_eager(undo)  # For what was compiled before the block.
            self._session.install(undo)
            self._undo = undo.pop_all()
        return self

    def _stop(self) -> None:
        self._session.retire()
        raise _Stop

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        session = self._session
        error = None if isinstance(error, _Stop) else error
        with self._undo:
            try:
                if session.supervisor.active:
                    session.look_once_more(error, ())
            except _Stop:
                pass
            answer = session.conclude(error)
        del self._session, self._undo
        self.diagnosis = answer.diagnosis
        if self.diagnosis.verdict != "nonfinite":
            return
        if self._out:
            staged = Path(answer.staged) if answer.staged else None
            path = staged and str(self._out / files.CHECKPOINT)
            self.diagnosis = replace(self.diagnosis, checkpoint=path)
            files.publish(self._out, files.as_json(self.diagnosis), staged)
        raise NonFiniteError(self.diagnosis) from error


def operands(checkpoint: str | os.PathLike[str], *, device: str = "cpu") -> dict[str, Any]:
    """The culprit op's arguments, by their names in its schema, and its output as "result"."""
    return replaying.culprit_operands(Path(checkpoint), device)
