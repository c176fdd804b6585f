MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
KIT_PYTHON ?= 3.12
KIT_ARCH ?= x86_64
DEVICE ?= cuda
OUT ?= build/gpu-check
BIN := .venv/bin
HASH := \#
COMPILE = $(CXX) -std=c++20 -fsyntax-only -x c++ - 2>/dev/null
PYTHON_HEADERS = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
CORE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CPP := $(shell find csrc tests/native benchmarks -name '*.cpp' -o -name '*.h')
QUICK := tests/golden tests/guides tests/wire $(wildcard tests/backends/test_*.py tests/text/test_*.py) \
  $(patsubst %,tests/engine/test_%.py,disk handoff layer_kinds planning_ahead scheduler updates)

.PHONY: serve demo quick test lint format native-checks gpu-kit gpu-check

serve: .venv/base
	$(BIN)/baton serve $(MODEL) --quantize int8 $(ARGS)

demo: .venv/base
	$(BIN)/python examples/failover_demo.py $(MODEL)

quick: .venv/dev
	$(BIN)/pytest $(QUICK) $(ARGS)

# A file stays in one process, since its tests share servers.
test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: .venv/dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

native-checks:
	tests/native/run

gpu-kit: | $(BIN)/python
	$(BIN)/pip install --quiet huggingface_hub
	$(BIN)/python benchmarks/gpu_kit.py pack --python $(KIT_PYTHON) --arch $(KIT_ARCH)

# In the machine's own Python, which has its PyTorch. It needs the kit, and no network.
gpu-check: export PYTHONPATH := $(CURDIR)/build/gpu-site
gpu-check:
	$(PYTHON) benchmarks/gpu_kit.py install
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) --out "$(OUT)" $(STAGES)

# Says what is missing before anything is downloaded.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "Baton needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	@echo '$(HASH)include <span>' | $(COMPILE) || \
	  { echo "Baton needs a C++20 compiler for its core. On Debian or Ubuntu: sudo apt install g++"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null && echo '$(HASH)include <Python.h>' | $(COMPILE) -I"$(PYTHON_HEADERS)" || \
	  { echo "Baton needs Python's headers and venv. On Debian or Ubuntu: sudo apt install python3-dev python3-venv"; exit 1; }
	$(PYTHON) -m venv .venv

# An editable install, which is built again when the core changes.
.venv/base: $(CORE) | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

# The name means the copy that was just installed, so this adds the tools without a second build.
.venv/dev: .venv/base
	$(BIN)/pip install --quiet --no-compile 'baton-serve[dev]'
	touch $@
