"""This rank among the job's others: which process groups it uses, and votes with their ranks."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import ipaddress
import json
import socket
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch.distributed as dist

from nandiag.compat import ranks
from nandiag.compat.modes import current_node
from nandiag.job.channel import ABSENT, Address, Channel, Counts
from nandiag.job.threads import Threads

Words = frozenset[str]


class _Members(NamedTuple):
    """The ranks of a process group. Sorted, the groups along one axis of a mesh come together."""

    stride: int
    size: int
    name: str  # The same for two groups of the same ranks.
    ranks: frozenset[int]


class Ranks:
    """Only reads the counts of the job's process groups, and never makes a collective on one."""

    def __init__(self, threads: Threads) -> None:
        self.are_several = False
        self.transfers: Counter[str] = Counter()  # Sends and receives, by group.
        self._threads = threads
        self._channel: Channel | None = None
        self._beside_training: set[str] = set()  # Groups of other threads, as for a checkpoint.
        self._members: dict[str, _Members] = {}

    def install(self, undo: ExitStack) -> None:
        """Open the channel now, or whenever the script joins a process group."""
        if dist.is_available():
            ranks.on_naming_a_rank(undo, self._note_use)
            ranks.on_process_group(undo, self._join)
            undo.callback(self.leave)
            self._join()

    def _join(self) -> None:
        self.leave()
        self.are_several = ranks.are_several()
        self.transfers, self._beside_training, self._members = Counter(), set(), {}
        if not self.are_several:
            return
        with contextlib.suppress(OSError, RuntimeError):  # Then it is absent from each vote.
            rank, store, (interface, host) = dist.get_rank(), ranks.default_store(), own_address()
            store.delete_key(_key(rank))  # From before a restart.
            address_of = functools.partial(_address_of, ranks.own_connection())
            self._channel = channel = Channel(rank, interface, address_of, self._comparable_counts)
            store.set(_key(rank), json.dumps([host, channel.port, channel.password]))

    def leave(self) -> None:
        """Let no other rank wait for this one any more."""
        if self._channel:
            self._channel.close()
        self._channel = None

    def _note_use(self, group: str, is_transfer: bool) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        may_train = is_main or self._threads.is_working or current_node() is not None
        if self._threads.working and not may_train:
            self._beside_training.add(group)
        elif is_transfer:
            self.transfers[group] += 1

    def counts(self) -> Counts:
        """A number for each group, which grows whenever this rank's training uses that group."""
        counts = ranks.collective_counts().items()
        return {g: n + self.transfers[g] for g, n in counts if g not in self._beside_training}

    def _comparable_counts(self) -> Counts:
        """Gloo also counts sends, of which each rank makes its own number."""
        return {group: n for group, n in self.counts().items() if group not in self.transfers}

    def used_since(self, before: Counts) -> set[str]:
        return {group for group, count in self.counts().items() if count != before.get(group, 0)}

    def vote(self, topic: str, groups: Iterable[str], words: Words, patience: float) -> Words:
        """Pool words with the ranks of these groups, and so with all ranks of their mesh."""
        for members in self._in_order(groups):
            if self._channel is None:
                return words | {ABSENT}
            words = self._channel.vote(f"{topic} {members.name}", members.ranks, words, patience)
        return words

    def _in_order(self, groups: Iterable[str]) -> list[_Members]:
        """In the same order on all ranks, without the groups that lie inside another."""
        found = {group: self._members_of(group) for group in groups}
        whole = [own for group, own in found.items() if group not in self.transfers]
        distinct = {own.name: own for own in found.values() if own.size > 1}.values()
        return sorted(
            own
            for own in distinct
            if not any(own.size < other.size and own.ranks <= other.ranks for other in whole)
        )

    def _members_of(self, group: str) -> _Members:
        if group not in self._members:
            own = ranks.members_of(group)
            stride = own[1] - own[0] if len(own) > 1 else 0
            name = hashlib.sha256(repr(own).encode()).hexdigest()[:16]
            self._members[group] = _Members(stride, len(own), name, frozenset(own))
        return self._members[group]


def _key(rank: int) -> str:
    return f"nandiag/address/{rank}"


def _address_of(connection: Any, rank: int) -> Address | None:
    """None for a rank that runs without nandiag."""
    with contextlib.suppress(RuntimeError, ValueError):  # The store or the group is gone.
        store = connection or ranks.default_store()  # Holding that would outlast its group.
        if store.check([_key(rank)]):
            host, port, password = json.loads(store.get(_key(rank)))
            return host, port, password
    return None


def own_address() -> tuple[str, str]:
    """The interface that leads to the ranks' store, and the name by which the others reach it."""
    host = ranks.store_host() or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # This sends nothing.
        own = route.getsockname()[0]
    is_local_job = ranks.store_host() in (None, "localhost", address[0])
    if is_local_job or not ipaddress.ip_address(own).is_loopback:
        return own, own
    return "", host  # The store's machine knows its own name as a loopback address.
