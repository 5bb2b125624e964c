"""Before an update, learn what the other ranks of the same model have found."""

from __future__ import annotations

import time

from nandiag.checks.incident import Alarm
from nandiag.checks.update import Update
from nandiag.job.channel import ABSENT, Counts
from nandiag.job.job import Job
from nandiag.job.ranks import Words
from nandiag.loop.backend import Backend
from nandiag.loop.policy import BAD_GRADIENT, BAD_LOSS, Policy

_HARM = "harm"
_OTHER_OPTIMIZER = "another optimizer has bad gradients"
_ALONE = "An update was dropped while another rank was out of reach, or made no update."
# Seconds to wait for a rank, beside two steps' time: in a healthy step, in one with harm, and
# when the others are known to be examining that harm.
_PATIENCE, _PATIENCE_AT_HARM, _PATIENCE_AFTER_HARM = 3.0, 15.0, 600.0


class Agreement:
    """Votes if a step can run again only on all its ranks, or if updates may be dropped.

    No rank waits between micro-batches, and none expects the others to make as many updates.
    """

    def __init__(self, job: Job, backend: Backend, policy: Policy) -> None:
        self._job, self._ranks, self._backend, self._policy = job, job.ranks, backend, policy
        self._before_backward: Counts | None = None  # At the first pass since the latest update.
        self._transfers: Counts = {}
        self._began = self._duration = 0.0
        # Of the updates since the latest backward pass:
        self._groups: set[str] = set()
        self._heard: list[Words] = []

    def backward_begins(self) -> None:
        if self._ranks.are_several and self._before_backward is None:
            self._before_backward, self._began = self._ranks.counts(), time.monotonic()

    def share(self, alarm: Alarm | None) -> Alarm | None:
        """For a step that makes no update: the alarm, or an empty one if another rank has one."""
        if groups := self._backend.groups_in_record():
            words = frozenset([_HARM] if alarm else [])
            if _HARM in self._ranks.vote("skipped", groups, words, self._patience(words)):
                return alarm or Alarm([])
        return alarm

    def before_update(self, update: Update, alarm: Alarm | None) -> tuple[Alarm | None, Words]:
        """Returns the alarm to act on, and the reasons to drop the update, of all ranks."""
        reasons = self._policy.reasons_to_drop(update, alarm)
        if not self._ranks.are_several:
            return alarm, reasons
        needed = self._backend.groups_in_record()
        if self._before_backward is not None:
            self._begin_updates(self._before_backward)
        if self._heard and _are_unequal(self._heard[0]):  # So the first vote stands for all.
            heard = self._heard[0] - {_HARM} | reasons
        else:
            heard = self._vote(needed, reasons | ({_HARM} if alarm else set()))
        if _are_unequal(heard) and _OTHER_OPTIMIZER in heard:
            heard |= {BAD_GRADIENT}
        if _HARM in heard:
            alarm = alarm or Alarm([], before=update)
        if ABSENT in heard and BAD_GRADIENT in heard:
            self._job.notes.note(_ALONE)
        # Ranks that average their gradients agree on those without a vote, but not on the loss.
        have_all_voted = bool(self._groups) and ABSENT not in heard
        return alarm, heard & ({BAD_GRADIENT, BAD_LOSS} if have_all_voted else {BAD_GRADIENT})

    def _begin_updates(self, before_backward: Counts) -> None:
        """The ranks that share a model are those that it has sent activations or gradients to."""
        transfers = dict(self._ranks.transfers)
        if self._policy.may_drop_updates:
            self._groups = self._ranks.used_since(before_backward)
            self._groups |= {g for g, n in transfers.items() if n != self._transfers.get(g)}
        self._duration = time.monotonic() - self._began
        self._before_backward, self._transfers, self._heard = None, transfers, []

    def _vote(self, needed: set[str], words: Words) -> Words:
        if not (groups := needed | self._groups):
            return words
        if not self._heard:
            optimizers = self._job.state_index.optimizer_count
            words |= {f"optimizers {optimizers}"}
            if optimizers > 1 and self._policy.may_drop_updates:
                has_bad_gradients = not self._job.has_finite_gradients()
                words |= {_OTHER_OPTIMIZER} if has_bad_gradients else set()
        topic = "later update" if self._heard else "update"
        heard = self._ranks.vote(topic, groups, words, self._patience(words))
        self._heard = [*self._heard[:1], heard]
        return heard

    def _patience(self, words: Words) -> float:
        if any(_HARM in heard and ABSENT not in heard for heard in self._heard[-1:]):
            return _PATIENCE_AFTER_HARM
        is_healthy = words.isdisjoint((_HARM, BAD_LOSS))
        return 2 * self._duration + (_PATIENCE if is_healthy else _PATIENCE_AT_HARM)


def _are_unequal(heard: Words) -> bool:
    """Whether the ranks have different numbers of optimizers, as the stages of a pipeline may."""
    return sum(word.startswith("optimizers ") for word in heard) > 1
