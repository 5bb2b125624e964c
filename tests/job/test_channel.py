"""Votes over real sockets, with a thread for each rank."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nandiag.job.channel import ABSENT, Channel

FOR_EVER = 600


class Job:
    def __init__(self, size):
        self.counts = [{"group": 0} for _ in range(size)]
        self.channels = [
            Channel(rank, "127.0.0.1", self.address_of, lambda rank=rank: self.counts[rank])
            for rank in range(size)
        ]

    def address_of(self, rank):
        channel = self.channels[rank]
        return channel and ("127.0.0.1", channel.port, channel.password)

    def vote(self, words, patience=FOR_EVER, topic="all"):
        """`words` has those of each rank that votes."""
        everyone = range(len(self.channels))
        with ThreadPoolExecutor(len(words)) as pool:
            votes = [
                pool.submit(self.channels[rank].vote, topic, everyone, own, patience)
                for rank, own in words.items()
            ]
            return {vote.result(timeout=120) for vote in votes}


@pytest.fixture
def job(request):
    made = Job(getattr(request, "param", 12))
    yield made
    for channel in filter(None, made.channels):
        channel.close()


def but(*absent):
    return {rank: ["fine"] for rank in range(12) if rank not in absent}


@pytest.mark.parametrize("job", [2, 9, 10, 80], indirect=True)
def test_every_rank_hears_each_word_and_only_in_its_own_vote(job):
    size = len(job.channels)
    for speaker in (0, size - 1, size // 2):
        words = {rank: [f"bad {rank}"] if rank == speaker else [] for rank in range(size)}
        assert job.vote(words) == {frozenset([f"bad {speaker}"])}


@pytest.mark.parametrize("absent", [0, 1, 11])
def test_a_rank_that_has_gone_on_to_a_collective_is_absent_and_then_votes_again(job, absent):
    job.counts[absent] = {"group": 1}
    assert job.vote(but(absent)) == {frozenset(["fine", ABSENT])}
    job.counts[absent] = {"group": 0}
    assert job.vote(but()) == {frozenset(["fine"])}


def test_a_rank_that_waits_for_something_else_is_absent_in_the_end(job):
    assert job.vote(but(1), patience=0.5) == {frozenset(["fine", ABSENT])}


@pytest.mark.parametrize("has_voted", [False, True])
@pytest.mark.parametrize("gone", [0, 1, 11])
def test_nobody_waits_for_a_rank_that_has_ended(job, gone, has_voted):
    if has_voted:
        job.vote(but())
    job.channels[gone].close()
    assert job.vote(but(gone)) == {frozenset(["fine", ABSENT])}


@pytest.mark.parametrize("job", [2], indirect=True)
@pytest.mark.parametrize("pause", [0, 1.5])
@pytest.mark.parametrize("gone", [0, 1])
def test_nor_on_a_new_topic_while_its_process_lives_on(job, gone, pause):
    job.vote({0: [], 1: []})
    job.channels[gone].close()
    time.sleep(pause)
    assert job.vote({1 - gone: ["fine"]}, topic="new") == {frozenset(["fine", ABSENT])}


def test_nobody_waits_for_a_rank_that_runs_without_nandiag(job):
    job.channels[5].close()
    job.channels[5] = None
    assert job.vote(but(5)) == {frozenset(["fine", ABSENT])}


@pytest.mark.parametrize("job", [2], indirect=True)
def test_a_caller_without_the_password_has_no_say(job):
    with socket.create_connection(job.address_of(0)[:2]) as caller:
        caller.sendall(b'guess 1\n["all", [0, 1], 0, "up", ["bad"]]\n')
        assert caller.recv(1) == b""
    assert job.vote({0: [], 1: []}) == {frozenset()}
