"""Lives in one of the script's processes: starts its session, and has it answer in the end."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from nandiag import devices
from nandiag.agent import tracebacks
from nandiag.agent.ending import AnswerSender, Exit
from nandiag.agent.in_flight import WorkInFlight
from nandiag.agent.interim import InterimReplies
from nandiag.agent.lifeline import answering_for_errors, hold_lifeline, refuse
from nandiag.compat import ranks
from nandiag.compat.hooks import training
from nandiag.engine.policies import Owner
from nandiag.engine.session import Session
from nandiag.errors import UsageError
from nandiag.protocol import OWNER_VARIABLE, Scratch, ScriptRequest
from nandiag.render.wording import say_at_once
from nandiag.restore.resume import restorer_for


class Agent:
    """Hooks into one process, starts a session once it trains, and notices how the script ends."""

    def __init__(self, request: ScriptRequest, scratch: Scratch, holds_lifeline: bool) -> None:
        self._request, self._scratch, self._holds_lifeline = request, scratch, holds_lifeline
        self._undo, self._session_undo = ExitStack(), ExitStack()
        self._until_training = ExitStack()
        self._session: Session | None = None
        self._sender: AnswerSender | None = None  # Of that session.
        self._placement: devices.Placement | None = None
        self._exit, self._in_flight, self._interim = Exit(), WorkInFlight(), InterimReplies(scratch)
        self._thread_errors: list[BaseException] = []

    def attach(self, follow_now: bool) -> None:
        """Install the hooks. Unless `follow_now`, the session starts once the process trains."""
        with answering_for_errors(self._scratch):
            if self._request.device:  # The command has checked it, in another process.
                self._placement = devices.place(torch.device(self._request.device), self._undo)
            ranks.on_process_group(self._undo, self._joined_group)
            ranks.before_leaving_the_job(self._undo, self._leaves_group)
            ranks.on_optimizer(self._undo, self._made_optimizer)
            ranks.around_spawned(self._undo, self._run_spawned)
            os.register_at_fork(after_in_child=self._forked)
            atexit.register(self._at_exit)
            self._exit.install(self._undo, self._finish)
            self._in_flight.install(self._undo)
            if follow_now:
                self._begin()
            else:
                ranks.on_training(self._until_training, self._seems_to_train)

    def _made_optimizer(self) -> None:
        os.environ.setdefault(OWNER_VARIABLE, str(os.getpid()))  # It starts helpers from now on.
        self._begin()

    def _seems_to_train(self, is_late: bool) -> None:
        self._begin(may_be_a_helper=True)
        if self._session and is_late:
            self._session.answers.started_late = True

    def _begin(self, may_be_a_helper: bool = False) -> None:
        """Start the session. A helper that only calls models may be ended without an answer."""
        self._until_training.close()
        if self._session is not None or not self._scratch.job.exists():  # It outlived the command.
            return
        with answering_for_errors(self._scratch):
            if not self._holds_lifeline:
                hold_lifeline(self._scratch, self._request.staging)
            request, restorer = restorer_for(self._request, self._refuse)
            steps = self._scratch.register()

            def progress(count: int) -> None:
                self._exit.forget()  # It trains on: any exit was caught.
                self._interim.catch_up()
                assert self._session
                if may_be_a_helper and self._session.job.counter.rule == "model calls":
                    return
                with contextlib.suppress(OSError):
                    os.pwrite(steps, b"%-20d" % count, 0)

            def searched(share: float) -> None:
                with contextlib.suppress(OSError):
                    os.pwrite(steps, b"%-20d" % (100 * share), 20)

            crash = os.open(self._scratch.of(os.getpid(), "crash"), os.O_CREAT | os.O_WRONLY)
            if not faulthandler.is_enabled():
                faulthandler.enable(crash, all_threads=False)
            owner = Owner(self._stop, progress, self._interim.send, say_at_once, searched)
            self._session = Session(request, owner, restorer, self._placement)
            self._sender = AnswerSender(self._session, self._scratch, self._exit, self._in_flight)
            self._session.install(self._session_undo)
            training.before_saving(self._session_undo, self._guard_save)
            tracebacks.install(self._session_undo)
            tracebacks.on_thread_error(self._session_undo, self._thread_errors)

    def _forked(self) -> None:
        """Drop the session that a forked child inherits. It gets its own if it trains."""
        self._until_training.close()
        if self._session is not None:
            self._session.retire()
            self._session_undo.close()
        self._session = self._sender = None
        self._interim, self._holds_lifeline = InterimReplies(self._scratch), False
        ranks.on_training(self._until_training, self._seems_to_train)

    def _joined_group(self) -> None:
        self._begin()
        if self._sender is None or not ranks.are_several():
            return
        if peers := self._sender.meet_other_ranks():
            self._undo.callback(peers.stop_listening)  # It keeps its store up for others.
            self._interim.is_first_to_report = peers.is_first_to_report

    def _leaves_group(self) -> None:
        if self._sender:
            self._sender.answer_so_far()

    def _run_spawned(self, run: Callable[[], Any]) -> Any:
        self._begin()
        try:
            result = run()
        except Exception as error:
            self._finish(error)
            raise
        self._finish(None)
        return result

    # The ways in which a process ends.

    def _stop(self) -> NoReturn:
        assert self._sender
        self._sender.stop()

    def _guard_save(self, content: Any, to_a_file: bool) -> None:
        if self._sender and self._request.on_fault != "continue":
            self._sender.guard_save(content)

    def _refuse(self, error: UsageError) -> NoReturn:
        refuse(self._scratch, str(error))

    def _at_exit(self) -> None:
        self._finish(getattr(sys, "last_value", None) or next(iter(self._thread_errors), None))

    def _finish(self, error: BaseException | None) -> None:
        if self._sender:
            self._sender.script_ended(error)
