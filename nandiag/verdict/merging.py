"""One verdict from the answers of all processes and the way in which the child ended."""

from __future__ import annotations

import math
import re
import signal
from dataclasses import replace

from nandiag import frames
from nandiag.diagnosis import Diagnosis
from nandiag.protocol import RECEIVED, Answer, OnFault, Outcome
from nandiag.verdict import grouping

THE_COMMAND = "The command"  # What the child is called under --exec.
_LATE = ("backward", "optimizer")


def _answers(outcome: Outcome) -> list[Answer]:
    answers = [answer for reply in outcome.replies for answer in reply.answers]
    found = {(a.rank, a.time): a for a in sorted(answers, key=lambda a: not a.is_interim)}
    return sorted(found.values(), key=lambda answer: (answer.rank, answer.time))


def merge(outcome: Outcome, who: str) -> tuple[Diagnosis, Answer | None]:
    """Returns the verdict, and the answer that it is based on. `who` names the child."""
    answers = _answers(outcome)
    replaced = [a for a in answers if _was_restarted(a, answers)] if outcome.status == 0 else []
    diagnosis, speaker = _merge([a for a in answers if a not in replaced], outcome, who)
    errors = (answer for answer in map(_with_exit, replaced) if _is_error(answer))
    if first := min(errors, key=lambda answer: answer.time, default=None):
        note = f"Rank {first.rank} failed, and the job was started again: {first.diagnosis.message}"
        diagnosis = replace(diagnosis, notes=(*diagnosis.notes, note))
    return diagnosis, speaker


def _was_restarted(answer: Answer, answers: list[Answer]) -> bool:
    """Whether a launcher has since run its rank again. That does not excuse a fault or a doubt."""
    if answer.diagnosis.checked.ranks == 1 or not _is_error(_with_exit(answer)):
        return False
    return any(later.rank == answer.rank and later.time > answer.time for later in answers)


def _is_error(answer: Answer) -> bool:
    return answer.diagnosis.verdict == "script_error" and answer.diagnosis.fault is None


def _merge(answers: list[Answer], outcome: Outcome, who: str) -> tuple[Diagnosis, Answer | None]:
    speaker = _to_blame(answers)
    if speaker:
        return _with_ending(_with_ranks(speaker, answers), speaker, outcome, who), speaker
    answers = [_with_exit(_acquitted(answer)) for answer in answers]
    ranks = max((answer.diagnosis.checked.ranks for answer in answers), default=1)
    present = {answer.rank for answer in answers if answer.diagnosis.checked.ranks > 1}
    unfollowed = {rank for reply in outcome.replies for rank in reply.unfollowed}
    missing = sorted(set(range(ranks)) - present - unfollowed)
    missing = missing if present and not _left_early(outcome) else []
    failed = [a for a in answers if a.diagnosis.message and a.diagnosis.verdict != "inconclusive"]
    observed = [answer for answer in answers if answer.diagnosis.steps_run] or answers
    if outcome.status == 0:  # A command may well try an import, and go on without it.
        failed = [answer for answer in failed if answer in observed]
    doubtful = [answer for answer in observed if answer.diagnosis.verdict != "clean"]
    speaker = (
        min(failed, key=lambda a: a.time) if failed else next(iter(doubtful or observed), None)
    )
    never = "No step was observed: the script never imported torch."
    if who == THE_COMMAND:
        never = (
            "No step was observed: the command started no Python that imported torch, "
            "or started it without the PYTHONPATH that it was given."
        )
    diagnosis = speaker.diagnosis if speaker else Diagnosis("inconclusive", message=never)
    if not diagnosis.steps_run:  # Those who ran the steps may not have lived to answer.
        diagnosis = replace(diagnosis, steps_run=outcome.steps)
    if outcome.interrupted and not (has_other_commands(outcome) and _is_agreed_failure(outcome)):
        by = "Ctrl-C" if outcome.interrupted == signal.SIGINT else _name(outcome.interrupted)
        return replace(diagnosis, verdict="interrupted", message=f"Stopped by {by}."), speaker
    # Where a rank vanished, the others' errors are only their collectives failing.
    if message := _vanished(outcome, answers, failed, missing):
        return replace(diagnosis, verdict="script_error", message=message), speaker
    if failed:
        assert speaker
        prefix = f"Rank {speaker.rank}: " if ranks > 1 else ""
        return replace(diagnosis, message=f"{prefix}{diagnosis.message}"), speaker
    is_exit_explained = speaker and speaker.explains_exit
    if outcome.status and not is_exit_explained:
        message = _death(who, outcome.status, outcome)
        return replace(diagnosis, verdict="script_error", message=message), speaker
    ended_before_any_answer = outcome.status is None and not answers
    if outcome.silent or ended_before_any_answer:
        message = (
            "A process of the script ended without an answer, so its last steps are unchecked."
        )
        return replace(diagnosis, verdict="inconclusive", message=message), speaker
    if unfollowed:
        message = f"Rank {min(unfollowed)} ran without nandiag. Start every rank under it."
        return replace(diagnosis, verdict="inconclusive", message=message), speaker
    if outcome.unreached:
        message = (
            f"A process imported torch where nandiag could not follow it: {outcome.unreached[0]}. "
            "Have it keep the PYTHONPATH that it is given, as in PYTHONPATH=src:$PYTHONPATH, "
            "and start it without -I, -E or -S."
        )
        return replace(diagnosis, verdict="inconclusive", message=message), speaker
    steps = max((answer.diagnosis.steps_run for answer in answers), default=0)
    return replace(diagnosis, steps_run=steps), speaker


