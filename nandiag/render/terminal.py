"""The report for a terminal, a pipe or a log."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from nandiag.diagnosis import Diagnosis
from nandiag.render.curves import BARS, curves, sparkline
from nandiag.render.outline import Section, outline
from nandiag.render.wording import inert

_INDENT = 10
_SPARKLINE_WIDTH = 30
_ASCII = str.maketrans(BARS + "×", "_.,-=+*@x")

_Line = tuple[tuple[str, str], ...]  # Pieces of text, each with its style.


def show(
    diagnosis: Diagnosis, stream: TextIO, *, verbose: bool = False, sample: tuple[str, ...] = ()
) -> None:
    """Write the report, with the `sample` itself. Only a terminal gets colour and wrapped lines."""
    on_terminal = stream.isatty()
    lines = _lines(diagnosis, verbose, _columns(stream) if on_terminal else None, sample)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if on_terminal:  # The script's progress bar may have left the cursor in the middle of a line.
        stream.write("\n")
    allows_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if on_terminal and allows_colour:
        console = Console(file=stream, force_terminal=True, force_jupyter=False, soft_wrap=True)
        for line in lines:
            pieces = ((_encodable(inert(piece), encoding), style) for piece, style in line)
            console.print(Text.assemble(*pieces))
    else:
        stream.writelines(_encodable(_plain(line), encoding) + "\n" for line in lines)
    stream.flush()


def text(diagnosis: Diagnosis, *, verbose: bool = False) -> str:
    """The report as a pipe gets it, without the last line break."""
    return "\n".join(map(_plain, _lines(diagnosis, verbose, None)))


def _lines(
    diagnosis: Diagnosis, verbose: bool, columns: int | None, sample: tuple[str, ...] = ()
) -> Iterator[_Line]:
    report = outline(diagnosis, verbose=verbose, sample=sample)
    colour = {"clean": "green", "nonfinite": "red"}.get(diagnosis.verdict, "yellow")
    yield ((report.headline, f"bold {colour}"),)
    if report.excerpt:
        yield ((f"  {report.excerpt.location}", "cyan"),)
        for line in report.excerpt.numbered(None if verbose else 1):
            yield ((f"  {line}".rstrip(), "bold" if line.startswith(">") else "dim"),)
        if report.excerpt.library_line:
            yield ((f"  {report.excerpt.library_line}", "bold"),)
    for section in report.sections:
        yield from _section(section, columns)
        if section.label in ("Trend", "Logs"):
            yield from (((" " * _INDENT + line, ""),) for line in _sparklines(diagnosis, verbose))


def _section(section: Section, columns: int | None) -> Iterator[_Line]:
    styles = {
        "Edit": "bold",
        "Why": "bold",
        "Suspect": "bold",
        "Try": "green",
        "Warning": "yellow",
        "Calls": "dim",
        "Next": "bold",
    }
    label = section.label
    for line in section.lines:
        pieces = [line]
        if columns and not section.verbatim:
            width = max(columns - _INDENT, 30)
            pieces = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        for piece in pieces:
            yield (label.ljust(_INDENT), "cyan"), (piece, styles.get(section.label, ""))
            label = ""


def _sparklines(diagnosis: Diagnosis, verbose: bool) -> list[str]:
    trend = diagnosis.fault.trend if diagnosis.fault else None
    since = trend.since_step if trend else None
    rows = []
    for curve in curves(diagnosis):
        # The latest steps, or the whole climb with a few steps before it.
        climb = 0 if since is None else sum(step >= since for step in curve.steps)
        length = len(curve.steps) if diagnosis.scan else max(_SPARKLINE_WIDTH, climb + 5)
        steps, values = curve.steps[-length:], curve.values[-length:]
        is_worth_showing = len(values) > 2 and (verbose or len(set(values)) > 1)
        if is_worth_showing:
            ends = f"{values[0]:.3g} at step {steps[0]}, {values[-1]:.3g} at step {steps[-1]}"
            rows.append((curve.name, sparkline(values, _SPARKLINE_WIDTH), ends))
    if not verbose:
        # A growing layer or a falling loss scale says more than the gradient norm does.
        telling = [row for row in rows if row[0] not in ("gradient norm", "learning rate")]
        rows = (telling if len(telling) > 1 else rows)[:2]
    width = max((len(name) for name, _, _ in rows), default=0)
    return [f"{name:<{width}}  {bars}  {ends}" for name, bars, ends in rows]


def _plain(line: _Line) -> str:
    return inert("".join(piece for piece, _ in line))


def _encodable(piece: str, encoding: str) -> str:
    try:
        piece.encode(encoding)
    except UnicodeEncodeError:
        return piece.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return piece


def _columns(stream: TextIO) -> int:
    try:
        return os.get_terminal_size(stream.fileno()).columns or 100
    except (OSError, ValueError):
        return 100
