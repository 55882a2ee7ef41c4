# Each target makes the virtual environment that it needs, from python3 alone.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= The best thing about a compiler is

# Compiling every installed file takes minutes, so Python caches just those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-models lint notebooks docs bench clean

demo: $(VENV)/.examples
	$(BIN)/python examples/gpt2.py --prompt "$$PROMPT" --max-new-tokens 40
demo: export PROMPT := $(value PROMPT)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(PYTEST_FLAGS)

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

$(VENV)/.examples $(VENV)/.dev $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
