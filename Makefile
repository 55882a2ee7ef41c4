# Each target makes the virtual environment that it needs, from python3 alone.
PYTHON ?= python3
VENV ?= .venv
COMPILER_VENV ?= $(VENV)-dry-run
BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)
PROMPT ?= The best thing about a compiler is
PIP = $(BIN)/python -m pip install --quiet --no-compile

NATIVE := maxjax/ops/_tuned/native
CPP_FILES := $(wildcard $(NATIVE)/cpp/*)
KERNELS := build/kernels/.built
WARNINGS := -Wall -Wextra -Werror
ON_BUILD = MAXJAX_BUILD=required MAXJAX_TEST_KERNELS=$(<D)/$(NATIVE)
TIDY = $(BIN)/clang-tidy --quiet $(NATIVE)/cpp/$(1).cc -- -std=c++17 $(WARNINGS)

# Compiling every installed file takes minutes, so Python caches just those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo kernels test test-exhaustive test-all test-models lint lint-cpp notebooks docs bench
.PHONY: test-kernels test-wide test-sanitized test-without-kernels test-gpu test-gpu-compile clean

demo: $(VENV)/.examples kernels
	$(BIN)/python examples/gpt2.py --prompt "$$PROMPT" --max-new-tokens 40
demo: export PROMPT := $(value PROMPT)

# XLA reads its flags once, so the tests that may compile cheaply get processes of their own.
test: $(VENV)/.test kernels
	$(PYTEST) --bulk -m "not exhaustive and not torch and not download"
	$(PYTEST) -m "not bulk and not exhaustive and not torch and not download"

test-exhaustive: $(VENV)/.test kernels
	$(PYTEST) --bulk -m "exhaustive and not torch and not download"
	$(PYTEST) -m "not bulk and exhaustive and not torch and not download"

test-all: $(VENV)/.dev test test-exhaustive
	$(PYTEST) -m "torch and not download"

test-models: $(VENV)/.dev kernels
	$(BIN)/pytest -q -m download

test-kernels: $(VENV)/.test kernels
	MAXJAX_BUILD=required $(PYTEST) tests/native

# The tiles of AVX-512, in the instructions of any processor.
build/kernels/wide/.built: FLAGS := -DMAXJAX_WIDE -Wno-psabi
test-wide: build/kernels/wide/.built
	$(ON_BUILD) $(PYTEST) tests/native

# Python is not built with the sanitizer, which must see the C++ library to follow an exception.
build/kernels/sanitized/.built: FLAGS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover
test-sanitized: build/kernels/sanitized/.built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(ON_BUILD) $(PYTEST) --capture sys tests/native

test-without-kernels: $(VENV)/.test
	MAXJAX_KERNELS=off $(PYTEST) -m "not exhaustive and not torch and not download" \
		tests/tuned tests/passes tests/nn tests/weights

# For a machine with a card. It installs nothing, so PYTHON must have JAX's CUDA plugin and pytest.
test-gpu:
	$(PYTHON) -m tests.gpu $(GPU_FLAGS)

# Compiles for an H100, without one. Beside the plugin, JAX would look for a driver at each start.
test-gpu-compile: export JAX_PLATFORMS := cpu
test-gpu-compile: export JAX_SKIP_CUDA_CONSTRAINTS_CHECK := 1
test-gpu-compile: $(COMPILER_VENV)/.installed
	$(COMPILER_VENV)/bin/pytest -q $(PYTEST_FLAGS) tests/gpu_compile
	MAXJAX_TEST_CUDNN=1 LD_LIBRARY_PATH=$(COMPILER_VENV)/cudnn/nvidia/cudnn/lib \
		$(COMPILER_VENV)/bin/pytest -q $(PYTEST_FLAGS) tests/ops/test_cudnn.py

# cuDNN lies apart, since `dry_run` must do without it.
$(COMPILER_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	MAXJAX_BUILD=off $(@D)/bin/python -m pip install --quiet --no-compile --editable ".[dry-run,models]" pytest scipy
	$(@D)/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D)/cudnn nvidia-cudnn-cu13
	touch $@

lint: $(VENV)/.dev lint-cpp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-cpp: $(VENV)/.dev
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(call TIDY,handlers) -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"
	$(call TIDY,kernels)

notebooks: $(VENV)/.docs kernels
	rm -rf build/notebooks
	$(BIN)/python -m nbconvert --execute --to markdown --output-dir build/notebooks notebooks/*.ipynb

docs: notebooks
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench kernels
	$(BIN)/python -m benchmarks $(PARTS)

clean:
	rm -rf $(VENV) $(COMPILER_VENV) build dist site $(NATIVE)/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(VENV)/.,examples test dev docs bench): $(VENV)/.%: pyproject.toml | $(BIN)/python
	MAXJAX_BUILD=off $(PIP) --editable ".[$*]"
	touch $@

kernels: $(KERNELS)

# Every environment loads this one build, for which pip fetches the oldest JAX's headers.
# The old libraries go first, so that none outlives a build that fails.
$(KERNELS): setup.py $(CPP_FILES) | $(BIN)/python
	rm -f $(NATIVE)/*.so
	$(PIP) --no-deps --editable .
	@if [ -f $(NATIVE)/_handlers.abi3.so ] && [ -f $(NATIVE)/_portable.abi3.so ]; \
	then mkdir -p $(@D) && touch $@; \
	else echo 'The CPU kernels were not built. `MAXJAX_BUILD=required make kernels` shows why.'; fi

# A build for a test lies apart, and takes warnings as errors.
build/kernels/%/.built: setup.py $(CPP_FILES) | $(VENV)/.dev
	MAXJAX_BUILD=required MAXJAX_CXXFLAGS="$(WARNINGS) $(FLAGS)" \
		$(BIN)/python setup.py --quiet build_ext --force --build-lib $(@D) --build-temp $(@D)/objects
	touch $@
