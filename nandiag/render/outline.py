"""What a report says and in which order, before any format lays it out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from nandiag import words
from nandiag.diagnosis import Diagnosis, Event, Fault, Frame, Replay, SourceLine, Suspect, code_of
from nandiag.render import wording
from nandiag.render.wording import printable

_CHAIN_WIDTH = 170  # Two lines of a terminal.
_MODULE_CALL = frozenset({"_wrapped_call_impl", "_call_impl", "inner"})  # Around every forward.


@dataclass(frozen=True)
class Section:
    label: str
    lines: tuple[str, ...]
    verbatim: bool = False  # To be copied, so never wrapped.


@dataclass(frozen=True)
class Excerpt:
    """Source lines around an event's own."""

    location: str
    line: int | None
    source: tuple[SourceLine, ...]
    library_line: str | None = None  # The line of a library that the event's own has called.

    def numbered(self, reach: int | None = None) -> list[str]:
        """The lines with a gutter, and ">" before the event's own."""
        near = list(self.source)
        if reach is not None and self.line is not None:
            near = [line for line in near if abs(line.number - self.line) <= reach]
        width = max((len(str(line.number)) for line in near), default=0)
        margin = min((len(s.text) - len(s.text.lstrip()) for s in near if s.text), default=0)
        return [
            f"{'>' if s.number == self.line else ' '} {s.number:>{width}} | {s.text[margin:]}"
            for s in near
        ]


@dataclass(frozen=True)
class Outline:
    """A report's content. Each string is one printable line, not yet escaped for any markup."""

    headline: str
    excerpt: Excerpt | None
    sections: tuple[Section, ...]


def outline(diagnosis: Diagnosis, *, verbose: bool = False, sample: Sequence[str] = ()) -> Outline:
    """`sample` shows the training data itself, which is for a terminal only."""
    sections = []
    for section in _sections(diagnosis, verbose):
        if section.label == "Sample":
            section = replace(section, lines=(*section.lines, *sample))
        if lines := tuple(printable(line) for line in section.lines if line):
            sections.append(replace(section, lines=lines))
    headline = printable(wording.headline(diagnosis))
    return Outline(headline, _line_to_fix(diagnosis), tuple(sections))


def _line_to_fix(diagnosis: Diagnosis) -> Excerpt | None:
    """The origin's, since a first NaN elsewhere only follows from it."""
    event = wording.culprit(diagnosis)
    origin = origin_elsewhere(diagnosis.fault) if diagnosis.fault else None
    if origin and (lines := excerpt(origin)):
        what = f"the {words.kind(origin.kind)} was {'made' if origin.op else 'read'}"
        return replace(lines, location=f"{lines.location}, where {what}")
    return excerpt(event) if event else None


def origin_elsewhere(fault: Fault) -> Event | None:
    """The origin, if it has a line, and that is not the first NaN's."""
    origin, nan = earlier_origin(fault), fault.first_nan
    if origin is None or nan is None or origin.file is None:
        return None
    places = {(wording.place(own), wording.library_line(own)) for own in (origin, nan)}
    return origin if len(places) > 1 else None


def excerpt(event: Event) -> Excerpt | None:
    if event.file is None:
        return None
    source = (replace(s, text=printable(s.text.expandtabs(4).rstrip())) for s in event.source)
    inner = printable(wording.library_line(event)) or None
    return Excerpt(printable(wording.location(event)), event.line, tuple(source), inner)


def earlier_origin(fault: Fault) -> Event | None:
    """The origin, if the first NaN is another event. One may be a less detailed copy."""

    def identity(event: Event) -> tuple[object, ...]:
        return event.step, event.rank, event.phase, event.kind, event.op, event.file, event.line

    origin, nan = fault.origin, fault.first_nan
    are_apart = origin and nan and identity(origin) != identity(nan)
    return origin if are_apart else None


