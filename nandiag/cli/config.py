"""Read a YAML config file, and name what is wrong with it."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from nandiag.errors import UsageError

_LARGEST_CONFIG = 1 << 20


def read(path: Path) -> dict[str, Any]:
    """Read the config's options.

    Values are read as they were typed: to YAML, `1e-3` is text, `010` is 8 and `no` is False.
    """
    root = _parse(path)
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold `key: value` lines, such as `steps: 100`.")
    values: dict[str, Any] = {}
    seen = set()
    for key_node, node in root.value:
        key = str(key_node.value).strip()
        name = key.lower().lstrip("-").replace("-", "_")
        where = f"{path}, line {key_node.start_mark.line + 1}"
        if name not in _READERS:
            known = [known.replace("_", "-") for known in _READERS]
            nearest = difflib.get_close_matches(name, known, 1, 0.0)[0]
            raise UsageError(f"{where}: unknown key {key[:60]!r}. Did you mean {nearest!r}?")
        if name in seen:
            raise UsageError(f"{where}: {key!r} is given twice.")
        seen.add(name)
        expected, reader = _READERS[name]
        try:
            if not _is_null(node):
                values[name] = reader(node)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        except ValueError:
            found = repr(node.value[:60]) if isinstance(node, yaml.ScalarNode) else f"a {node.id}"
            raise UsageError(f"{where}: {key!r} must be {expected}, not {found}.") from None
    return values


def _parse(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_CONFIG + 1)
        if len(text) > _LARGEST_CONFIG:
            raise UsageError(f"{path} is over 1 MB, so it is not a config file.")
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"Can't read the config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Quote a pattern that starts with *." if "alias" in str(error) else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error) else hint
        hint = " Replace its no-break spaces." if "\xa0".encode() in text else hint
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not YAML text. Save it as UTF-8.") from None
    return root


def _is_null(node: yaml.Node) -> bool:
    return str(node.tag).endswith(":null")


def _word(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or "\0" in node.value:
        raise ValueError
    if not node.style and node.value.startswith(("“", "‘")):
        raise UsageError(f"{node.value} has curly quotes. Use straight ones.")
    return str(node.value)


def _text(node: yaml.Node) -> str:
    if not (text := _word(node)):
        raise ValueError
    return text


def _count(node: yaml.Node) -> int:
    if (count := int(_text(node))) < 1:
        raise ValueError
    return count


def _switch(node: yaml.Node) -> bool:
    word = _text(node).lower()
    if word not in yaml.SafeLoader.bool_values:
        raise ValueError
    return bool(yaml.SafeLoader.bool_values[word])


def _patterns(node: yaml.Node) -> tuple[str, ...]:
    if isinstance(node, yaml.SequenceNode):
        return tuple(map(_text, node.value))
    if ", " in (text := _text(node)):
        raise UsageError(f"that would be one pattern. Write [{text}].")
    return (text,)


def _words(node: yaml.Node) -> tuple[str, ...]:
    if not isinstance(node, yaml.SequenceNode):
        return tuple(shlex.split(_joined(_word(node), getattr(node, "style", None))))
    for item in node.value:
        word = _word(item)
        is_option_with_space = word.startswith("-") and " " in word.partition("=")[0]
        if is_option_with_space and not item.style:
            listed = ", ".join(word.split())
            raise UsageError(f"{word!r} would be one argument. Write [{listed}], or quote it.")
    return tuple(map(_word, node.value))


def _joined(text: str, style: str | None) -> str:
    """The text without a shell's line continuations, and in a `|` block without its comments."""
    unwanted = _CONTINUATION_OR_COMMENT if style == "|" else _FOLDED_CONTINUATION
    return re.sub(f"{unwanted}|({_QUOTED})", lambda found: found[1] or "", text)


_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*"|\\."""
_CONTINUATION_OR_COMMENT = r"\\(?:[ \t]+(?:#.*)?)?(?:\n|$)|(?<!\S)#.*"
_FOLDED_CONTINUATION = r"(?<=\s)\\(?=\s|$)"  # YAML has turned its line break into a space.
_TEXTS = "script module device out json html junit dtype on_fault capture"
# For each field of `Options`: what its value must be, and how to read it.
_READERS: dict[str, tuple[str, Callable[[yaml.Node], object]]] = {
    **dict.fromkeys(_TEXTS.split(), ("text", _text)),
    **dict.fromkeys(("steps", "nproc", "budget"), ("a whole number from 1 up", _count)),
    **dict.fromkeys(
        ("verbose", "debug", "pdb", "skip_ahead", "keep_exit_code", "bold"),
        ("true or false", _switch),
    ),
    "exec": ("true or false, with the command in `args`", _switch),
    "args": ("a list of the script's arguments, or one line of them", _words),
    "ignore": ("a list of patterns", _patterns),
}
