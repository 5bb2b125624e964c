"""Keep the command line out of reports, and its secrets out of checkpoints.

A report names only the script or the program. A checkpoint has the script's arguments, with
`HIDDEN` in place of each value that may be a secret.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nandiag.diagnosis import Diagnosis, Fault

HIDDEN = "<hidden>"
GAP = "..."  # Stands for the words of a command that a report leaves out.

_SHORTEST_SECRET = 6  # A shorter value may as well be an ordinary word of a message.
_SWITCH_VALUES = ("", "true", "false", "none", "null")
_SHELLS = ("sh", "bash", "dash", "zsh")
# Programs whose arguments name another program or a script.
_LAUNCHER = re.compile(
    r"python[\d.]*|(ba|da|z)?sh|env|torchrun|accelerate|deepspeed|srun|mpirun|uv|poetry|conda"
    r"|nice|nohup|time|timeout"
)
_SCRIPT = re.compile(r"(?!-)[\w./~+ -]+\.(py|sh)")
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z][a-z_.-]*")
_SETTING = re.compile(r"[A-Za-z][\w.]*?[_.](?i:token|key|secret|password)")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z_][\w.@/-]*)=(.*)", re.DOTALL)

# Words of an option's name. `tokenizer` and `keypoints` are no such words.
_SECRET = re.compile(r"secret|passw(or)?d|passphrase|credential|authorization|pwd$")
_TOKEN_OR_KEY = re.compile(r"(token|key)s?$")
_NUMBER = re.compile(r"-?[\d_.]{1,9}(e-?\d+)?")

# Secrets inside a longer value.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=([\w.-]+)["']?\s*[=:]\s*["']?(?:Bearer |Basic )?([^\s"'&,;}]+))"""
)
_SPACED_OPTION = re.compile(r"""(?<![\w-])(?=(--[\w.-]+)\s+["']?([^\s"']+))""")
_BY_ITS_LOOK = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|https?://([^/\s:@]+)@|[?&](?:sig|X-Amz-Signature)=([^&\s]+)"
    r"|\b((?:hf_|ghp_|sk-)[A-Za-z0-9]{30,})"
)


