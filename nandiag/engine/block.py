"""A session over a `with` block of the present process."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import NoReturn

from nandiag.engine.policies import Owner
from nandiag.engine.session import Ending, Session
from nandiag.loop.monitor import StateRestorer
from nandiag.protocol import Answer, ScriptRequest


class _Stop(BaseException):
    """Leaves the block past the `except Exception` clauses inside it."""


class Block:
    """Follows the code in a `with` block. Afterwards `answer` holds the diagnosis."""

    answer: Answer

    def __init__(self, request: ScriptRequest, restorer: StateRestorer | None = None) -> None:
        self._request, self._restorer = request, restorer

    def __enter__(self) -> Block:
        self._session = Session(self._request, Owner(self._stop), self._restorer)
        self._session.monitor.registry.overlook_existing()
        with contextlib.ExitStack() as undo:
            self._session.install(undo, compiled_before=True)
            self._undo = undo.pop_all()
        return self

    def _stop(self) -> NoReturn:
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
            self.answer = session.conclude(Ending(error if failed else None))
        del self._session, self._undo
        return isinstance(error, _Stop)
