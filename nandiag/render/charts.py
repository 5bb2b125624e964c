"""Line charts and heat maps as inline SVG, coloured by `report.css`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from nandiag.render.curves import Curve, Scale, spans, worst
from nandiag.render.wording import printable

_SHADES = 10
_ROWS, _COLUMNS = 100, 130  # Beyond these, neighbours share a cell, which keeps the page small.
_LABEL_LENGTH = 38


def line_chart(curve: Curve, since: int | None) -> str:
    """A curve, with a mark at each NaN or Inf and a dashed line where its trend began."""
    left, right, top, bottom = 66, 440, 10, 120
    scale = Scale.of(curve.values)
    first, last = curve.steps[0], curve.steps[-1]

    def x(step: int) -> float:
        return round(left + (right - left) * (step - first) / max(1, last - first), 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - top) * scale.fraction(value), 1)

    parts = [f'<path class="axis" d="M{left} {top}V{bottom}H{right}"/>']
    if since is not None and first <= since <= last:
        parts.append(f'<path class="since" d="M{x(since)} {top}V{bottom}"/>')
    points = zip(curve.steps, curve.values)
    for finite, run in itertools.groupby(points, lambda point: math.isfinite(point[1])):
        if finite:  # "h0" makes a lone point visible.
            path = "L".join(f"{x(step)} {y(value)}" for step, value in run)
            parts.append(f'<path class="curve" d="M{path}h0"/>')
        else:
            parts += [
                f'<circle class="bad" cx="{x(step)}" cy="{top}" r="4">'
                f"<title>{value} at step {step}</title></circle>"
                for step, value in run
            ]
    if any(map(math.isfinite, curve.values)):
        parts += [_text(left - 6, y(v) + 4, f"{v:.3g}", "end") for v in {scale.low, scale.high}]
    parts += [_text(left, 136, f"step {first}"), _text(right, 136, str(last), "end")]
    caption = curve.name + (" (log scale)" if scale.logarithmic else "")
    return _figure(caption, 450, 142, parts)


def heat_map(title: str, steps: Sequence[int], layers: Mapping[str, Sequence[float | None]]) -> str:
    """Layers down, steps across. The shade is the logarithm of the magnitude."""
    left, width = 260, 660
    names, curves = list(layers), list(layers.values())
    rows, columns = spans(len(names), _ROWS), spans(len(steps), _COLUMNS)
    grid = [[_cell(curves[row], column) for column in columns] for row in rows]
    sizes = [abs(v) for row in grid for v in row if v and math.isfinite(v)]
    scale = Scale.of(sizes)
    height, unit = (16 if len(rows) <= 40 else 11), width / len(columns)

    parts = []
    for index, (row, cells) in enumerate(zip(rows, grid)):
        top = index * height
        name = printable(names[row.start]) or "(root)"
        label = name if len(name) <= _LABEL_LENGTH else "…" + name[-_LABEL_LENGTH + 1 :]
        if others := len(names[row]) - 1:
            name += f" to {printable(names[row][-1])} ({others + 1} layers)"
        parts.append(f'<g class="row"><title>{escape(name)}</title>')
        parts.append(_text(left - 6, top + height / 2 + 4, label, "end"))
        for shade, start, length in _runs([_shade(cell, scale) for cell in cells]):
            parts.append(
                f'<rect class="{shade}" x="{left + start * unit:.1f}" y="{top}" '
                f'width="{length * unit:.1f}" height="{height - 1}"/>'
            )
        parts.append("</g>")

    # Older steps are thinned out, so the ticks are evenly spaced but their numbers are not.
    base = len(rows) * height + 14
    for index in sorted({round(i * (len(columns) - 1) / 6) for i in range(7)}):
        step = steps[columns[index]][-1]
        parts.append(_text(left + (index + 0.5) * unit, base, str(step), "middle"))
    parts.append(_text(left - 20, base, "step", "end"))
    parts += _legend(left, base + 12, scale)
    shared = len(rows) < len(names) or len(columns) < len(steps)
    caption = title + (" (neighbours share a cell, which shows their largest)" if shared else "")
    return _figure(caption, left + width + 24, base + 28, parts)


def _cell(curves: Sequence[Sequence[float | None]], column: slice) -> float | None:
    values = [value for curve in curves for value in curve[column] if value is not None]
    return worst(values) if values else None


def _shade(value: float | None, scale: Scale) -> str:
    if value is None:
        return "none"
    if not math.isfinite(value):
        return "bad"
    if value == 0:
        return "h0"
    # Two decades at least, or a steady run's noise would look like a fire.
    span = max(2.0, math.log10(scale.high) - math.log10(scale.low))
    return f"h{round((_SHADES - 1) * (math.log10(abs(value)) - math.log10(scale.low)) / span)}"


def _runs(shades: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    start = 0
    for shade, run in itertools.groupby(shades):
        length = len(list(run))
        yield shade, start, length
        start += length


def _legend(left: int, top: int, scale: Scale) -> list[str]:
    def swatch(shade: str, x: int) -> str:
        return f'<rect class="{shade}" x="{left + x}" y="{top}" width="16" height="11"/>'

    return [
        _text(left + 54, top + 10, f"{scale.low:.2g}", "end"),
        *(swatch(f"h{index}", 60 + 16 * index) for index in range(_SHADES)),
        _text(left + 226, top + 10, f"{max(scale.high, 100 * scale.low):.2g}"),
        swatch("bad", 310),
        _text(left + 332, top + 10, "NaN or Inf"),
        swatch("none", 420),
        _text(left + 442, top + 10, "not measured"),
    ]


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(caption: str, width: int, height: int, parts: Sequence[str]) -> str:
    return (
        f"<figure><figcaption>{escape(caption)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(caption)}">'
        f"{''.join(parts)}</svg></figure>"
    )
