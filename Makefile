PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Byte-compiling everything doubles the install time. Python caches what it imports instead.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint unit slow wheel docs format gpu-check

demo: $(VENV)/.core
	$(BIN)/trl-components sac total_steps=5000 eval.every=1000

test: lint unit wheel

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not slow"

slow: $(VENV)/.dev $(VENV)/timm
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m slow

wheel: $(VENV)/.dev
	$(BIN)/python tests/check_installs.py

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# It installs nothing, so that it works without a network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.core

# Apart from the rest, since a torchvision that was built for another torch also breaks transformers.
$(VENV)/timm: $(VENV)/.dev
	rm -rf $@
	$(INSTALL) --no-deps --target $@ timm torchvision
