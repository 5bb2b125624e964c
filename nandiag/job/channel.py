"""Let a set of ranks pool a few words, over sockets of nandiag's own.

The ranks form a tree, so each sends and gets the same few messages however many there are. Threads
pass the messages on, and answer for a rank that is not going to vote.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

ABSENT = "absent"  # Among the words of a vote in which some rank took no part.

_CHILDREN = 8
_QUIET_WAIT = 0.02  # Seconds, before a rank asks where the others are.
_POLL = 0.005
_CONNECT_WAIT, _LONGEST_WAIT = 5.0, 1800.0

Address = tuple[str, int, str]  # With the password that a caller must give.
Counts = dict[str, int]  # The collectives that a rank has begun, by process group.


class Channel:
    """One rank's sockets, and its part in each tree."""

    def __init__(
        self,
        rank: int,
        interface: str,
        address_of: Callable[[int], Address | None],
        counts: Callable[[], Counts],
    ) -> None:
        self.rank, self.counts = rank, counts
        self.changed = threading.Condition()  # Guards all trees.
        family = socket.AF_INET6 if ":" in interface else socket.AF_INET
        self._server = socket.create_server((interface, 0), family=family)
        self._server.settimeout(None)  # The script may have set a default.
        self.port, self.password = self._server.getsockname()[1], secrets.token_hex(16)
        self._address_of = address_of
        self._trees: dict[str, _Tree] = {}
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: list[socket.socket] = []
        self._process, self._is_closed = os.getpid(), False
        _thread.start_new_thread(self._accept, ())  # Unlisted: some scripts join every thread.

    def vote(
        self, name: str, ranks: Iterable[int], words: Iterable[str], patience: float
    ) -> frozenset[str]:
        """Wait for these ranks, and return all their words. `name` stands for the ranks.

        A rank is absent once it has begun a collective that waits for this one, or after
        `patience` seconds.
        """
        with self.changed:
            return self._tree(name, ranks).vote(words, patience)

    def close(self) -> None:
        """Be absent from all later votes. A forked child leaves its parent's sockets alone."""
        if os.getpid() != self._process:
            return
        with self.changed:
            self._is_closed = True
            for tree in self._trees.values():
                tree.break_off()
            for own in (self._server, *self._outgoing.values(), *self._incoming):
                with contextlib.suppress(OSError), own:
                    own.shutdown(socket.SHUT_RDWR)

    def send(self, rank: int, message: list[Any]) -> bool:
        """Returns whether that worked."""
        try:
            if rank not in self._outgoing:
                self._outgoing[rank] = self._connect(rank)
            self._outgoing[rank].sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            return False
        return True

    def _connect(self, rank: int) -> socket.socket:
        address = None if self._is_closed else self._address_of(rank)
        if address is None:
            raise ConnectionError
        host, port, password = address
        connection = socket.create_connection((host, port), _CONNECT_WAIT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(f"{password} {self.rank}\n".encode())
        connection.settimeout(None)
        _thread.start_new_thread(self._wait_for_end, (rank, connection))
        return connection

    def _tree(self, name: str, ranks: Iterable[int]) -> _Tree:
        if name not in self._trees:
            self._trees[name] = _Tree(self, name, sorted(ranks))
        return self._trees[name]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._server.accept()[0]
                connection.settimeout(None)
                with self.changed:
                    self._incoming.append(connection)
                    if self._is_closed:
                        connection.shutdown(socket.SHUT_RDWR)
                _thread.start_new_thread(self._read, (connection,))

    def _read(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile() as lines:
            password, sender = lines.readline(100).split()
            if not secrets.compare_digest(password.encode(), self.password.encode()):
                return
            for name, ranks, *message in map(json.loads, lines):
                with self.changed:
                    self._tree(name, ranks).receive(int(sender), *message)

    def _wait_for_end(self, rank: int, connection: socket.socket) -> None:
        """Nothing comes back on a connection, so this returns when that rank has gone."""
        with contextlib.suppress(OSError):
            connection.recv(1)
        time.sleep(1)  # Its last messages come by another connection.
        with self.changed:
            connection.close()  # So a vote on a new topic fails to reach that rank too.
            for tree in self._trees.values():
                if rank in tree.neighbours:
                    tree.break_off()


class _Tree:
    """The votes of one set of ranks. Words go up to the root, and the result comes down."""

    def __init__(self, channel: Channel, name: str, ranks: list[int]) -> None:
        self._channel, self._name, self._ranks = channel, name, ranks
        place = ranks.index(channel.rank)
        self._parent = ranks[(place - 1) // _CHILDREN] if place else None
        self._children = ranks[place * _CHILDREN + 1 : (place + 1) * _CHILDREN + 1]
        self.neighbours = [*self._children, *([] if self._parent is None else [self._parent])]
        self._strangers = set(self.neighbours)  # They may not know of this tree yet.
        self._number = 0  # Of the open vote.
        self._words: dict[int, Iterable[str]] = {}  # This rank's and its children's.
        self._patience: float | None = None  # The most that a waiting rank has offered.
        self._share_of_patience = 1.0  # It shrinks if this rank keeps the others waiting in vain.
        self._results: dict[int, frozenset[str]] = {}  # Of the vote that this rank waits for.
        self._has_absentees = False  # In the latest vote.
        self._is_broken = False

    def vote(self, words: Iterable[str], patience: float) -> frozenset[str]:
        changed, rank = self._channel.changed, self._channel.rank

        def is_over(seconds: float) -> bool:
            return changed.wait_for(lambda: self._is_broken or self._number > number, seconds)

        if rank in self._words:  # It has been declared absent from the open vote.
            number = self._number
            is_over(_LONGEST_WAIT)
        number = self._number
        self._results[number] = frozenset([*words, ABSENT])
        self._share_of_patience = min(1.0, self._share_of_patience * 1.05)
        self._add(rank, words)
        if not is_over(0 if self._has_absentees else _QUIET_WAIT):
            self._ask(rank, patience, self._channel.counts())
        if not is_over(_LONGEST_WAIT):
            self.break_off()
        return self._results.pop(number)

    def receive(self, sender: int, number: int, kind: str, *content: Any) -> None:
        self._strangers.discard(sender)
        if kind == "broken":
            self.break_off()
        elif number != self._number:
            return
        elif kind == "up":
            self._add(sender, *content)
        elif kind == "down":
            self._finish(*content)
        else:
            self._ask(sender, *content)

    def break_off(self) -> None:
        """A rank can't be reached, so no rank waits for a vote any more."""
        if not self._is_broken:
            self._is_broken = True
            self._send(self.neighbours, "broken")
            self._channel.changed.notify_all()

    def _send(self, ranks: Iterable[int], *message: Any) -> None:
        for rank in ranks:
            members = self._ranks if rank in self._strangers else []
            self._strangers.discard(rank)
            if not self._channel.send(rank, [self._name, members, self._number, *message]):
                self.break_off()

    def _add(self, rank: int, words: Iterable[str]) -> None:
        self._words[rank] = words
        if self._is_broken or len(self._words) <= len(self._children):
            return
        pooled = sorted(set().union(*self._words.values()))
        if self._parent is None:
            self._finish(pooled)
        else:
            self._send([self._parent], "up", pooled)

    def _finish(self, words: list[str]) -> None:
        self._send(self._children, "down", words)
        if self._number in self._results:
            self._results[self._number] = frozenset(words)
        self._has_absentees = ABSENT in words
        self._number, self._words, self._patience = self._number + 1, {}, None
        self._channel.changed.notify_all()

    def _ask(self, sender: int, patience: float, counts: Counts) -> None:
        """Tell all ranks that one is waiting, and how far it has come in the job's collectives."""
        before = self._patience
        if before is not None and before >= patience:
            return
        self._patience = patience
        self._send([rank for rank in self.neighbours if rank != sender], "ask", patience, counts)
        if before is None and self._channel.rank not in self._words:
            _thread.start_new_thread(self._answer_unless_it_votes, (self._number, counts))

    def _awaits_this_rank(self, number: int) -> bool:
        is_open = self._number == number and not self._is_broken
        return is_open and self._channel.rank not in self._words

    def _answer_unless_it_votes(self, number: int, theirs: Counts) -> None:
        channel, began = self._channel, time.monotonic()
        with channel.changed:
            while self._awaits_this_rank(number):
                own, waited = channel.counts(), time.monotonic() - began
                is_ahead = any(own.get(group, 0) > count for group, count in theirs.items())
                is_late = waited > (self._patience or 0) * self._share_of_patience
                if is_late:
                    self._share_of_patience /= 2
                if is_ahead or is_late:
                    self._add(channel.rank, [ABSENT])
                else:
                    channel.changed.wait(max(_POLL, waited / 10))
