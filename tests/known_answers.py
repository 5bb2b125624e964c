"""The scripts in `cases/`, and how a report is compared with their answers."""

import json
import shutil
from pathlib import Path

from running import line_of

from nandiag import plain

CASES = Path(__file__).parent / "cases"
ANSWERS = {p.parent.name: json.loads(p.read_text()) for p in sorted(CASES.glob("*/expected.json"))}


def bare(op):
    return (op or "").removeprefix("aten.").split(".")[0].strip("_").removeprefix("foreach_")


def assert_answer(report, name):
    report = report if isinstance(report, dict) else plain.dump(report)
    assert report["verdict"] == "nonfinite", (report["message"], report["notes"])
    answer, origin = ANSWERS[name], ANSWERS[name]["origin"]
    first_nan = answer.get("first_nan", origin if origin["kind"] == "nan" else None)
    for key, expected in (("origin", origin), ("first_nan", first_nan)):
        event = report["fault"][key]
        assert (event is None) == (expected is None), (key, report["notes"])
        if expected is None:
            continue
        wanted = {k: v for k, v in expected.items() if v is not None and k != "ops"}
        if "line" in wanted:
            wanted["line"] = line_of(wanted["line"], CASES / name / "train.py")
        assert {k: event[k] for k in wanted} == wanted, key
        if expected["ops"]:
            assert {bare(event["op"]), event["grad_fn"]} & set(map(bare, expected["ops"])), key
    assert report["fault"]["origin"]["cause"] != "unknown"


def use(name, version="train.py"):
    shutil.copyfile(CASES / name / version, "train.py")
