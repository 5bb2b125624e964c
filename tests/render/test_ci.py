"""JUnit XML, and GitHub's annotations and step summary."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import sample_diagnoses as samples
from markdown_it import MarkdownIt  # Comes with rich.

from nandiag.render import github, junit, terminal
from nandiag.render.wording import printable


def at(file):
    return samples.with_fault(origin=replace(samples.SQRT, file=file), first_nan=None)


@pytest.mark.parametrize(
    ("name", "tag", "failures", "errors"),
    [
        ("backward", "failure", "1", "0"),
        ("clean", "system-out", "0", "0"),
        ("script_error", "error", "0", "1"),
        ("inconclusive", "error", "0", "1"),
        ("interrupted", "error", "0", "1"),
    ],
)
def test_junit_passes_only_a_clean_run(name, tag, failures, errors):
    suite = ElementTree.fromstring(junit.document(samples.ALL[name])).find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == (failures, errors)
    (body,) = suite.find("testcase")
    assert (body.tag, body.text) == (tag, terminal.text(samples.ALL[name], verbose=True))


def test_junit_names_the_line():
    case = ElementTree.fromstring(junit.document(samples.BACKWARD)).find(".//testcase")
    assert (case.get("file"), case.get("line")) == ("train.py", "8")
    assert case.find("failure").get("message").startswith("NaN at step 7 in layer distance")


def test_the_nan_and_its_origin_are_annotated_relative_to_the_workspace(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    nan, inf = github.annotation(samples.BACKWARD, tmp_path).split("\n")
    assert nan.startswith("::error title=nandiag,file=src/train.py,line=8::NaN at step 7")
    assert "%0ATry: Add a small epsilon" in nan
    assert inf.startswith("::error title=nandiag,file=src/train.py,line=9::Origin: Inf at step 7")


def test_a_file_outside_the_workspace_is_not_named(tmp_path):
    line = github.annotation(at(str(tmp_path / "other.py")), tmp_path / "repository")
    assert line.startswith("::error title=nandiag::Inf at step 7")


def test_a_path_cannot_end_its_property(tmp_path):
    line = github.annotation(at(str(tmp_path / "a,b::100%.py")), tmp_path)
    assert line.startswith("::error title=nandiag,file=a%2Cb%3A%3A100%25.py,line=9::")


def test_annotations_without_a_fault():
    assert github.annotation(samples.CLEAN, Path()) == ""
    assert github.annotation(samples.WARNED, Path()) == (
        "::warning title=nandiag::Layer head is near float16's limit."
    )
    assert github.annotation(samples.SCRIPT_ERROR, Path()) == (
        "::error title=nandiag::The script failed after 1 step%0AReason: KeyError: 'label'"
    )


@pytest.mark.parametrize("name", samples.ALL)
def test_awkward_text_stays_text(name):
    diagnosis = samples.with_text(samples.ALL[name], samples.AWKWARD)
    headline, _, details = terminal.text(diagnosis).partition("\n")

    case = ElementTree.fromstring(junit.document(diagnosis).encode("ascii")).find(".//testcase")
    assert case.get("name") == printable(diagnosis.target or "run")

    commands = github.annotation(diagnosis, Path()).splitlines()
    assert len(commands) == len(github.annotation(samples.ALL[name], Path()).splitlines())
    assert all(line.isprintable() and "100%0A" not in line for line in commands)

    _, heading, _, *blocks = MarkdownIt().parse(github.summary(diagnosis))
    assert [token.type for token in heading.children] == ["text", "code_inline"]
    assert heading.children[1].content == headline.replace("##\\[", "##[")
    assert [(b.type, b.content) for b in blocks] == [("fence", details + "\n")] * bool(details)
