"""The report as one page that needs no script and no network."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources

from nandiag import words
from nandiag.diagnosis import Diagnosis, Fault, Hop
from nandiag.render import charts, wording
from nandiag.render.curves import curves
from nandiag.render.outline import Excerpt, Section, outline
from nandiag.render.wording import printable

_LONG_LINES, _LONG_TEXT = 6, 600  # A section longer than either starts folded.


def page(diagnosis: Diagnosis) -> str:
    report = outline(diagnosis, verbose=True)
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    command = printable(f"nandiag {diagnosis.command} {diagnosis.target or ''}".strip())
    body = [
        f'<header class="{diagnosis.verdict}"><p>{escape(command)}</p>',
        f"<h1>{escape(report.headline)}</h1></header>",
        _source(report.excerpt),
        f"<dl>{''.join(map(_section, report.sections))}</dl>",
        *_history(diagnosis),
        *(_path(diagnosis.fault) if diagnosis.fault and diagnosis.fault.path else ()),
    ]
    html = "\n".join(
        [
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{escape(report.headline)}</title><style>\n{style}</style></head><body>",
            *body,
            "</body></html>\n",
        ]
    )
    # Character references keep it ASCII, and so valid in whatever encoding it is saved.
    return html.encode("ascii", "xmlcharrefreplace").decode("ascii")


def embedded(diagnosis: Diagnosis) -> str:
    """The page for a notebook, in a frame that keeps their styles apart."""
    height = 720 if diagnosis.fault else 260
    style = f"width: 100%; height: {height}px; border: 0; resize: vertical"
    return f'<iframe sandbox style="{style}" srcdoc="{escape(page(diagnosis))}"></iframe>'


def _section(section: Section) -> str:
    tag = "code" if section.verbatim or section.label in ("Op", "Tensor") else "p"
    content = "".join(f"<{tag}>{escape(line)}</{tag}>" for line in section.lines)
    if len(section.lines) > _LONG_LINES or max(map(len, section.lines)) > _LONG_TEXT:
        content = (
            f"<details><summary>{escape(section.lines[0][:90])} …</summary>{content}</details>"
        )
    return f"<dt>{escape(section.label)}</dt><dd>{content}</dd>"


def _source(source: Excerpt | None) -> str:
    if source is None:
        return ""
    lines = "".join(
        f"<mark>{escape(line)}</mark>" if line.startswith(">") else f"<span>{escape(line)}</span>"
        for line in source.numbered()
    )
    if source.library_line:
        lines += f"<mark>{escape(source.library_line)}</mark>"
    caption = f"<figcaption>{escape(source.location)}</figcaption>"
    return f'<figure class="source">{caption}<pre>{lines}</pre></figure>'


def _path(fault: Fault) -> Iterator[str]:
    """The ops at which something happens to the value, and folded away, all of them."""
    path = fault.path
    turns = (b for a, b in itertools.pairwise(path) if (a.kind, a.phase) != (b.kind, b.phase))
    telling = [path[0], *turns]
    yield "<h2>From origin to harm</h2>"
    yield from _table(telling, wording.harm(fault, 2))
    if passing := len(path) - len(telling):
        others = words.count(passing, "op")
        yield f"<details><summary>With the {others} that only passed it on</summary>"
        yield from _table(path, wording.harm(fault, 2))
        yield "</details>"


def _table(hops: Iterable[Hop], harm: str) -> Iterator[str]:
    yield '<div class="wide"><table>'
    yield _row("th", ("Function", "Phase", "Layer", "Line", "Bad values"))
    for hop in hops:
        layer = "(root)" if hop.layer == "" else hop.layer or ""
        bad = f"{hop.bad:,} {words.kind(hop.kind)} of {hop.size:,}"
        yield _row("td", (wording.function(hop) or "", hop.phase, layer, wording.place(hop), bad))
    yield f'<tr><td colspan="5" class="harm">{escape(printable(harm))}</td></tr></table></div>'


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(printable(c))}</{tag}>" for c in cells) + "</tr>"


def _history(diagnosis: Diagnosis) -> Iterator[str]:
    history = diagnosis.history
    if history is None or not history.steps:
        return
    trend = diagnosis.fault.trend if diagnosis.fault else None
    since = trend.since_step if trend else None
    if drawn := [charts.line_chart(curve, since) for curve in curves(diagnosis)]:
        yield f'<h2>Curves</h2><div class="curves">{"".join(drawn)}</div>'
    maps = {"Largest output magnitude": history.activations, "Gradient norm": history.gradients}
    if any(maps.values()):
        yield '<h2>Layers by step</h2><div class="wide heat">'
        yield from (charts.heat_map(title, history.steps, by) for title, by in maps.items() if by)
        yield "</div>"