def while_going_on(answer: Answer, on_fault: OnFault) -> Diagnosis:
    """The verdict to show at once, while the script is still running."""
    diagnosis = _with_ranks(answer, [answer])
    how = "goes on, and skips each bad update" if on_fault == "skip" else "goes on"
    return replace(diagnosis, message=f"Training {how}. A summary follows when it ends.")


def _with_ending(diagnosis: Diagnosis, speaker: Answer, outcome: Outcome, who: str) -> Diagnosis:
    """Say how a script ended that went on after its fault, and died before it answered again."""
    if not speaker.is_interim:
        return diagnosis
    death = _death(who, outcome.status, outcome) if outcome.status else ""
    message = f"Training went on after the fault, and ended without a last answer. {death}"
    steps = max(diagnosis.steps_run, outcome.steps)
    return replace(diagnosis, message=message.strip(), steps_run=steps)


def script_exit_code(outcome: Outcome) -> int | None:
    """The script's exit code as a shell would give it. None if nandiag stopped the script."""
    deaths = [death.status for reply in outcome.replies for death in reply.deaths]
    own = [answer.exit_status for answer in _answers(outcome) if answer.exit_status]
    status = outcome.status
    if status is None or deaths:  # The status is a launcher's, or the first rank ended the rest.
        first = [death for death in deaths if death != -signal.SIGTERM] or deaths
        status = next(iter(own or first), None)
    return 128 - status if status is not None and status < 0 else status


def _only_received(answer: Answer) -> bool:
    fault = answer.diagnosis.fault
    return fault is not None and (fault.origin is None or fault.origin.cause == RECEIVED)


def _step_of(answer: Answer) -> int:
    assert answer.diagnosis.fault
    return answer.diagnosis.fault.step


def _to_blame(answers: list[Answer]) -> Answer | None:
    """The rank where the value was made first. What a rank only sent counts if it did harm."""
    faulty = [answer for answer in answers if answer.diagnosis.fault]
    if all(answer.only_sent for answer in faulty):
        return None
    received_at = min((_step_of(a) for a in faulty if _only_received(a)), default=math.inf)
    faulty = [a for a in faulty if not a.only_sent or _step_of(a) >= received_at]

    def order(answer: Answer) -> tuple[bool, bool, bool, int, bool, int]:
        fault = answer.diagnosis.fault
        assert fault
        # A rank that could not pin the origin is likelier than one that saw the value arrive.
        arrived = fault.origin is not None
        # Forked workers may share their weights, and then find in them what another has made.
        found = fault.origin is not None and fault.origin.phase == "state"
        found &= answer.diagnosis.checked.ranks == 1
        step = (fault.origin or fault).step
        # Within a step, what went wrong in backward may follow from another rank's forward pass.
        is_later = fault.origin.phase in _LATE if fault.origin else fault.reached != "loss"
        return _only_received(answer), arrived, found, step, is_later, answer.rank

    return min(faulty, key=order)


def _with_ranks(speaker: Answer, answers: list[Answer]) -> Diagnosis:
    diagnosis = speaker.diagnosis
    assert diagnosis.fault
    others = [
        a for a in answers if a is not speaker and a.diagnosis.fault and a.rank != speaker.rank
    ]
    received = tuple(a.rank for a in others if _only_received(a))
    also = [str(a.rank) for a in others if not _only_received(a) and not a.only_sent]
    notes = (f"Non-finite values were also made on rank {', '.join(also)}.",) if also else ()
    fault = replace(diagnosis.fault, received_by=received)
    if fault.origin is None:  # Then any of the others may be where it was made.
        fault = replace(fault, received_by=())
        notes = (f"It showed on rank {speaker.rank}.",) if diagnosis.checked.ranks > 1 else notes
    elif _only_received(speaker):
        fault = replace(fault, origin=None, first_nan=None, received_by=(speaker.rank, *received))
        notes = ("The value came through a collective, and no rank saw it being made.",)
    messages = (
        a.diagnosis.message for a in (speaker, *others) if a.diagnosis.verdict == "nonfinite"
    )
    diagnosis = replace(
        diagnosis,
        verdict="nonfinite",
        message=next(filter(None, messages), None),
        fault=fault,
        notes=diagnosis.notes + notes,
    )
    went_on = [a.diagnosis for a in answers if a is not speaker and a.went_on]
    return grouping.of_all_ranks(diagnosis, went_on) if speaker.went_on else diagnosis


