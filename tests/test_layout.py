"""The code has the shape that docs/how-it-works.md describes."""

import ast
import re

import pytest
from running import ROOT

PAGE = (ROOT / "docs/how-it-works.md").read_text()
ORDER = re.findall(r"`(\w+)`", re.search(r"in this order: (.*?)\.", PAGE)[1])
PRIVATE = r"torch(?!\.ops\.)(\.\w+)*\._[^_]"  # An operator's name is data.
PACKAGES = sorted(path.parent.name for path in (ROOT / "nandiag").glob("*/__init__.py"))


def nodes_of(package):
    for path in (ROOT / "nandiag" / package).rglob("*.py"):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_one_way(package):
    earlier = tuple(f"nandiag.{name}." for name in ORDER[: ORDER.index(package)])
    for path, node in nodes_of(package):
        assert not [name for name in imported(node) if name.startswith(earlier)], path


@pytest.mark.parametrize("package", [name for name in PACKAGES if name != "compat"])
def test_private_torch_names_stay_in_compat(package):
    for path, node in nodes_of(package):
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else imported(node)
        assert not [name for name in names if re.match(PRIVATE, name)], path
