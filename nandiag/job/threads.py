"""Tell the threads that train from those that only use a model beside them."""

from __future__ import annotations

import sys
import threading

_WAITING = ("threading", "concurrent.futures._base")  # In these, a thread waits for another.


class Threads:
    """One step has one record, so a thread that evaluates during it must be kept out."""

    def __init__(self) -> None:
        self._training: set[int] = set()
        self.working: set[int] = set()  # Those that work on a model, unlike one that only saves.
        self._beside: set[int] = set()
        self._followed: set[int] = set()

    def note_training(self) -> None:
        self._training.add(threading.get_ident())

    @property
    def is_working(self) -> bool:
        """Whether the calling thread has called a model, or made a backward pass or an update."""
        return threading.get_ident() in self.working

    def follow_anyway(self) -> None:
        self._followed.add(threading.get_ident())

    def runs_beside_training(self, has_optimizer: bool) -> bool:
        """For a thread that is about to call a model without gradients."""
        own = threading.get_ident()
        if own in self._training or own in self._followed:
            return False
        # Until the first step, the main thread is the one that is going to train.
        trainers = self._training or (
            {threading.main_thread().ident or 0} if has_optimizer else set()
        )
        running = sys._current_frames() if trainers - {own} else {}
        modules = [running[key].f_globals.get("__name__") for key in running.keys() & trainers]
        if any(module not in _WAITING for module in modules):
            self._beside.add(own)
        return bool(modules) and own in self._beside
