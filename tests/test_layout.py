"""The code has the shape that docs/how-it-works.md describes."""

import ast
import graphlib
import re

import pytest
from running import ROOT

from nandiag.compat import required

PAGE = (ROOT / "docs/how-it-works.md").read_text()
ORDER = re.findall(r"`(\w+)`", re.search(r"in this order: (.*?)\.", PAGE)[1])
PRIVATE = r"torch(?!\.ops\.)(\.\w+)*\._[^_]"  # An operator's name is data.
PACKAGES = sorted(path.parent.name for path in (ROOT / "nandiag").glob("*/__init__.py"))
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "nandiag").rglob("*.py")
}


def nodes_of(package):
    for path in (ROOT / "nandiag" / package).rglob("*.py"):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def touches_torch(path):
    return not {"compat", "patches"}.isdisjoint(path.relative_to(ROOT).parts)


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_imports_point_one_way():
    for module in MODULES.keys() - {"nandiag", "nandiag.__main__"}:
        earlier = ORDER[: ORDER.index(module.split(".")[1])]
        ours = [name.split(".")[1] for name in imports_of(module) if name.startswith("nandiag.")]
        assert not set(ours) & set(earlier), module


def test_no_code_names_a_library_outside_its_own_file():
    for module, tree in MODULES.items():
        names = {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree)}
        named = [name for name in names if re.search("pyro|keras|opacus|deepspeed", name, re.I)]
        assert module.startswith("nandiag.libraries") or not named, module


@pytest.mark.parametrize("package", PACKAGES)
def test_private_torch_names_stay_in_compat_and_the_device_patches(package):
    for path, node in nodes_of(package):
        if touches_torch(path):
            continue
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else imported(node)
        assert not [name for name in names if re.match(PRIVATE, name)], path


def imports_of(module):
    """Also those inside functions, and those that are only for type checking."""
    names = {name for node in ast.walk(MODULES[module]) for name in imported(node)}
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} - {module}


def test_no_module_imports_itself_by_way_of_others():
    graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()


@pytest.mark.parametrize("package", ["cli", "render", "verdict"])
def test_what_the_command_runs_needs_no_torch(package):
    reached = {module for module in MODULES if module.startswith(f"nandiag.{package}")}
    ours = MODULES.keys() - {"nandiag"}  # That one imports the Python interface only on demand.
    while more := set().union(*map(imports_of, reached & ours)) - reached:
        reached |= more
    assert not [name for name in reached if name.partition(".")[0] == "torch"]


def fields_of(tree):
    """Those that a module's classes declare, or set on `self`."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    fields = {
        target.id
        for statement in (statement for cls in classes for statement in cls.body)
        for target in getattr(statement, "targets", [getattr(statement, "target", None)])
        if isinstance(target, ast.Name)
    }
    stored = (
        n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store
    )
    return fields | {node.attr for node in stored if ast.unparse(node.value) == "self"}


def test_no_part_of_the_loop_or_of_a_back_end_is_handed_the_monitor():
    users = {module for module in MODULES if "nandiag.loop.monitor" in imports_of(module)}
    others = {module for module in users if not module.startswith("nandiag.engine.")}
    assert others == {
        "nandiag.rerun.second_run",
        "nandiag.agent.saving",
    }  # The first makes its own.


def test_only_the_verdict_package_says_what_the_verdict_is():
    for module, tree in MODULES.items():
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        deciding = [
            ast.unparse(call)
            for call in calls
            if ast.unparse(call.func) == "Diagnosis"
            or {"verdict", "confirmed"} & {keyword.arg for keyword in call.keywords}
        ]
        assert module.startswith("nandiag.verdict") or not deciding, module


def private_names_in(node):
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
        return [] if ast.unparse(node).startswith("torch.ops.") else [node.attr]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [node.value]
    return [part for name in imported(node) for part in name.split(".")]


def test_every_private_name_is_checked_at_start_up_or_is_optional():
    tables = [required.REQUIRED, *required.REQUIRED_WITH.values()]
    listed = set(re.findall(r"\w+", f"{required.OPTIONAL} {tables}".replace("\\n", " ")))
    for module, tree in MODULES.items():
        if module.startswith(("nandiag.compat.", "nandiag.devices.patches.")):
            used = {name for node in ast.walk(tree) for name in private_names_in(node)}
            private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}
            assert private - fields_of(tree) - {"_like"} <= listed, module


def test_no_class_has_more_than_30_methods_or_20_fields():
    classes = (n for tree in MODULES.values() for n in ast.walk(tree) if type(n) is ast.ClassDef)
    for cls in classes:
        attributes = (n for n in ast.walk(cls) if isinstance(n, ast.Attribute))
        own = {
            n.attr
            for n in attributes
            if type(n.ctx) is ast.Store and ast.unparse(n.value) == "self"
        }
        methods = [node for node in cls.body if isinstance(node, ast.FunctionDef)]
        assert len(methods) <= 30 and len(own) <= 20, cls.name
