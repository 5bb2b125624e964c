"""Let a second run make a collective only if all its ranks are about to make the same one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nandiag.compat import ranks
from nandiag.job.ranks import Ranks
from nandiag.rerun.stand_ins import CannotBeCopied

_PATIENCE = 15.0  # Seconds, for a rank that is neither here nor ahead.
_TRANSFERS = ("send", "recv", "p2p")  # In the names of ops that only some ranks of a group make.


class RanksAreMissing(CannotBeCopied):
    """A collective of the second run would pair with one of the job's own."""


class CollectiveGuard:
    """Asks the ranks of each collective first, over nandiag's own channel."""

    def __init__(self, own: Ranks, may_wait: bool) -> None:
        """`may_wait`: other ranks may be running the step again too."""
        self.has_made_one = False
        self._ranks, self._may_wait = own, may_wait

    def all_begin(self, groups: Iterable[str]) -> bool:
        """Whether all ranks of these groups are about to run the step again."""
        return not groups or self._all_say("begin", groups)

    def before_collective(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        group = ranks.group_of(op, args, kwargs)
        if group is None or not self._ranks.are_several:
            return
        is_transfer = any(word in str(op) for word in _TRANSFERS)
        if is_transfer or not self._all_say(f"{op} {group}", [group]):
            raise RanksAreMissing
        self.has_made_one = True

    def _all_say(self, word: str, groups: Iterable[str]) -> bool:
        words = frozenset([word])
        return self._may_wait and self._ranks.vote("rerun", groups, words, _PATIENCE) == words
