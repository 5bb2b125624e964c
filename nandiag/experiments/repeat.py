"""Change nothing. A step that is finite now did not fail by its maths."""

from __future__ import annotations

from nandiag import words
from nandiag.diagnosis import Blame
from nandiag.experiments.bench import Bench
from nandiag.experiments.running import Call

_REPEATS = 2  # Beside the run that looked for the origin.


def experiment(bench: Bench) -> None:
    runs = [bench.run(Call.run, with_gradients=False) for _ in range(_REPEATS)]
    outcomes = [not bench.subject.recurred, *(run.passed_checks for run in runs if run)]
    finite, times = sum(outcomes), words.count(len(outcomes), "time")
    bench.record("repeat", f"nothing, {times}", finite > 0)
    if finite:
        layer = bench.culprit.site.layer
        where = "" if layer is None else f" in {words.layer(layer)}"
        bench.blame = Blame(
            "unrepeatable",
            f"{bench.culprit.name}{where} ran again on {bench.device} with the same operands, and "
            f"the step was finite {finite} of {times}. {words.UNREPEATABLE}",
        )
