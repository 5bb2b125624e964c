# Each target but test-gpu sets up its own environment in $(VENV). For another torch or Python:
#   make test TORCH=2.11.0 PYTHON=python3.12 VENV=.venv-2.11
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
DEVICE ?= cuda
PART ?= tests

.PHONY: demo test test-quick test-oldest test-gpu lint sweeps libraries clusters benchmark

demo: $(VENV)/.package
	$(BIN)/nandiag run examples/distance_at_zero.py --steps 100 --device cpu; test $$? -eq 1

test: $(VENV)/.tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# Nearly all of these run inside the test's own process.
QUICK := test_layout.py test_harm.py test_trend.py cli engine experiments job rerun source tensors trace verdict watch \
	causes/test_rules.py loop/test_loops.py render/test_ci.py render/test_terminal.py restore/test_resume.py \
	tape/test_replay.py

test-quick: $(VENV)/.tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(QUICK:%=tests/%)

# The lower bounds in pyproject.toml. What they depend on, such as typer's click, is left to pip.
OLDEST := $(shell sed -n '/^dependencies = /{s/.*\[//; s/[]",]//g; s/>=/==/g; p;}' pyproject.toml)
OLDEST_PYTHON_VERSION := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
# The variable is for pyenv, whose python3.10 runs only once it is selected.
OLDEST_PYTHON ?= PYENV_VERSION=$(OLDEST_PYTHON_VERSION) python$(OLDEST_PYTHON_VERSION)

# The quick tests don't go through typer, so the command's own tests and the README's example run too.
test-oldest: .venv-oldest/.installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
		$(QUICK:%=tests/%) tests/commands/test_cli.py tests/commands/test_stored_files.py \
		'tests/commands/test_docs.py::test_a_reader_who_follows_the_page_sees_what_it_shows[README]'

.venv-oldest/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --no-compile $(OLDEST) numpy pytest pytest-xdist \
		markdown-it-py safetensors --editable .
	touch $@

# This one installs nothing: it uses the torch that $(PYTHON) has. Parts: docs/reference/devices.md.
test-gpu:
	$(PYTHON) -m sweeps.gpu $(PART) --device $(DEVICE) $(if $(ONLY),--only '$(ONLY)')

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sweeps: $(VENV)/.tools
	$(BIN)/python -m sweeps.ops
	$(BIN)/python -m sweeps.side_ops
	$(BIN)/python -m sweeps.planted
	$(BIN)/python -m sweeps.probed
	$(BIN)/python -m sweeps.ranks --runs 20

# These libraries have an environment of their own, with a torch that torchvision has a build for.
libraries: .venv-libraries/.installed
	.venv-libraries/bin/python -m sweeps.libraries

.venv-libraries/.installed: pyproject.toml requirements-libraries.txt
	test -x .venv-libraries/bin/python || $(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1
	.venv-libraries/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 \
		--requirement requirements-libraries.txt --editable .
	touch $@

# torchtitan's pins conflict with those of the libraries above.
clusters: .venv-clusters/.installed
	.venv-clusters/bin/python -m sweeps.clusters

.venv-clusters/.installed: pyproject.toml requirements-clusters.txt
	test -x .venv-clusters/bin/python || $(PYTHON) -m venv .venv-clusters
	.venv-clusters/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1
	.venv-clusters/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 \
		--requirement requirements-clusters.txt --editable .
	touch $@

benchmark: $(VENV)/.tools
	$(BIN)/python benchmarks/overhead.py
	OMP_NUM_THREADS=1 NANDIAG_DEFER_CHECKS=1 $(BIN)/python benchmarks/overhead.py --workloads tiny_gpt2 --counts
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/votes.py

$(VENV)/.package: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) numpy --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package requirements-dev.txt
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --requirement requirements-dev.txt
	touch $@
