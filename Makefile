MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?= --host 127.0.0.1
PYTHON ?= python3

UV := .tools/bin/uv
BIN := .venv/bin

# These start many engines, or a cluster, for which `make test` has no time.
ENGINES := tests/shapes tests/cli/test_check_stock.py $(addprefix tests/engine/test_,api_processes.py start.py \
	speedups.py plain_streams.py)
CLUSTER := $(addprefix tests/ops/test_,pods.py database.py cluster.py autoscaling.py image.py)

# These need none of the shared servers, so a second pytest runs them beside the rest. The hungriest for
# memory come first, when the rest has the fewest servers up.
APART := tests/engine/test_builtin_tools.py tests/engine/test_engine_failure.py tests/cpu tests/test_names.py \
	tests/test_install.py tests/ops/test_chart.py tests/ops/test_tls.py \
	$(addprefix tests/engine/test_,harmony.py images.py mistral.py drain.py trainers.py) tests/unit

# What is tried on another release of vLLM: each job on each API, and all that differs between releases.
VITAL := tests/test_install.py $(addprefix tests/engine/test_,hooks.py releases.py scheduling.py stops.py \
	end_of_turn.py aborts.py history.py conversations.py responses.py stored_input.py harmony.py)

.PHONY: install serve test test-apart test-rest test-engines test-cluster try-vllm names lint bench lock

install: .venv/.installed

serve: install
	$(BIN)/turnstile serve $(MODEL) $(FLAGS)

# By default a waiting OpenMP thread spins, on a core that the other pytest needs.
test test-engines test-cluster try-vllm: export OMP_WAIT_POLICY := passive
test: install
ifdef TESTS
	$(BIN)/pytest $(TESTS)
else
	$(MAKE) --no-print-directory --keep-going --jobs 2 test-apart test-rest
endif

# Its report is held back until it is whole, so that the two do not mix.
test-apart: install
	log=$$(mktemp); $(BIN)/pytest $(APART) >$$log 2>&1; status=$$?; echo; cat $$log; rm $$log; exit $$status

test-rest: install
	$(BIN)/pytest $(addprefix --ignore=,$(APART) $(ENGINES) $(CLUSTER))

test-engines: install
	$(BIN)/pytest $(ENGINES)

test-cluster: install
	$(BIN)/pytest $(CLUSTER)

try-vllm: | $(UV)
	$(if $(VERSION),,$(error Name a release of vLLM, as in: make try-vllm VERSION=0.36.0))
	.ci/try-vllm $(VERSION) $(PYTHON) $(or $(TESTS),$(VITAL))

# The same, as a target that can run beside others.
try-vllm-%: | $(UV)
	$(MAKE) --no-print-directory try-vllm VERSION=$*

names: install
	$(BIN)/python -m tests.support.vllm_names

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
	$(BIN)/python -m compileall -q gateway plugins tests/support
	touch $@
