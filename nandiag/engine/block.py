"""A session over a `with` block of the present process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from nandiag.compat.hooks import training
from nandiag.engine.answers import Ending
from nandiag.engine.policies import Owner
from nandiag.engine.session import Session
from nandiag.protocol import Answer, ScriptRequest
from nandiag.restore.restorer import Restorer


class _Stop(BaseException):
    """Leaves the block past the `except Exception` clauses inside it."""


class Block:
    """Follows the code in a `with` block. Afterwards `answer` holds the diagnosis."""

    answer: Answer

    def __init__(
        self,
        request: ScriptRequest,
        restorer: Restorer | None = None,
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._request, self._restorer, self._warn = request, restorer, warn

    def __enter__(self) -> Block:
        self._session = Session(self._request, Owner(self._stop, warn=self._warn), self._restorer)
        self._session.job.registry.scope.overlook_existing()
        self._has_stopped = False
        with contextlib.ExitStack() as undo:
            training.on_making(undo, self._session.job.registry.scope.made)
            self._session.install(undo, compiled_before=True)
            self._undo = undo.pop_all()
        return self

    def _stop(self) -> NoReturn:
        """Answer, and then leave the block, whose own clean-up must find all as it left it."""
        self._has_stopped = True
        self.answer = self._session.conclude(Ending())
        raise _Stop

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        with self._undo, contextlib.suppress(_Stop):
            if not self._has_stopped:
                self._session.look_once_more(error, ())
                failure = None if isinstance(error, SystemExit) else error
                self.answer = self._session.conclude(Ending(failure))
        del self._session, self._undo
        return isinstance(error, _Stop)