def _sections(diagnosis: Diagnosis, verbose: bool) -> Iterator[Section]:
    def some(label: str, lines: Sequence[str], limit: int) -> Section:
        if verbose or len(lines) <= limit:
            return Section(label, tuple(lines))
        more = f"{lines[limit - 1]} (+{len(lines) - limit:,} more with --verbose)"
        return Section(label, (*lines[: limit - 1], more))

    fault = diagnosis.fault
    yield some("Unseen", diagnosis.unobserved, 3)
    yield Section("Job" if fault else "Reason", tuple((diagnosis.message or "").splitlines()))
    if scan := diagnosis.scan:
        yield Section("Timeline", tuple(wording.timeline(scan, None if verbose else 8)), True)
        yield Section("Logs", (wording.logs(scan),))
    if diagnosis.replay:
        yield Section("Replay", tuple(_replay(diagnosis.replay, diagnosis)))
    if fault:
        yield Section("Edit", (f"{fault.edit[0].upper()}{fault.edit[1:]}." if fault.edit else "",))
        yield from _fault(fault, diagnosis, verbose)
        later = diagnosis.later_faults
        yield some("Later", [wording.later_fault(f, diagnosis) for f in later if not f.edit], 5)
        yield some("Also", [wording.further_finding(f, diagnosis) for f in later if f.edit], 5)
    went_on = fault and diagnosis.steps_run > fault.step + 1
    if went_on and diagnosis.skipped_updates:
        skipped = words.count(diagnosis.skipped_updates, "update")
        yield Section("Skipped", (f"{skipped} in {words.count(diagnosis.steps_run, 'step')}.",))
    if scan := diagnosis.scan:
        yield Section("Layout", (scan.layout,))
        yield some("Bad", [wording.tensor(t) for t in scan.nonfinite], 10)
        at_risk = [f"{wording.values(t)}, near overflow" for t in scan.near_overflow]
        yield some("At risk", at_risk, 5)
    shows_coverage = verbose or not fault
    if diagnosis.probe and shows_coverage:
        yield Section("Tried", tuple(wording.tried(diagnosis.probe)))
        yield some("Closest", [wording.margin(entry) for entry in diagnosis.probe.closest], 3)
    if shows_coverage:
        yield Section("Checked", (wording.coverage(diagnosis),))
        yield some("Absorbed", [wording.absorbed(entry) for entry in diagnosis.absorbed], 2)
    yield some("Warning", diagnosis.warnings, 1 if fault else 4)
    notes = [note for note in diagnosis.notes if note not in diagnosis.unobserved]
    yield some("Note", notes, 2 if fault else 6)
    yield some("Replaced", diagnosis.substitutions, 1 if fault else 4)
    yield Section("Saved", (diagnosis.checkpoint or "",), verbatim=True)
    yield Section("Next", (diagnosis.next_command or "",), verbatim=True)


def _replay(replay: Replay, diagnosis: Diagnosis) -> Iterator[str]:
    if replay.source == "tape":
        yield "From the recorded ops, without the script."
    elif replay.batch_matched is False and replay.outcome == "not_reproduced":
        yield "From the script, on the checkpoint's state and the batch as your change leaves it."
    else:
        yield (
            "From the script, on the checkpoint's state. "
            + {
                True: "The batch matched the recorded one.",
                False: "The batch did not match the recorded one, so this is not the same test.",
                None: "The batch could not be compared with the recorded one.",
            }[replay.batch_matched]
        )
    if replay.recorded and replay.outcome != "reproduced":
        yield f"Recorded: {wording.happening(replay.recorded, diagnosis)}"
    if replay.dtype == "float64" and replay.outcome == "reproduced":
        yield "Failing in float64 too does not prove that the fault is mathematical."
    elif replay.dtype and replay.outcome == "not_reproduced":
        yield f"This holds for the replayed steps: a diverging run overflows {replay.dtype} later."