def _acquitted(answer: Answer) -> Answer:
    diagnosis = answer.diagnosis
    if diagnosis.fault is None:
        return answer
    ending = "clean" if diagnosis.verdict == "nonfinite" else diagnosis.verdict
    return replace(answer, diagnosis=replace(diagnosis, verdict=ending, fault=None))


def _with_exit(answer: Answer) -> Answer:
    """Make a rank's failing exit status its verdict. We never see it if another rank ends first."""
    if not answer.exit_status or answer.explains_exit:
        return answer
    message = f"It exited with status {answer.exit_status}."
    diagnosis = replace(answer.diagnosis, verdict="script_error", message=message)
    return replace(answer, diagnosis=diagnosis)


def _is_agreed_failure(outcome: Outcome) -> bool:
    """Whether all ranks heard of one's failure, so the launcher's SIGTERM only follows from it."""
    answers = [_with_exit(answer) for answer in _answers(outcome)]
    failed = any(answer.diagnosis.verdict == "script_error" for answer in answers)
    return failed and len({a.rank for a in answers}) == answers[0].diagnosis.checked.ranks > 1


def _left_early(outcome: Outcome) -> bool:
    return any(reply.left and reply.answers[0].rank in reply.left for reply in outcome.replies)


def _vanished(
    outcome: Outcome, answers: list[Answer], failed: list[Answer], missing: list[int]
) -> str | None:
    """Name a rank whose death no answer explains, if there is one."""
    # After one rank's error the others answer, and may then die in a collective that it has left.
    explained = {answer.rank for answer in answers if failed and not answer.is_interim}
    deaths = [d for reply in outcome.replies for d in reply.deaths if d.rank not in explained]
    # SIGTERM is how the launcher ends the survivors.
    deaths = [d for d in deaths if d.status != -signal.SIGTERM] or ([] if failed else deaths)
    if deaths and not any(a.explains_exit and a.diagnosis.checked.ranks == 1 for a in answers):
        return _death(f"Rank {deaths[0].rank}", deaths[0].status, outcome)
    if missing:
        ranks = ", ".join(map(str, missing))
        return f"No answer came from rank {ranks}: it was killed or crashed.{_where(outcome)}"
    return None


def _death(who: str, status: int, outcome: Outcome) -> str:
    if status > 0:
        return f"{who} exited with status {status}."
    hint = ", which often means that memory ran out" if status == -signal.SIGKILL else ""
    return f"{who} was killed by {_name(-status)}{hint}.{_where(outcome)}"


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _where(outcome: Outcome) -> str:
    places = re.findall(r'File "(.*)", line (\d+)', outcome.crash)
    return next((f" It was at {f}:{line}." for f, line in places if frames.is_user_file(f)), "")


def has_other_commands(outcome: Outcome) -> bool:
    """Whether some of the job's ranks run under another command."""
    return any(reply.has_other_commands for reply in outcome.replies)


def is_our_turn(outcome: Outcome, speaker: Answer | None, first_rank: bool) -> bool:
    """Whether this command reports. If a job has several, all reach the same verdict.

    `first_rank`: by its environment, it has rank 0 or is the only one. That counts only if its
    script has joined no process group.
    """
    own = [reply.answers[0] for reply in outcome.replies if reply.answers]
    ranks = {answer.rank for answer in own if answer.diagnosis.checked.ranks > 1}
    may_speak = ranks or first_rank
    if not has_other_commands(outcome) and may_speak:
        return True
    settled = (speaker and speaker.diagnosis.fault) or _is_agreed_failure(outcome)
    if outcome.interrupted and not settled:
        # The launcher signals every rank, also when one has died and reported its own death.
        if not ranks:
            return first_rank
        return 0 in ranks and not (speaker and speaker.diagnosis.verdict == "script_error")
    if speaker is None or (outcome.status and speaker.diagnosis.verdict == "clean"):
        return True  # Only we know how our script ended.
    if _left_early(outcome):
        return False
    left = {rank for reply in outcome.replies for rank in reply.left}
    if speaker.rank in left:
        return min({a.rank for a in _answers(outcome)} - left) in {a.rank for a in own}
    return any((a.rank, a.time) == (speaker.rank, speaker.time) for a in own)
