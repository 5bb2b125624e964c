"""The Python interface."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from nandiag import files
from nandiag.diagnosis import Diagnosis
from nandiag.engine import replaying
from nandiag.engine.block import Block
from nandiag.protocol import ScriptRequest
from nandiag.render import html, terminal, wording


class _Shown(Diagnosis):
    """A diagnosis that a notebook shows as the HTML page, and a prompt in one line."""

    def __repr__(self) -> str:
        return f"<Diagnosis: {wording.printable(wording.headline(self))}>"

    def _repr_html_(self) -> str:
        return html.embedded(self)


class NonFiniteError(FloatingPointError):
    """A NaN or Inf did harm. The message is the report, and `diagnosis` has its fields."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis, self._was_displayed = diagnosis, False

    def __str__(self) -> str:
        return terminal.text(self.diagnosis)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback. A notebook gets the page before it."""
        ipython = importlib.import_module("IPython")
        if not hasattr(ipython.get_ipython(), "kernel"):
            return f"NonFiniteError: {self}".splitlines()
        if not self._was_displayed:  # IPython asks again, for its history.
            self._was_displayed = True
            ipython.display.display(self.diagnosis)
        return [f"NonFiniteError: {wording.printable(wording.headline(self.diagnosis))}"]


class diagnose:
    """Check the training code in a `with` block, and raise NonFiniteError at the first harm.

    Afterwards `diagnosis` holds the verdict, also a clean one. With `out`, a fault's report and
    checkpoint are written into that folder. `mode` is "run", which checks every op, or "watch",
    which is cheap and runs a step again once it has gone wrong.
    """

    diagnosis: Diagnosis

    def __init__(
        self,
        *,
        ignore: Sequence[str] = (),
        out: str | os.PathLike[str] | None = None,
        mode: Literal["run", "watch"] = "run",
    ):
        if mode not in ("run", "watch"):
            raise ValueError(f'mode must be "run" or "watch", not {mode!r}')
        self._out = None if out is None else Path(out)
        staging = files.staging_prefix(self._out) if self._out else None
        patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        request = ScriptRequest(mode, folder=os.getcwd(), ignore=patterns, staging=staging)
        self._block = Block(request, warn=wording.say_at_once)

    def __enter__(self) -> diagnose:
        self._block.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stopped = self._block.__exit__(kind, error, traceback)
        answer = self._block.answer
        self.diagnosis = _Shown(**vars(answer.diagnosis))
        if self.diagnosis.verdict != "nonfinite":
            return
        if self._out:
            staged = Path(answer.staged) if answer.staged else None
            path = str(self._out / files.CHECKPOINT) if staged else None
            self.diagnosis = replace(self.diagnosis, checkpoint=path)
            files.publish(self._out, files.as_json(self.diagnosis), staged)
        raise NonFiniteError(self.diagnosis) from (None if stopped else error)


def operands(checkpoint: str | os.PathLike[str], *, device: str = "cpu") -> dict[str, Any]:
    """The culprit op's arguments, by their names in its schema, and its output as "result"."""
    return replaying.culprit_operands(Path(checkpoint), device)
