MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
CORE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CPP := $(shell find csrc tests/native benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: serve demo quick test lint format native-checks

serve: .venv/base
	$(BIN)/baton serve $(MODEL) --quantize int8 $(ARGS)

demo: .venv/base
	$(BIN)/python examples/failover_demo.py $(MODEL)

quick: .venv/dev
	$(BIN)/pytest -m quick $(ARGS)

test: .venv/dev
	$(BIN)/pytest $(ARGS)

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install, which is built again when the core changes.
.venv/base: $(CORE) | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

# The name means the copy that was just installed, so this adds the tools without a second build.
.venv/dev: .venv/base
	$(BIN)/pip install --quiet --no-compile 'baton-serve[dev]'
	touch $@
