"""Lives in one of the script's processes: starts its session, and answers when that ends."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nandiag import devices, words
from nandiag.agent import cleanup, tracebacks
from nandiag.agent.in_flight import WorkInFlight, park
from nandiag.agent.interim import InterimReplies
from nandiag.agent.lifeline import hold_lifeline, leave
from nandiag.agent.peers import Peers
from nandiag.agent.saving import hold_if_ruined
from nandiag.compat import ranks
from nandiag.compat.hooks import training
from nandiag.compat.patching import wrap
from nandiag.debugging import swallowing
from nandiag.diagnosis import with_notes
from nandiag.engine.answers import Ending
from nandiag.engine.policies import Owner
from nandiag.engine.session import Session
from nandiag.errors import UsageError
from nandiag.frames import Stack, capture
from nandiag.protocol import OWNER_VARIABLE, WAIT_VARIABLE, Answer, Reply, Scratch, ScriptRequest
from nandiag.render.wording import say_at_once
from nandiag.restore.resume import restorer_for

log = logging.getLogger(__name__)

_GRACE = 2.0  # Seconds that a rank has, after another's alarm, to find its own harm.
_LONGEST_RERUN = 120.0


class _Ended(BaseException):
    """Leaves the last look for harm, once that has found some."""


class Agent:
    """Speaks for one process: it follows the script, and sends the answer however that ends."""

    def __init__(self, request: ScriptRequest, scratch: Scratch, holds_lifeline: bool) -> None:
        self._request, self._scratch, self._holds_lifeline = request, scratch, holds_lifeline
        self._undo, self._session_undo = ExitStack(), ExitStack()
        self._until_training = ExitStack()
        self._session: Session | None = None
        self._placement: devices.Placement | None = None
        self._peers: Peers | None = None
        self._ending = threading.RLock()  # Whoever holds it speaks for the process.
        self._answered = self._script_over = self._is_bystander = False
        self._stopper: threading.Thread | None = None  # The thread that has stopped training.
        self._exit, self._in_flight, self._interim = Exit(), WorkInFlight(), InterimReplies(scratch)
        self._thread_errors: list[BaseException] = []

    def attach(self, follow_now: bool) -> None:
        """Install the hooks. Unless `follow_now`, the session starts once the process trains."""
        with self._answering_for_errors():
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
        with self._answering_for_errors():
            if not self._holds_lifeline:
                hold_lifeline(self._scratch, self._request.staging)
            request, restorer = restorer_for(self._request, self._refuse)
            steps = self._scratch.register()

            def progress(count: int) -> None:
                self._exit.status, self._exit.frames = 0, ()  # It trains on: any exit was caught.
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
        self._session = self._peers = None
        self._ending, self._answered, self._holds_lifeline = threading.RLock(), False, False
        self._interim, self._stopper = InterimReplies(self._scratch), None
        ranks.on_training(self._until_training, self._seems_to_train)

    def _joined_group(self) -> None:
        self._begin()
        if self._session is None or not ranks.are_several():
            return
        answers = self._session.answers
        answers.rank, answers.ranks = dist.get_rank(), dist.get_world_size()
        if self._peers:
            self._peers.stop_listening()
        self._peers = None
        with contextlib.suppress(OSError, RuntimeError):  # The job may well train without them.
            self._peers = Peers(self._scratch.folder.name, self._on_alarm)
            self._undo.callback(self._peers.stop_listening)  # It keeps its store up for others.
            self._interim.is_first_to_report = self._peers.is_first_to_report

    def _leaves_group(self) -> None:
        """Answer for the steps so far, since Ray Train kills its workers once they have left."""
        if self._session and not self._answered:
            with swallowing(log, "answering for the steps so far"):
                if answer := self._session.clean_so_far(lambda: self._scratch.send(Reply())):
                    self._scratch.send(Reply((answer,)))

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
        """End without unwinding the script, whose handlers would save or delete checkpoints."""
        if self._script_over:
            raise _Ended
        if not self._ending.acquire(blocking=False):
            park()  # Another thread is ending the run.
        self._answer(None, stopped=True)
        leave(self._scratch)

    def _guard_save(self, content: Any, to_a_file: bool) -> None:
        """Keep any thread from saving what a fault has ruined, even as work in flight ends."""
        session, thread = self._session, threading.current_thread()
        if session is None or self._request.on_fault == "continue" or thread is self._stopper:
            return
        if self._stopper is None and (self._answered or session.job.threads.is_working):
            return  # The script has ended, or the monitor checks the state.
        hold_if_ruined(content, session.monitor, lambda: self._stopper is not None)

    def _refuse(self, error: UsageError) -> NoReturn:
        self._scratch.send(Reply(usage_error=str(error)))
        leave(self._scratch)

    def _at_exit(self) -> None:
        self._finish(getattr(sys, "last_value", None) or next(iter(self._thread_errors), None))

    def _on_alarm(self, must_stop: bool) -> None:
        """Answer after another rank's alarm. This one may be stuck in a collective."""
        session = self._session
        assert session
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

    def _finish(self, error: BaseException | None) -> None:
        with self._ending:
            if self._session is None or self._answered:
                return
            if isinstance(error, SystemExit):
                error = None
            is_ours = error is not None and tracebacks.is_our_bug(error)
            if is_ours and not self._session.device_error():
                self._scratch.send(Reply(bug="".join(traceback.format_exception(error))))
                leave(self._scratch)
            self._script_over = True
            with (
                self._answering_for_errors(),
                contextlib.suppress(_Ended),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")  # A rerun would give them a second time.
                self._session.look_once_more(error, self._exit.frames)
            self._answer(error, stopped=False)

    def _answer(self, error: BaseException | None, stopped: bool) -> None:
        session, peers = self._session, self._peers
        assert session
        self._answered = True
        # Ranks that end well leave in their own time, unless only they can gather the answers.
        must_stop = stopped or session.has_harm
        urgent = bool(must_stop or error or self._exit.frames or self._is_bystander)
        final = stopped and not self._is_bystander  # A bystander's script may yet be running.
        with self._answering_for_errors():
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

    @contextlib.contextmanager
    def _answering_for_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._refuse(error)
        except Exception:
            self._scratch.send(Reply(bug=traceback.format_exc()))
            leave(self._scratch)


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

    def _note(self, status: object) -> None:
        self.status = status % 256 if isinstance(status, int) else int(status is not None)
        self.frames = capture(sys._getframe(1)) if self.status else ()
