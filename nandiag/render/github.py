"""Annotations and the step summary for GitHub Actions."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from nandiag.diagnosis import Diagnosis, Event
from nandiag.render import terminal, wording
from nandiag.render.outline import earlier_origin, outline
from nandiag.render.wording import printable

_ANNOTATED = frozenset(
    {"Reason", "Edit", "Op", "Tensor", "Origin", "Why", "Suspect", "Try", "Harm", "Bad"}
)


def annotation(diagnosis: Diagnosis, workspace: Path) -> str:
    """Workflow commands, one a line, without the last line break; "" if all is well."""
    report = outline(diagnosis)
    commands = []
    if diagnosis.verdict != "clean":
        sections = [section for section in report.sections if section.label in _ANNOTATED]
        lines = [report.headline, *(f"{s.label}: " + "\n".join(s.lines) for s in sections)]
        commands.append(_command("error", lines, wording.culprit(diagnosis), workspace))
    # The line to fix is usually the Inf's, so it gets a mark of its own.
    if diagnosis.fault and (origin := earlier_origin(diagnosis.fault)):
        remedy = wording.remedy(diagnosis.fault)
        texts = f"Origin: {wording.happening(origin, diagnosis)}", origin.why, remedy
        lines = [printable(text) for text in texts if text]
        commands.append(_command("error", lines, origin, workspace))
    for finding in diagnosis.later_faults:
        if not (finding.edit and finding.origin):
            continue
        heading = wording.further_finding(finding, diagnosis)
        texts = heading, finding.origin.why, wording.remedy(finding)
        lines = [printable(text) for text in texts if text]
        commands.append(_command("error", lines, finding.origin, workspace))
    commands += [_command("warning", [printable(w)], None, workspace) for w in diagnosis.warnings]
    return "\n".join(commands)


def summary(diagnosis: Diagnosis) -> str:
    """The report as Markdown. The details go in a code block, where no markup is read."""
    details = terminal.text(diagnosis).partition("\n")[2]
    # GitHub also makes links, mentions and emoji of escaped text, but not of a code span.
    headline = outline(diagnosis).headline
    ticks = _fence(headline, 1)
    heading = f"### nandiag: {ticks} {headline} {ticks}\n"
    fence = _fence(details, 3)
    return f"{heading}\n{fence}text\n{details}\n{fence}\n" if details else heading


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _command(level: str, lines: Iterable[str], event: Event | None, workspace: Path) -> str:
    properties = "title=nandiag"
    if event and event.file and (file := _inside(event.file, workspace)):
        escaped = _escape(printable(file)).replace(":", "%3A").replace(",", "%2C")
        properties += f",file={escaped}" + (f",line={event.line}" if event.line else "")
    message = _escape("\n".join(lines))
    return f"::{level} {properties}::{message}"


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\n", "%0A")


def _inside(file: str, workspace: Path) -> str | None:
    """The path within the repository. A relative one starts at the working directory."""
    try:
        return Path(file).resolve().relative_to(workspace.resolve()).as_posix()
    except (OSError, ValueError):
        return None
