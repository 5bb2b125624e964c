"""The report as JUnit XML: one test case, which any CI server can show."""

from __future__ import annotations

from xml.etree import ElementTree

from nandiag.diagnosis import Diagnosis
from nandiag.render import terminal, wording
from nandiag.render.wording import printable


def document(diagnosis: Diagnosis) -> str:
    """The XML. A fault is a failure, any other unclean verdict an error: a skip looks green."""
    failed = diagnosis.verdict == "nonfinite"
    errored = not failed and diagnosis.verdict != "clean"
    counts = {"tests": "1", "failures": str(int(failed)), "errors": str(int(errored))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="nandiag")
    name = printable(diagnosis.target or diagnosis.command)
    case = ElementTree.SubElement(
        suite, "testcase", classname=f"nandiag.{diagnosis.command}", name=name
    )
    event = wording.culprit(diagnosis)
    if event and event.file:
        case.set("file", printable(event.file))
        if event.line:
            case.set("line", str(event.line))

    if failed or errored:
        message = printable(wording.headline(diagnosis))
        tag = "failure" if failed else "error"
        body = ElementTree.SubElement(case, tag, message=message, type=diagnosis.verdict)
    else:
        body = ElementTree.SubElement(case, "system-out")
    body.text = terminal.text(diagnosis, verbose=True)

    ElementTree.indent(root)
    # Character references keep it ASCII, and so valid in whatever encoding it is saved.
    xml = ElementTree.tostring(root, encoding="us-ascii").decode("ascii")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'
