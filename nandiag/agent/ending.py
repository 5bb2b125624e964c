"""The ways in which a process ends, and the answer that it sends in each."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nandiag import words
from nandiag.agent import cleanup, tracebacks
from nandiag.agent.in_flight import WorkInFlight, park
from nandiag.agent.lifeline import answering_for_errors, leave
from nandiag.agent.peers import Peers
from nandiag.agent.saving import hold_if_ruined
from nandiag.compat.patching import wrap
from nandiag.debugging import swallowing
from nandiag.diagnosis import with_notes
from nandiag.engine.answers import Ending
from nandiag.engine.session import Session
from nandiag.frames import Stack, capture
from nandiag.protocol import WAIT_VARIABLE, Answer, Reply, Scratch

log = logging.getLogger(__name__)

_GRACE = 2.0  # Seconds that a rank has, after another's alarm, to find its own harm.
_LONGEST_RERUN = 120.0


class _Ended(BaseException):
    """Leaves the last look for harm, once that has found some."""


class AnswerSender:
    """Sends a session's answer: at a stop, at another rank's alarm, or at the script's end."""

    def __init__(
        self, session: Session, scratch: Scratch, exit_call: Exit, in_flight: WorkInFlight
    ) -> None:
        self._session, self._scratch = session, scratch
        self._exit, self._in_flight = exit_call, in_flight
        self._peers: Peers | None = None
        self._ending = threading.RLock()  # Whoever holds it speaks for the process.
        self._answered = self._script_over = self._is_bystander = False
        self._stopper: threading.Thread | None = None  # The thread that has stopped training.

    def meet_other_ranks(self) -> Peers | None:
        """Link up with the ranks of a new process group. Returns the link, if there can be one."""
        answers = self._session.answers
        answers.rank, answers.ranks = dist.get_rank(), dist.get_world_size()
        if self._peers:
            self._peers.stop_listening()
        self._peers = None
        with contextlib.suppress(OSError, RuntimeError):  # The job may well train without them.
            self._peers = Peers(self._scratch.folder.name, self._on_alarm)
        return self._peers

    def answer_so_far(self) -> None:
        """Answer for the steps so far, since Ray Train kills its workers once they have left."""
        if self._answered:
            return
        with swallowing(log, "answering for the steps so far"):
            if answer := self._session.clean_so_far(lambda: self._scratch.send(Reply())):
                self._scratch.send(Reply((answer,)))

    def stop(self) -> NoReturn:
        """End without unwinding the script, whose handlers would save or delete checkpoints."""
        if self._script_over:
            raise _Ended
        if not self._ending.acquire(blocking=False):
            park()  # Another thread is ending the run.
        self._answer(None, stopped=True)
        leave(self._scratch)

    def guard_save(self, content: Any) -> None:
        """Keep any thread from saving what a fault has ruined, even as work in flight ends."""
        session, thread = self._session, threading.current_thread()
        if thread is self._stopper:
            return
        if self._stopper is None and (self._answered or session.job.threads.is_working):
            return  # The script has ended, or the monitor checks the state.
        hold_if_ruined(content, session.monitor, lambda: self._stopper is not None)

    def _on_alarm(self, must_stop: bool) -> None:
        """Answer after another rank's alarm. This one may be stuck in a collective."""
        session = self._session
        deadline, activity = time.monotonic() + _LONGEST_RERUN, None
        while activity != session.activity and time.monotonic() < deadline:
            activity = session.activity
            time.sleep(_GRACE)
        self._is_bystander = True
        if must_stop:
            session.request_stop()  # If it is running after all, it stops at its next move.
            time.sleep(_GRACE / 8)
        with self._ending:
            if not self._answered:
                self._answer(None, stopped=must_stop)
                if must_stop:
                    leave(self._scratch)

    def script_ended(self, error: BaseException | None) -> None:
        """Look for harm in what the script did last, and answer."""
        with self._ending:
            if self._answered:
                return
            if isinstance(error, SystemExit):
                error = None
            is_ours = error is not None and tracebacks.is_our_bug(error)
            if is_ours and not self._session.device_error():
                self._scratch.send(Reply(bug="".join(traceback.format_exception(error))))
                leave(self._scratch)
            self._script_over = True
            with (
                answering_for_errors(self._scratch),
                contextlib.suppress(_Ended),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")  # A rerun would give them a second time.
                self._session.look_once_more(error, self._exit.frames)
            self._answer(error, stopped=False)

    def _answer(self, error: BaseException | None, stopped: bool) -> None:
        session, peers = self._session, self._peers
        self._answered = True
        # Ranks that end well leave in their own time, unless only they can gather the answers.
        must_stop = stopped or session.has_harm
        urgent = bool(must_stop or error or self._exit.frames or self._is_bystander)
        final = stopped and not self._is_bystander  # A bystander's script may yet be running.
        with answering_for_errors(self._scratch):
            if stopped:
                self._halt_training()
            if peers and urgent:
                peers.sound_alarm(must_stop)
            answer = session.conclude(Ending(error, self._is_bystander, final))
            answer = replace(answer, exit_status=self._status(error) if peers else 0)
            self._send(Reply((answer,)))
            will_be_killed = stopped or (peers and must_stop)
            if will_be_killed:
                answer = self._after_work_in_flight(answer)
            if peers:
                peers.post(answer)
            if peers and (urgent or peers.has_other_commands):
                self._send(peers.collect(answer))
                if session.has_harm:
                    leave(self._scratch)

    def _send(self, reply: Reply) -> None:
        has_others = self._peers is not None and self._peers.has_other_commands
        self._scratch.send(replace(reply, has_other_commands=has_others))

    def _status(self, error: BaseException | None) -> int:
        """What Python is going to exit with, if another rank lets it."""
        return self._exit.status or int(
            error is not None and error is getattr(sys, "last_value", None)
        )

    def _halt_training(self) -> None:
        """Keep other threads, which go on for a while, from making another update."""
        self._stopper = stopper = threading.current_thread()
        self._in_flight.hold_signals()
        register_optimizer_step_pre_hook(
            lambda *_: None if threading.current_thread() is stopper else park()
        )

    def _after_work_in_flight(self, answer: Answer) -> Answer:
        if unfinished := self._in_flight.wait():
            note = (
                f"The stop cut off {words.listing(unfinished, 4)}. "
                f"To wait longer, set {WAIT_VARIABLE} to a number of seconds."
            )
            answer = replace(answer, diagnosis=with_notes(answer.diagnosis, note))
            self._send(Reply((answer,)))
        if self._peers:  # Another rank may end the run before this one leaves.
            cleanup.flush_files()
        return answer


class Exit:
    """Remembers the status and the place of the script's call to exit, which `atexit` can't see."""

    def __init__(self) -> None:
        self.status = 0
        self.frames: Stack = ()  # Those that asked for a failing status.

    def install(self, undo: ExitStack, finish: Callable[[BaseException | None], None]) -> None:
        """Wrap both ways to exit. `finish` is called before `os._exit`, which runs no handler."""

        def by_unwinding(original: Any, *status: Any) -> None:
            self._note(status[0] if status else None)
            original(*status)

        def at_once(original: Any, status: int) -> None:
            self._note(status)
            finish(sys.exc_info()[1] if status else None)
            original(status)

        wrap(undo, sys, "exit", by_unwinding)
        wrap(undo, os, "_exit", at_once)

    def forget(self) -> None:
        self.status, self.frames = 0, ()

    def _note(self, status: object) -> None:
        self.status = status % 256 if isinstance(status, int) else int(status is not None)
        self.frames = capture(sys._getframe(1)) if self.status else ()
