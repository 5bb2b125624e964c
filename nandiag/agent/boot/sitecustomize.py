"""Python imports this at start-up, in the script's process and in every one that it starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # The one that we hide.
    finally:  # Python only warns of its failure.
        _arrive(here)


def _arrive(here: str) -> None:
    if "NANDIAG_JOB" in os.environ and sys.version_info >= (3, 10):
        # The very copy of nandiag that started the script, whether or not it is on the path.
        above = os.path.dirname(os.path.dirname(os.path.dirname(here)))
        _run(importlib.machinery.PathFinder.find_spec("nandiag", [above]))
        from nandiag.agent import bootstrap

        bootstrap.start()


_start()
