# Each target makes the virtual environment that it needs, from python3 alone.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)
PROMPT ?= The best thing about a compiler is

# Compiling every installed file takes minutes, so Python caches just those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-exhaustive test-all test-models lint notebooks docs bench clean

demo: $(VENV)/.examples
	$(BIN)/python examples/gpt2.py --prompt "$$PROMPT" --max-new-tokens 40
demo: export PROMPT := $(value PROMPT)

# XLA reads its flags once, so the tests that may compile cheaply get processes of their own.
test: $(VENV)/.test
	$(PYTEST) --bulk -m "not exhaustive and not torch and not download"
	$(PYTEST) -m "not bulk and not exhaustive and not torch and not download"

test-exhaustive: $(VENV)/.test
	$(PYTEST) --bulk -m "exhaustive and not torch and not download"
	$(PYTEST) -m "not bulk and exhaustive and not torch and not download"

test-all: $(VENV)/.dev test test-exhaustive
	$(PYTEST) -m "torch and not download"

test-models: $(VENV)/.dev
	$(BIN)/pytest -q -m download tests/models

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.docs
	rm -rf build/notebooks
	$(BIN)/python -m nbconvert --execute --to markdown --output-dir build/notebooks notebooks/*.ipynb

docs: notebooks
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(PARTS)

clean:
	rm -rf $(VENV) build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(VENV)/.,examples test dev docs bench): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
