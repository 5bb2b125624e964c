"""One verdict from the answers of all processes and the way in which the child ended."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from nandiag import frames
from nandiag.cli.launching import Outcome
from nandiag.diagnosis import Diagnosis
from nandiag.errors import OwnBug, UsageError
from nandiag.job import RECEIVED, Answer, Job


def raise_errors(outcome: Outcome) -> None:
    for reply in outcome.replies:
        if reply.usage_error:
            raise UsageError(reply.usage_error)
        if reply.bug:
            raise OwnBug(reply.bug)


def _answers(outcome: Outcome) -> list[Answer]:
    found = {(a.rank, a.time): a for reply in outcome.replies for a in reply.answers}
    return sorted(found.values(), key=lambda answer: (answer.rank, answer.time))


def verdict(outcome: Outcome, job: Job) -> tuple[Diagnosis, Answer | None]:
    """Also returns the answer that it is based on."""
    answers = _answers(outcome)
    speaker = _to_blame(answers)
    if speaker:
        return _with_ranks(speaker, answers), speaker
    answers = [_acquitted(answer) for answer in answers]
    ranks = max((answer.diagnosis.checked.ranks for answer in answers), default=1)
    missing = sorted(set(range(ranks)) - {answer.rank for answer in answers}) if ranks > 1 else []
    failed = [a for a in answers if a.diagnosis.message and a.diagnosis.verdict != "inconclusive"]
    observed = [answer for answer in answers if answer.diagnosis.steps_run] or answers
    doubtful = [answer for answer in observed if answer.diagnosis.verdict != "clean"]
    speaker = (
        min(failed, key=lambda a: a.time) if failed else next(iter(doubtful or observed), None)
    )
    nothing = Diagnosis(
        "inconclusive", message="No step was observed: the script never imported torch."
    )
    diagnosis = speaker.diagnosis if speaker else replace(nothing, steps_run=outcome.steps)
    if outcome.interrupted:
        return replace(
            diagnosis, verdict="interrupted", message="It was stopped by a signal."
        ), speaker
    if missing:  # The others' errors are only their collectives failing.
        message = (
            f"No answer came from rank {', '.join(map(str, missing))}: it was killed or crashed."
        )
        return replace(
            diagnosis, verdict="script_error", message=message + _where(outcome)
        ), speaker
    if failed:
        assert speaker
        prefix = f"Rank {speaker.rank}: " if ranks > 1 else ""
        return replace(diagnosis, message=f"{prefix}{diagnosis.message}"), speaker
    if outcome.status and not (speaker and speaker.explains_exit):
        return replace(diagnosis, verdict="script_error", message=_death(outcome, job)), speaker
    if outcome.silent:
        message = (
            "A process of the script ended without an answer, so its last steps are unchecked."
        )
        return replace(diagnosis, verdict="inconclusive", message=message), speaker
    steps = max((answer.diagnosis.steps_run for answer in answers), default=0)
    return replace(diagnosis, steps_run=steps), speaker


def _only_received(answer: Answer) -> bool:
    fault = answer.diagnosis.fault
    return fault is not None and (fault.origin is None or fault.origin.cause == RECEIVED)


def _to_blame(answers: list[Answer]) -> Answer | None:
    """The rank where the value was born first. What a rank only sent counts if it did harm."""
    faulty = [answer for answer in answers if answer.diagnosis.fault]
    if all(answer.only_sent for answer in faulty):
        return None
    if not any(map(_only_received, faulty)):
        faulty = [answer for answer in faulty if not answer.only_sent]

    def order(answer: Answer) -> tuple[bool, int, int]:
        fault = answer.diagnosis.fault
        assert fault
        return _only_received(answer), (fault.origin or fault).step, answer.rank

    return min(faulty, key=order)


def _with_ranks(speaker: Answer, answers: list[Answer]) -> Diagnosis:
    diagnosis = speaker.diagnosis
    assert diagnosis.fault
    others = [
        a for a in answers if a is not speaker and a.diagnosis.fault and a.rank != speaker.rank
    ]
    received = tuple(a.rank for a in others if _only_received(a))
    also = [str(a.rank) for a in others if not _only_received(a) and not a.only_sent]
    notes = (f"Non-finite values were also born on rank {', '.join(also)}.",) if also else ()
    fault = replace(diagnosis.fault, received_by=received)
    if _only_received(speaker) and fault.origin:
        fault = replace(fault, origin=None, first_nan=None, received_by=(speaker.rank, *received))
        notes = ("The value came through a collective, and no rank saw it being born.",)
    return replace(
        diagnosis, verdict="nonfinite", message=None, fault=fault, notes=diagnosis.notes + notes
    )


def _acquitted(answer: Answer) -> Answer:
    diagnosis = answer.diagnosis
    if diagnosis.fault is None:
        return answer
    ending = "clean" if diagnosis.verdict == "nonfinite" else diagnosis.verdict
    return replace(answer, diagnosis=replace(diagnosis, verdict=ending, fault=None))


def _death(outcome: Outcome, job: Job) -> str:
    assert outcome.status
    who = "The script" if job.script or job.module else "The replay"
    if outcome.status > 0:
        return f"{who} exited with status {outcome.status}."
    name = signal.Signals(-outcome.status).name
    hint = ", which often means that memory ran out" if name == "SIGKILL" else ""
    return f"{who} was killed by {name}{hint}.{_where(outcome)}"


def _where(outcome: Outcome) -> str:
    places = re.findall(r'File "(.*)", line (\d+)', outcome.crash)
    return next((f" It was at {f}:{line}." for f, line in places if frames.is_user_file(f)), "")


def is_our_turn(outcome: Outcome, speaker: Answer | None) -> bool:
    """Under a launcher every rank reaches the same verdict, and one of them reports it."""
    own = [reply.answers[0] for reply in outcome.replies if reply.answers]
    return speaker is None or any((a.rank, a.time) == (speaker.rank, speaker.time) for a in own)
