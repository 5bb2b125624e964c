"""The command's side of the journal: start one, put its files back, and tell the user."""

from __future__ import annotations

import contextlib
import getpass
import os
import shlex
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nandiag import files, redaction, words
from nandiag.cli import delivery
from nandiag.errors import UsageError
from nandiag.journal import putting_back
from nandiag.journal.putting_back import Restoration
from nandiag.journal.records import Journal
from nandiag.protocol import Launch
from nandiag.render.wording import printable

_LISTED = 3  # Names in a sentence.


class KeptFiles:
    """The journal of one test of a fix. `copy` is the checkpoint for the script to read."""

    def __init__(self, checkpoint: Path, out: Path, launch: Launch) -> None:
        self._typed, self._out = checkpoint, out.resolve()
        self._is_back = False
        parent = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
        try:
            self.journal = _journal_of_job(parent) if launch.is_rank else Journal.create(parent)
        except OSError as error:
            raise UsageError(f"Can't make a folder in {parent}: {error.strerror}.") from None
        try:
            self.copy = self.journal.keep_for_reading(checkpoint)
            program = redaction.program_of(launch.command)
            if program and not program.startswith("python"):
                self.journal.add_unseen(f"the program {program}")
        except OSError as error:
            self.put_back()
            raise UsageError(
                f"Can't keep a copy of {checkpoint} in {parent}: {error.strerror}. "
                "Make room there, or run the command from another folder."
            ) from None

    def as_named(self, text: str) -> str:
        """Put the checkpoint's name in place of its copy's, which the user does not know."""
        return text.replace(str(self.copy), str(self._typed))

    def put_back(self) -> tuple[str, ...]:
        """Put the files back, unless that has been tried. Returns a note, if there is any news."""
        if self._is_back:
            return ()
        self._is_back = True
        try:
            with files.alone_in(self.journal.folder.parent):
                if not self.journal.claim():  # The last rank to end does it.
                    return ()
            result = putting_back.put_back(self.journal, self._out, list(_caches()))
        except OSError as error:
            return (f"No file was put back: can't read {self.journal.folder}: {error.strerror}.",)
        note = _describe(self.journal, result)
        return (note,) if note else ()


def _journal_of_job(parent: Path) -> Journal:
    """Join the journal of this job's other ranks on this machine, or be the first to make it.

    With one each, a rank would take another's writes for the earlier versions.
    """
    job = f"{socket.gethostname()} {os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"
    with files.alone_in(parent):
        for journal in Journal.all_in(parent):
            with contextlib.suppress(OSError), journal.locked():
                is_this_jobs = journal.job == job and journal.is_in_use()
                if is_this_jobs and journal.claim(shared=True):
                    return journal
        return Journal.create(parent, job)


def put_back(folder: Path, out: Path) -> int:
    """`nandiag put-back`: finish what a killed test began. Returns the exit code."""
    journal = Journal(folder.resolve())
    if journal.folder not in [own.folder for own in Journal.all_in(journal.folder.parent)]:
        raise UsageError(f"{folder} is not a folder in which a test of yours kept files.")
    try:
        if not journal.claim():
            raise UsageError(f"A test that is still running uses {folder}.")
        with journal.locked():
            has_moved = journal.made_at not in (None, str(journal.folder))
        if has_moved:
            raise UsageError(
                f"{folder} was made as {journal.made_at}, so its paths may mean other files now. "
                f"Copy what you need from {folder / 'before'}."
            )
        result = putting_back.put_back(journal, out.resolve(), list(_caches()))
    except OSError as error:
        raise UsageError(f"Can't use {folder}: {error.strerror}.") from None
    if result.failed:
        raise UsageError(_describe(journal, result))
    print(printable(_describe(journal, result)) or "No file that nandiag had kept was changed.")
    return 0


def mention_abandoned() -> None:
    """Tell the user of each journal that an earlier command left. None of them is touched."""
    with contextlib.suppress(OSError):
        for parent in {Path.cwd(), Path(tempfile.gettempdir()).resolve()}:
            for journal in Journal.all_in(parent):
                with files.alone_in(parent):  # Asking claims it for a moment.
                    if journal.is_in_use():
                        continue
                print(
                    "nandiag: a test of a fix ended before it had put your files back. "
                    f"{_how_to_recover(journal.folder)} That keeps the present versions too. "
                    f"If you no longer need the earlier ones, delete {_shown(journal.folder)}.",
                    file=sys.stderr,
                )


def _how_to_recover(folder: Path) -> str:
    command = f"{delivery.own_name()} put-back {shlex.quote(_shown(folder))}"
    return f"The earlier versions are in {_shown(folder / 'before')}. To restore them: `{command}`."


def _describe(journal: Journal, result: Restoration) -> str:
    """Say what was put back, all in one note, since a short report shows only two."""
    sentences = []
    if result.failed:
        reason = next(iter(result.failed.values())).strerror
        sentences.append(f"Could not restore {_listing(list(result.failed))}: {reason}.")
        sentences.append(_how_to_recover(journal.folder))
    if result.back:
        sentences.append(f"Put back as before the test: {_listing(result.back)}.")
    if result.saved:
        sentences.append(f"What was written in the meantime is in {_shown(result.saved)}.")
    if journal.unseen:
        sentences.append(
            f"The script used {words.listing(journal.unseen, _LISTED)}. Writes by other programs "
            "and to databases stay, and nandiag has no copy of what they replaced."
        )
    return " ".join(sentences)


def _listing(paths: list[Path]) -> str:
    return words.listing([_shown(path) for path in paths], _LISTED)


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _caches() -> Iterator[Path]:
    """The folders of downloaded models and compiled kernels, where new files may stay."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache")
    hugging_face = Path(os.getenv("HF_HOME") or cache / "huggingface")
    folders = [hugging_face / name for name in ("hub", "datasets", "modules", "xet")]
    folders += [Path(os.getenv("TORCH_HOME") or cache / "torch", "hub"), Path("~/.triton")]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        folders.append(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    variables = "HF_HUB_CACHE TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR PYTHONPYCACHEPREFIX"
    folders += [Path(os.environ[name]) for name in variables.split() if os.getenv(name)]
    for folder in folders:
        yield Path(os.path.realpath(os.path.expanduser(folder)))
