"""A session over a `with` block of the present process."""

from __future__ import annotations

import contextlib
from types import TracebackType

from nandiag.compat import compiling, names
from nandiag.engine.session import Session
from nandiag.errors import UsageError
from nandiag.loop.monitor import StateRestorer
from nandiag.protocol import Answer, Job


class _Stop(BaseException):
    """Leaves the block past the `except Exception` clauses inside it."""


class Block:
    answer: Answer

    def __init__(self, job: Job, restorer: StateRestorer | None = None) -> None:
        self._job, self._restorer = job, restorer

    def __enter__(self) -> Block:
        if reason := names.unsupported():
            raise UsageError(reason)
        self._session = Session(self._job, self._stop, restorer=self._restorer)
        self._session.monitor.registry.overlook_existing()
        with contextlib.ExitStack() as undo:
            if self._job.command != "watch":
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
    ) -> bool:
        session, stopped = self._session, not self._session.monitor.active
        with self._undo:
            if not stopped:
                with contextlib.suppress(_Stop):
                    session.look_once_more(error, ())
            failed = not stopped and not isinstance(error, SystemExit)
            self.answer = session.conclude(error if failed else None)
        del self._session, self._undo
        return isinstance(error, _Stop)
