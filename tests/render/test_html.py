"""The HTML page, as parsed and as a real browser shows it."""

import html
import math
import os
import re
import shutil
import subprocess
import zlib
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import sample_diagnoses as samples
from hypothesis import given, settings
from hypothesis import strategies as st

import nandiag.render.html  # noqa: F401
from nandiag import render, trend
from nandiag.diagnosis import History
from nandiag.render.charts import heat_map
from nandiag.render.wording import printable


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def browse(tmp_path):
    """Opens a diagnosis in headless Chromium, and returns what Chromium prints."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it.

    def open_page(diagnosis, *options):
        page = tmp_path / "report.html"
        page.write_text(render.html.page(diagnosis))
        command = [chromium, *flags, f"--user-data-dir={tmp_path / 'profile'}", *options]
        return subprocess.check_output(
            [*command, page.as_uri()], stderr=subprocess.DEVNULL, encoding="utf-8", timeout=120
        )

    return open_page


def test_the_page_holds_the_whole_diagnosis():
    text = Page(render.html.page(samples.BACKWARD)).text
    for part in (
        "NaN at step 7 in layer distance, function PowBackward0",
        "train.py:8: squared = (a - b).pow(2).sum(dim=1)",
        ">  9 |     return squared.sqrt()",
        "AddmmBackward0backwardtower.2256 NaN of 256",
        "/venv/torch/nn/modules/module.py:1789 in _call_impl",
        "tower.2.bias",
        "nan at step 7",
        "Largest output magnitude",
    ):
        assert part in text


@pytest.mark.parametrize("name", samples.ALL)
def test_the_page_loads_nothing_and_awkward_text_adds_no_markup(name):
    source = render.html.page(samples.with_text(samples.ALL[name], samples.AWKWARD))
    page = Page(source)
    assert source.isascii()
    assert not page.tags & {"script", "b", "link", "img"}
    assert not page.attributes & {"src", "href", "style"}
    assert "url(" not in source


def test_heat_map_cells():
    svg = heat_map("t", range(6), {"a": (1.0, 1.0, 1e3, 1e9, None, math.nan)})
    row = svg[: svg.index("</g>")]
    cells = re.findall(r'<rect class="(\w+)".*?width="([\d.]+)"', row)
    assert cells == [("h0", "220.0"), *((shade, "110.0") for shade in ("h3", "h9", "none", "bad"))]


def test_one_bad_value_among_a_thousand_layers_stays_visible():
    layers = {f"layer{index}": (1.0,) * 400 for index in range(1200)}
    layers["layer605"] = (1.0,) * 200 + (math.inf,) + (1.0,) * 199
    svg = heat_map("t", range(400), layers)
    (row,) = (row for row in re.findall("<g .*?</g>", svg) if 'class="bad"' in row)
    assert "layer600 to layer611 (12 layers)" in row
    assert len(svg) < 100_000


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.none() | st.floats(), max_size=12).map(tuple), min_size=4, max_size=4))
def test_any_numbers_can_be_judged_and_drawn(curves):
    loss, norm, first, second = curves
    steps = tuple(range(max(map(len, curves))))
    history = History(steps, loss, norm, loss, norm, {"": first, "b": second}, {"b": first})
    diagnosis = replace(samples.with_fault(trend=trend.judge(history, 11)), history=history)
    render.terminal.text(diagnosis)
    assert not re.search(r'="[^"]*\b(nan|inf)\b', render.html.page(diagnosis))


def test_chromium_shows_awkward_text_as_text(browse):
    dom = browse(samples.with_text(samples.CROWDED, samples.AWKWARD), "--dump-dom")
    assert printable(samples.AWKWARD) in html.unescape(re.search("<h1>(.*?)</h1>", dom)[1])
    assert {"svg", "rect", "table", "mark"} <= Page(dom).tags
    assert not Page(dom).tags & {"script", "b"}


@pytest.mark.parametrize(("scheme", "colour"), [(1, "ffffff"), (0, "0f1216")])
def test_chromium_follows_light_and_dark(browse, tmp_path, scheme, colour):
    shot = tmp_path / "page.png"
    preference = f"--blink-settings=preferredColorScheme={scheme}"
    browse(samples.CROWDED, preference, f"--screenshot={shot}")
    png = shot.read_bytes()
    # Every PNG filter leaves the first pixel as it is.
    first_row = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :], 4)
    assert first_row[1:4].hex() == colour
