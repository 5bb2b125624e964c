"""`nandiag probe`: run a script's first steps once, and report the edits that do harm."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from nandiag import files
from nandiag.cli import checks, delivery
from nandiag.cli.delivery import Reports
from nandiag.cli.launching import launch_script, launch_worker
from nandiag.cli.options import Options
from nandiag.cli.run import completed, is_first_rank, name_of_child, script_request
from nandiag.cli.signals import Signals
from nandiag.diagnosis import EXIT_CODES
from nandiag.protocol import CheckRequest, Outcome, ScriptRequest, Search
from nandiag.verdict import merging
from nandiag.verdict.probe import with_findings


def probe(options: Options, config: Path | None) -> int:
    checks.check_script(options)
    checks.check_outputs(options, config)
    request = script_request("probe", options)
    checks.remove_stale_reports(options)
    signals, out = Signals(), Path(options.out)
    needs_check = options.device not in (None, "cpu")
    if needs_check and launch_worker(CheckRequest(options.device), signals).interrupted:
        return EXIT_CODES["interrupted"]
    staging, had_out = files.staging_prefix(out), out.exists()
    request = replace(
        request,
        launch=replace(request.launch, is_seeded=True),
        staging=staging,
        search=Search(options.bold, options.budget),
    )
    try:
        return _report(launch_script(request, signals), request, options, config)
    finally:
        files.remove_staged(staging)
        if not had_out:
            with contextlib.suppress(OSError):  # It is empty if no checkpoint was a finding's.
                out.rmdir()


def _report(outcome: Outcome, request: ScriptRequest, options: Options, config: Path | None) -> int:
    """Deliver the verdict. Each finding but the first gets a folder of its own."""
    out = Path(options.out)
    diagnosis, speaker = merging.merge(outcome, name_of_child(request))
    diagnosis = replace(diagnosis, script_exit_code=merging.script_exit_code(outcome))
    if not merging.is_our_turn(outcome, speaker, is_first_rank(request)):
        delivery.stay_quiet(diagnosis)
        return diagnosis.exit_code
    staged = speaker.staged if speaker and diagnosis.fault else None
    is_settled = diagnosis.verdict in ("nonfinite", "interrupted")
    if speaker and speaker.findings and not is_settled:
        first, *later = speaker.findings
        found, without_files = [first.diagnosis], replace(options, html=None, junit=None, json=None)
        for number, finding in enumerate(later, 2):
            folder = out / f"finding-{number}"
            own = completed(finding.diagnosis, request, folder, finding.staged, config)
            found.append(Reports(without_files, folder).write(own, finding.staged))
        diagnosis, staged = with_findings(diagnosis, found), first.staged
    diagnosis = completed(diagnosis, request, out, staged, config)
    return Reports(options, out).deliver(diagnosis, staged)
