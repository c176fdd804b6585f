MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
CORE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CPP := $(shell find csrc tests/native benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: serve demo test lint format native-checks

serve: .venv/base
	$(BIN)/baton serve $(MODEL) --quantize int8 $(ARGS)

demo: .venv/base
	$(BIN)/python examples/failover_demo.py $(MODEL)

test: .venv/dev
	$(BIN)/pytest $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

native-checks:
	tests/native/run

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Both install Baton in editable mode, and rebuild the core when it changes.
.venv/base: $(CORE) | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/dev: $(CORE) | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@ .venv/base
