MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?= --host 127.0.0.1
PYTHON ?= python3

UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install serve test lint bench lock

install: .venv/.installed

serve: install
	$(BIN)/turnstile serve $(MODEL) $(FLAGS)

test: install
	$(BIN)/pytest $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.serving

lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock" \
		pyproject.toml --group dev --output-file requirements.txt

# Some distributions ship Python without venv's pip, and others without a pip of its own.
$(UV):
	($(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv) || \
		(rm -rf .tools && $(PYTHON) -m pip install --quiet --target .tools uv)

# Compiled now, because each of vLLM's processes would otherwise do it at its first start.
.venv/.installed: requirements.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --requirements requirements.txt --editable .
	touch $@