def _is_secret(name: str, value: str) -> bool:
    """Whether an option's name says token, key, secret or password, and its value may be one.

    The numbers of `--max-tokens 512` and `--key-dim 64` are not.
    """
    parts = [part.lower() for part in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not parts or value.lower() in _SWITCH_VALUES:
        return False
    if any(map(_SECRET.search, parts)) or parts[-1].endswith(("token", "key")):
        return True
    return any(map(_TOKEN_OR_KEY.search, parts)) and not _NUMBER.fullmatch(value)


def _secrets_within(text: str) -> list[str]:
    """The secrets inside a URL, a shell command, a header or JSON."""
    pairs = _NAMED_VALUE.findall(text) + _SPACED_OPTION.findall(text)
    found = [value for name, value in pairs if _is_secret(name, value)]
    for groups in _BY_ITS_LOOK.findall(text):
        found += filter(None, groups)
    return found


@dataclass(frozen=True)
class _Argument:
    """An option with its value, or a word that stands alone and has no name."""

    name: str
    value: str
    is_joined: bool = False  # As in `name=value`.
    follows_secret: bool = False  # As the second value of `--api-keys a b`.

    @property
    def words(self) -> list[str]:
        if self.is_joined:
            return [f"{self.name}={self.value}"]
        return [self.name, self.value] if self.name else [self.value]

    @property
    def secrets(self) -> list[str]:
        is_whole = self.follows_secret or self.value == HIDDEN or _is_secret(self.name, self.value)
        return [self.value] if is_whole else _secrets_within(self.value)


def _parse(words: Sequence[str]) -> Iterator[_Argument]:
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield _Argument(assignment[1], assignment[2], is_joined=True)
        elif waiting and _is_value_of(word, waiting[0]) and not _names_a_secret(waiting):
            yield _Argument(word, waiting.pop(0))
            takes_several = word.endswith("s") and _is_secret(word, HIDDEN)
            while takes_several and waiting and not waiting[0].startswith("-"):
                yield _Argument("", waiting.pop(0), follows_secret=True)
        else:
            yield _Argument("", word)


def _is_value_of(name: str, word: str) -> bool:
    """Guess whether a word is the value of the one before it, which may be a mere switch."""
    if not _OPTION.fullmatch(name):
        return _names_a_secret([name, word])
    if _is_secret(name, word):
        return not re.fullmatch(r"--.*|-[A-Za-z]", word)
    return not (_OPTION.fullmatch(word.partition("=")[0]) or _ASSIGNMENT.fullmatch(word))


def _names_a_secret(words: Sequence[str]) -> bool:
    """Whether they begin with a setting's name and a secret, as in `--opts WANDB.API_KEY x`."""
    is_pair = len(words) > 1 and bool(_SETTING.fullmatch(words[0])) and words[1][:1] != "-"
    return is_pair and _is_secret(words[0], words[1])


def hide(args: Sequence[str]) -> tuple[str, ...]:
    """A script's arguments as a checkpoint keeps them."""
    kept = []
    for argument in _parse(args):
        kept += replace(argument, value=HIDDEN).words if argument.secrets else argument.words
    return tuple(kept)


def without_secrets(args: Sequence[str]) -> list[str]:
    """The arguments that are the same whether a secret is given, changed or left out."""
    return list(give_again(hide(args), ()))


def hidden_names(args: Sequence[str]) -> list[str]:
    """The options whose values a checkpoint's arguments lack."""
    hidden = [argument for argument in _parse(args) if argument.value == HIDDEN]
    return [argument.name or "an argument with a secret in it" for argument in hidden]


def are_only_secrets(given: Sequence[str], recorded: Sequence[str]) -> bool:
    """Whether `given` just supplies values that the recorded arguments lack."""
    wanted = {argument.name for argument in _parse(recorded) if argument.value == HIDDEN}
    return bool(given) and all(own.secrets and own.name in wanted for own in _parse(given))


def give_again(recorded: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
    """The recorded arguments, with each hidden one taken from `given` or else left out.

    One without a name keeps its place, or the next would be taken for it.
    """
    supplied, args = list(_parse(given)), []
    for argument in _parse(recorded):
        again = next((own for own in supplied if own.name == argument.name), None)
        if argument.value == HIDDEN and again:
            supplied.remove(again)
            args += again.words
        elif argument.value != HIDDEN or not argument.name:
            args += argument.words
    return tuple(args)


def outline(command: Sequence[str]) -> tuple[str, ...]:
    """A command with only the names of its programs and its script: `env ... python train.py`."""
    shown: list[str] = []
    expects_more, previous = True, ""
    for word in hide(command):
        is_launcher = "=" not in word and bool(_LAUNCHER.fullmatch(os.path.basename(word)))
        is_module = previous == "-m" and bool(re.fullmatch(r"[\w.]+", word))
        is_name = not shown or is_launcher or is_module or bool(_SCRIPT.fullmatch(word))
        if expects_more and is_name:
            shown.append(word)
            expects_more = is_launcher
        elif expects_more and word == "-m":
            shown.append(word)
        elif shown[-1] != GAP:
            shown.append(GAP)
        expects_more = expects_more and word != "-c"  # What follows is code, and its arguments.
        previous = word
    return tuple(shown)


def name_of(command: Sequence[str]) -> str:
    """The script that a command runs, or else its program."""
    names = [word for word in outline(command) if word not in (GAP, "-m")]
    return names[-1] if names else ""


def program_of(given: Any) -> str:
    """The name of the first program in what `Popen` takes: words, or a line for a shell."""
    is_one_word = isinstance(given, str | bytes | os.PathLike)
    command = [os.fsdecode(word) for word in ([given] if is_one_word else given)]
    is_shell_line = len(command) > 2 and command[1] == "-c"
    if is_shell_line and os.path.basename(command[0]) in _SHELLS:
        command = command[2:3]
    try:
        words = shlex.split(command[0]) if len(command) == 1 else command
    except ValueError:
        return "sh"
    programs = (word for word in words if "=" not in word)
    return os.path.basename(next(programs, ""))


def scrub(text: str, command: Sequence[str]) -> str:
    """Hide the secrets of the command and of the environment where a message quotes them."""
    secrets = {secret for argument in _parse(command) for secret in argument.secrets}
    for name, value in os.environ.items():
        if _is_secret(name, value) and not os.path.isabs(value):  # PWD has a path.
            secrets.add(value)
    for secret in list(secrets):  # As Python, JSON and a URL quote it.
        secrets |= {repr(secret)[1:-1], json.dumps(secret)[1:-1], urllib.parse.quote(secret, "")}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
            for word in re.findall(rf"{re.escape(secret[:_SHORTEST_SECRET])}\S*", text):
                if secret.startswith(word):  # A long message is cut off.
                    text = text.replace(word, HIDDEN)
    return text


def scrub_diagnosis(diagnosis: Diagnosis, command: Sequence[str]) -> Diagnosis:
    """Hide the command's secrets in the fields that may quote one of the script's exceptions."""

    def scrubbed(texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(scrub(text, command) for text in texts)

    def of_fault(fault: Fault) -> Fault:
        return replace(fault, harmed=scrubbed(fault.harmed))

    return replace(
        diagnosis,
        fault=diagnosis.fault and of_fault(diagnosis.fault),
        later_faults=tuple(map(of_fault, diagnosis.later_faults)),
        message=diagnosis.message and scrub(diagnosis.message, command),
        notes=scrubbed(diagnosis.notes),
        warnings=scrubbed(diagnosis.warnings),
    )
