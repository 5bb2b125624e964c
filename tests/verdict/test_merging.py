"""Which rank is named when several have died by the time their launcher looks."""

import signal
from itertools import permutations

import pytest

from nandiag.diagnosis import Checked, Diagnosis
from nandiag.protocol import Answer, Death, Outcome, Reply
from nandiag.verdict.merging import merge

KILLED, ENDED, ABORTED = -signal.SIGKILL, -signal.SIGTERM, -signal.SIGABRT


def answer(rank, time, error=None):
    verdict = "script_error" if error else "clean"
    diagnosis = Diagnosis(verdict, message=error, steps_run=3, checked=Checked(ranks=3))
    return Answer(diagnosis, rank, explains_exit=bool(error), time=time)


RAISED = [answer(1, 1.0, "ValueError"), answer(0, 3.0), answer(2, 3.0)]
LOST_A_PEER = [answer(0, 1.0, "Connection closed by peer"), answer(2, 3.0)]
ENDED_WELL = [answer(rank, 1.0) for rank in range(3)]


@pytest.mark.parametrize(
    ("answers", "statuses", "message"),
    [
        (RAISED, {1: 1}, "Rank 1: ValueError"),
        (RAISED, {0: ENDED, 1: 1, 2: ENDED}, "Rank 1: ValueError"),
        (RAISED, {0: 1, 1: 1, 2: ABORTED}, "Rank 1: ValueError"),
        (RAISED, {0: 1}, "Rank 1: ValueError"),
        (LOST_A_PEER, {0: 1, 1: KILLED}, "Rank 1 was killed by SIGKILL"),
        (LOST_A_PEER, {0: 1, 1: KILLED, 2: 1}, "Rank 1 was killed by SIGKILL"),
        (LOST_A_PEER, {0: 1, 2: 1}, "No answer came from rank 1"),
        (ENDED_WELL, {2: ABORTED}, "Rank 2 was killed by SIGABRT"),
    ],
)
def test_the_rank_that_failed_first_is_named(answers, statuses, message):
    for deaths in permutations(Death(*item) for item in statuses.items()):
        replies = (*(Reply((own,)) for own in answers), Reply(deaths=deaths))
        outcome = Outcome(replies, status=1, steps=3, silent=0, crash="", interrupted=None)
        diagnosis, _ = merge(outcome, "The script")
        assert diagnosis.verdict == "script_error"
        assert diagnosis.message.startswith(message)
