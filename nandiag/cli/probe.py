"""`nandiag probe`: search a script's first steps, then run it again on each edit that did harm."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from nandiag import files
from nandiag.cli import checks, delivery
from nandiag.cli.delivery import Reports
from nandiag.cli.launching import launch_script, launch_worker
from nandiag.cli.options import Options
from nandiag.cli.run import completed, name_of_child, script_request
from nandiag.cli.signals import Signals
from nandiag.diagnosis import EXIT_CODES, Diagnosis
from nandiag.journal.putting_back import put_back
from nandiag.journal.records import Journal
from nandiag.protocol import Answer, Candidate, CheckRequest, ScriptRequest, Search
from nandiag.verdict import merging
from nandiag.verdict import probe as verdict
from nandiag.verdict.probe import Confirmation

STEPS = 3
_MOST_SECOND_RUNS = 6


def probe(options: Options, config: Path | None) -> int:
    checks.check_script(options)
    checks.check_outputs(options, config)
    request = script_request("probe", replace(options, steps=options.steps or STEPS))
    checks.remove_stale_reports(options)
    signals, out = Signals(), Path(options.out)
    needs_check = options.device not in (None, "cpu")
    if needs_check and launch_worker(CheckRequest(options.device), signals).interrupted:
        return EXIT_CODES["interrupted"]
    staging, had_out = files.staging_prefix(out), out.exists()
    request = replace(request, launch=replace(request.launch, is_seeded=True), staging=staging)
    try:
        with tempfile.TemporaryDirectory(prefix="nandiag-edits-") as folder:
            search = Search(folder, options.bold, options.budget)
            return _Probing(replace(request, search=search), options, signals, config).run()
    finally:
        files.remove_staged(staging)
        if not had_out:
            with contextlib.suppress(OSError):  # It is empty if no checkpoint was a finding's.
                out.rmdir()


class _Probing:
    """The runs of the script that one command makes."""

    def __init__(
        self, request: ScriptRequest, options: Options, signals: Signals, config: Path | None
    ) -> None:
        self._request, self._options = request, options
        self._signals, self._config, self._out = signals, config, Path(options.out)

    def run(self) -> int:
        request = self._request
        outcome = launch_script(request, self._signals)
        diagnosis, speaker = merging.merge(outcome, name_of_child(request), request.launch.is_rank)
        diagnosis = replace(diagnosis, script_exit_code=merging.script_exit_code(outcome))
        if request.launch.is_rank and not merging.is_our_turn(outcome, speaker, os.environ["RANK"]):
            delivery.stay_quiet(diagnosis)
            return diagnosis.exit_code
        staged = speaker.staged if speaker and diagnosis.fault else None
        if diagnosis.fault and not (diagnosis.fault.confirmed or request.launch.is_rank):
            # `run` sees more than the one step that the search has run again.
            again, answer = self._run_again(request.steps, None, "tracing the fault")
            if again.fault and answer:
                diagnosis, staged = replace(again, probe=diagnosis.probe), answer.staged
        elif speaker and speaker.candidates and diagnosis.verdict in ("clean", "script_error"):
            diagnosis, staged = self._confirm(diagnosis, speaker.candidates)
        diagnosis = completed(diagnosis, request, self._out, staged, self._config)
        return Reports(self._options, self._out).deliver(diagnosis, staged)

    def _confirm(
        self, searched: Diagnosis, candidates: tuple[Candidate, ...]
    ) -> tuple[Diagnosis, str | None]:
        """Returns the verdict, and the first finding's checkpoint."""
        confirmations: list[Confirmation] = []
        waiting = sorted(candidates, key=lambda candidate: not candidate.in_training)
        findings: list[str | None] = []
        for number in range(1, _MOST_SECOND_RUNS + 1):
            if not waiting:
                break
            candidate = waiting.pop(0)
            # A value that the step leaves behind does its harm in the next one.
            steps, task = candidate.step + 2, f"confirming edit {number}"
            diagnosis, answer = self._run_again(steps, candidate.witness, task)
            if diagnosis.verdict == "interrupted":
                return replace(diagnosis, probe=searched.probe), None
            result = answer.edit_result if answer and answer.edit_result else "not_fed"
            if result != "harmless":
                waiting = [other for other in waiting if other.origin != candidate.origin]
            if result == "harmful" and answer:
                if not verdict.is_new(diagnosis, confirmations):
                    continue
                findings.append(answer.staged)
                if len(findings) > 1:
                    diagnosis = self._publish_later(diagnosis, answer.staged, len(findings))
            confirmations.append(Confirmation(candidate, result, diagnosis))
        tried = {own.candidate.origin for own in confirmations}
        untried = [candidate for candidate in waiting if candidate.origin not in tried]
        return verdict.of_confirmations(searched, confirmations, untried), next(
            iter(findings), None
        )

    def _publish_later(self, diagnosis: Diagnosis, staged: str | None, number: int) -> Diagnosis:
        folder = self._out / f"finding-{number}"
        without_files = replace(self._options, html=None, junit=None, json=None)
        diagnosis = completed(diagnosis, self._request, folder, staged, self._config)
        return Reports(without_files, folder).write(diagnosis, staged)

    def _run_again(
        self, steps: int | None, witness: str | None, task: str
    ) -> tuple[Diagnosis, Answer | None]:
        """Under `run`. Nothing that the script prints is shown, and nothing that it saves stays."""
        assert self._request.search
        parent = Path.cwd() if os.access(".", os.W_OK) else Path(self._request.search.folder)
        journal = Journal.create(parent)
        request = replace(
            self._request,
            command="run",
            steps=steps,
            search=None,
            witness=witness,
            journal=str(journal.folder),
        )
        try:
            outcome = launch_script(request, self._signals, hidden_as=f"probe, {task}")
        finally:
            put_back(journal, self._out.resolve())
        diagnosis, answer = merging.merge(outcome, name_of_child(request))
        return diagnosis, answer