def _fault(fault: Fault, diagnosis: Diagnosis, verbose: bool) -> Iterator[Section]:
    event, earlier = wording.culprit(diagnosis), earlier_origin(fault)
    if event:
        yield Section("Why", tuple(_why(fault.origin or event, verbose)))
        if earlier and event.why:
            yield Section("Then", (event.why,))
    if fault.suspects:
        yield Section("Suspect", tuple(_suspect(fault.suspects[0])))
    if diagnosis.scan:  # Its advice is a next step, and no cure that could be tested.
        yield Section("Try", ((event and event.remedy) or "",))
    else:
        yield from _advice(fault, verbose)
    rows = wording.sample(fault.sample, None if verbose else 3) if fault.sample else ""
    yield Section("Sample", (rows,))
    if earlier:
        yield Section("Origin", tuple(_origin(earlier, diagnosis, verbose)))
    if event:
        lines = (*(_place(event) if origin_elsewhere(fault) else ()), wording.node(event))
        yield Section("Op" if event.op else "Tensor", (*lines, wording.call(event)))
    if not diagnosis.scan:
        yield Section("Harm", (wording.harm(fault, None if verbose else 2),))
    if ranks := fault.received_by:
        names = words.listing(ranks, None if verbose else 8)
        yield Section("Ranks", (f"Rank{'s' if len(ranks) > 1 else ''} {names} only received it.",))
    if fault.trend:
        yield Section("Trend", (fault.trend.summary,))
    if event and not diagnosis.scan:  # A scan runs no op.
        yield Section("Proof", (wording.proof(fault),))
        if verbose:
            calls = list(map(_frame, event.stack))
            if earlier and earlier.stack and earlier.stack != event.stack:
                calls += ["And to the origin:", *map(_frame, earlier.stack)]
            yield Section("Calls", tuple(calls), verbatim=True)
        else:
            yield Section("Calls", (_chain(event.stack),))


def _advice(fault: Fault, verbose: bool) -> Iterator[Section]:
    cure, blame = fault.cure, fault.blame
    if blame:
        yield Section("Blame", (wording.blame(blame),))
    yield Section("Try", tuple(wording.advice(fault)))
    if cure and "\n" in cure.code:
        yield Section("Code", tuple(cure.code.splitlines()), verbatim=True)
    if blame and blame.script:
        yield Section("Bug", tuple(blame.script.splitlines()), verbatim=True)
    if verbose:
        others = [(*_suspect(own), wording.untested(own.remedy)) for own in fault.suspects[1:]]
        yield Section("Or else", tuple(itertools.chain(*others)))
        yield Section("Changes", tuple(map(wording.experiment, fault.experiments)))


def _suspect(suspect: Suspect) -> Iterator[str]:
    yield suspect.why
    if suspect.code:
        yield f"{wording.place(suspect)}: {suspect.code}"
    if indices := suspect.dataset_indices:
        yield f"Dataset {'index' if len(indices) == 1 else 'indices'} {words.listing(indices, 8)}."


def _place(event: Event) -> Iterator[str]:
    yield ": ".join(filter(None, (wording.place(event), code_of(event))))
    yield wording.library_line(event)


def _origin(event: Event, diagnosis: Diagnosis, verbose: bool) -> Iterator[str]:
    yield wording.happening(event, diagnosis)
    if verbose:
        yield wording.node(event)
    yield wording.call(event)


def _why(event: Event, verbose: bool) -> Iterator[str]:
    yield event.why or ""
    if event.cause == "unknown":
        at = f" at {list(event.element)}" if event.element else ""
        yield "No rule fits this case." + (f" The operands{at}:" if event.inputs else "")
        shown = event.inputs[: None if verbose else 4]
        yield from map(wording.values, shown)
        if hidden := len(event.inputs) - len(shown):
            yield f"(+{hidden:,} more with --verbose)"


def _frame(frame: Frame) -> str:
    code = f": {frame.code.strip()}" if frame.code else ""
    return f"{frame.file}:{frame.line} in {frame.function}{code}"


def _chain(stack: Sequence[Frame]) -> str:
    """The call chain in brief. A run of library frames shows its innermost, which says the most."""
    links = []
    telling = (frame for frame in stack if frame.user or frame.function not in _MODULE_CALL)
    for user, group in itertools.groupby(telling, lambda frame: frame.user):
        frames = list(group)
        if not user and len(frames) > 1:
            links.append("...")
        shown = frames if user else frames[-1:]
        links += [f"{PurePath(f.file).name}:{f.line} {f.function}" for f in shown]
    if len(" > ".join(links)) > _CHAIN_WIDTH and len(links) > 3:
        links[1] = "..."
        while len(links) > 3 and (len(" > ".join(links)) > _CHAIN_WIDTH or links[2] == "..."):
            del links[2]
    return " > ".join(links)
