"""The commands and their flags."""

import contextlib
import logging
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nandiag import debugging, files, redaction
from nandiag.cli import checks, keeping
from nandiag.cli.options import Options, combine
from nandiag.cli.probe import probe
from nandiag.cli.replay import replay
from nandiag.cli.run import run
from nandiag.errors import OwnBug, UsageError
from nandiag.render.wording import printable

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Find the step, layer, function and line of the first NaN in a PyTorch training script.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_AFTER = (
    "The script's own arguments go after --, as in: nandiag run train.py --steps 100 -- --lr 0.1"
)
_OUR_BUG = (
    "This is a bug in nandiag, not in your script.\n"
    "To report it, attach the traceback above, the output of the same command with --debug, "
    "and this line:"
)
# Unknown words come to us, so that the error can say where the script's arguments go.
_LENIENT = {"allow_extra_args": True, "ignore_unknown_options": True}


def _option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, **more)


Script = Annotated[
    str | None, typer.Argument(metavar="SCRIPT", help="The training script.", show_default=False)
]
Module = Annotated[
    str | None, _option("Run a module, as python -m does.", "MODULE", "-m", "--module")
]
Steps = Annotated[int | None, _option("Stop after N steps.", "N", min=1)]
Device = Annotated[str | None, _option("Run on cpu, cuda, cuda:1, mps or xpu.", "D")]
Nproc = Annotated[int | None, _option("Start N ranks, as torchrun does.", "N", min=1)]
Exec = Annotated[bool, _option("Run the words after -- as the whole command.", None, "--exec")]
OnFault = Annotated[
    str | None, _option("stop (the default), skip the bad update, or continue.", "WHAT")
]
KeepExitCode = Annotated[
    bool, _option("If the script ends by itself, exit with its status.", None, "--keep-exit-code")
]
Capture = Annotated[
    str | None, _option("What the checkpoint holds: full (the default), small or none.", "SIZE")
]
Out = Annotated[str | None, _option("Where a fault's files go. Default: nandiag-out.", "DIR")]
Json = Annotated[str | None, _option("Write the report as JSON, whatever the verdict.", "FILE")]
Html = Annotated[str | None, _option("Write the report as one web page.", "FILE")]
Junit = Annotated[str | None, _option("Write the verdict as JUnit XML.", "FILE")]
Config = Annotated[Path | None, _option("Read options from a YAML file. Flags win.", "FILE")]
Verbose = Annotated[bool, _option("Show every frame, name and note.", None, "--verbose")]
Debug = Annotated[bool, _option("Log nandiag's own decisions to stderr.", None, "--debug")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(debugging.versions())
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        _option(
            "Show the versions of nandiag, torch and Python.",
            None,
            "--version",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    pass


def _script_command(name: Literal["run", "watch"], help: str) -> None:
    @app.command(name, help=help, epilog=_AFTER, context_settings=_LENIENT)
    def command(
        context: typer.Context,
        script: Script = None,
        module: Module = None,
        exec: Exec = False,
        steps: Steps = None,
        device: Device = None,
        nproc: Nproc = None,
        on_fault: OnFault = None,
        keep_exit_code: KeepExitCode = False,
        capture: Capture = None,
        out: Out = None,
        json: Json = None,
        html: Html = None,
        junit: Junit = None,
        config: Config = None,
        verbose: Verbose = False,
        debug: Debug = False,
    ) -> None:
        _refuse_strays(context, script)
        options = _options(config, _flags(context))
        raise typer.Exit(run(name, options, config))


_script_command("run", "Check every op of a script, and name the first NaN that does harm.")
_script_command("watch", "Train at full speed; diagnose the step that goes wrong.")


@app.command("probe", epilog=_AFTER, context_settings=_LENIENT)
def _probe_command(
    context: typer.Context,
    script: Script = None,
    module: Module = None,
    exec: Exec = False,
    steps: Annotated[int | None, _option("Try the first N steps. Default: 3.", "N", min=1)] = None,
    bold: Annotated[
        bool, _option("Also try rows that are all zero, all padding or negated.", None, "--bold")
    ] = False,
    budget: Annotated[
        int | None, _option("Time for the trials. Default: 10.", "SECONDS", min=1)
    ] = None,
    device: Device = None,
    nproc: Nproc = None,
    capture: Capture = None,
    out: Out = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
    config: Config = None,
    verbose: Verbose = False,
    debug: Debug = False,
) -> None:
    """Try healthy steps on plausible edits of their batches, to find a NaN before it happens."""
    _refuse_strays(context, script)
    raise typer.Exit(probe(_options(config, _flags(context)), config))


@app.command("replay", context_settings=_LENIENT)
def _replay_command(
    context: typer.Context,
    checkpoint: Annotated[
        str,
        typer.Argument(metavar="CHECKPOINT", help="nandiag's checkpoint.pt, or one of your own."),
    ],
    script: Annotated[str | None, _option("Run this script on the stored state.", "SCRIPT")] = None,
    module: Module = None,
    exec: Exec = False,
    nproc: Nproc = None,
    skip_ahead: Annotated[
        bool, _option("With --script: start at the failing step.", None, "--skip-ahead")
    ] = False,
    dtype: Annotated[str | None, _option("Run in float64, float32 or bfloat16.", "D")] = None,
    pdb: Annotated[bool, _option("Open the debugger at the culprit.", None, "--pdb")] = False,
    trust_pickle: Annotated[
        bool, _option("Let your own checkpoint run code as it opens.", None, "--trust-pickle")
    ] = False,
    steps: Steps = None,
    device: Device = None,
    capture: Capture = None,
    out: Out = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
    config: Config = None,
    verbose: Verbose = False,
    debug: Debug = False,
) -> None:
    """Run a failing step again, test a fix on it, or scan a checkpoint of your own."""
    _refuse_strays(context, checkpoint)
    # What a config says to start is for `run` and `watch`.
    options = _options(config, _flags(context) | {"script": script or ""})
    options = replace(options, script=options.script or None, nproc=nproc, keep_exit_code=False)
    raise typer.Exit(replay(checkpoint, options, trust_pickle))


@app.command("put-back")
def _put_back_command(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The .nandiag-kept-* folder that was left.")
    ],
    out: Annotated[
        str | None, _option("Where the files that it replaces go. Default: nandiag-out.", "DIR")
    ] = None,
) -> None:
    """Restore your files after a test of a fix was killed."""
    _refuse_windows()
    raise typer.Exit(keeping.put_back(folder, Path(combine(None, out=out).out)))


def _refuse_windows() -> None:
    if not files.IS_POSIX:
        raise UsageError("The commands do not work on Windows. Use them under WSL, Linux or macOS.")


def _options(config: Path | None, flags: dict[str, Any]) -> Options:
    _refuse_windows()
    keeping.mention_abandoned()
    options = combine(config, **flags)
    if options.debug:
        debugging.start_log()
        log.debug("%s", debugging.versions())
    return options


def _flags(context: typer.Context) -> dict[str, Any]:
    own = {"config", "checkpoint", "trust_pickle"}
    flags = {name: value or None for name, value in context.params.items() if name not in own}
    return flags | {"args": context.obj}


def _refuse_strays(context: typer.Context, first: str | None) -> None:
    strays = [first, *context.args] if first and first.startswith("-") else context.args
    if strays:
        what = "option" if strays[0].startswith("-") else "argument"
        raise UsageError(f"Unknown {what} {checks.name_only(strays[0])}. {_AFTER}")


def main() -> None:
    words, script_args = sys.argv[1:], None
    if "--" in words:
        split = words.index("--")
        words, script_args = words[:split], tuple(words[split + 1 :])
    try:
        app(words, prog_name="nandiag", obj=script_args)
    except UsageError as error:
        _fail(str(error), error.exit_code)
    except Exception as error:
        trace = str(error) if isinstance(error, OwnBug) else traceback.format_exc()
        _fail(f"{trace.rstrip()}\n{_OUR_BUG}\n{debugging.versions()}", OwnBug.exit_code)


def _fail(message: str, exit_code: int) -> None:
    message = redaction.scrub(message, sys.argv[1:])
    with contextlib.suppress(OSError):
        print(
            "nandiag: " + "\n".join(map(printable, message.splitlines())),
            file=sys.stderr,
            flush=True,
        )
    os._exit(exit_code)
