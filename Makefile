PYTHON ?= python3
NEWER_PYTHON ?= python3.12
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install wheel demo test test-slow test-compiled test-emulated test-versions lint fuzz fuzz-capture sweep sweep-tpu sweep-padded sweep-values sweep-models sweep-common-tests sweep-titan bench bench-distributed bench-experts bench-hybrids bench-kernels bench-operations bench-pod bench-serve bench-shapes bench-start

install: $(INSTALLED)
	@$(BIN)/torchtpu build >/dev/null

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable ".[dev,helion,tokamax]"
	touch $@

# Its core is already built, for this environment's torch and Python.
wheel: install
	_TORCH_TPU_BUILT_CORE="$$($(BIN)/torchtpu build)" $(BIN)/python -m build --wheel

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# With libtpu, the same tests compile for TPUs where they otherwise lower.
test-compiled:
	$(PYTHON) -m venv build/compiled
	build/compiled/bin/pip install torch==2.13.0 --editable ".[dev,helion,tokamax,tpu]"
	build/compiled/bin/pytest --numprocesses 2 --dist loadfile

test-emulated: export TORCH_TPU_EMULATE = v6e
test-emulated: demo
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" tests/eager tests/graph
	$(BIN)/pytest --numprocesses 2 tests/ops/test_sweep.py -k operators

# Even above our ceilings.
test-versions:
	$(NEWER_PYTHON) -m venv build/newest
	build/newest/bin/pip install timm --editable ".[dev,helion,tokamax]"
	build/newest/bin/pip install --upgrade torch torchvision jax
	build/newest/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A log is named after its commit, so an interrupted run goes on and a new commit starts afresh.
COMMIT = $(shell git describe --always --dirty)
LOG = build/$@-$(COMMIT).jsonl

sweep: install
	mkdir -p build
	$(BIN)/python -m sweeps --output $(LOG)
	$(BIN)/python -m sweeps.report $(LOG) $(COMMIT)

fuzz: install
	$(BIN)/python -m sweeps --suites fuzz

fuzz-capture: install
	$(BIN)/python -m sweeps.fuzz.states 2000

sweep-tpu: install
	mkdir -p build
	$(BIN)/python -m sweeps --suites tpu --output $(LOG)
	$(BIN)/python -m sweeps.report $(LOG) $(COMMIT)

sweep-padded: install
	$(BIN)/python -m sweeps --suites padded

sweep-values: install
	$(BIN)/python -m sweeps --suites values --samples 6

sweep-models: install
	$(BIN)/python -m sweeps.models
	$(BIN)/python -m sweeps.models.report

# TRANSFORMERS is the path of a checkout, since the installed package has no tests.
sweep-common-tests: install
	$(BIN)/python -m sweeps.common_tests "$(TRANSFORMERS)"

# torchtitan needs a newer torch, and an older tokenizers.
sweep-titan:
	$(PYTHON) -m venv build/titan
	build/titan/bin/pip install torch==2.14.1 torchtitan==0.3.0 triton "tokenizers<1" --editable .
	build/titan/bin/torchtpu build >/dev/null
	build/titan/bin/python -m sweeps.titan

bench: install
	$(BIN)/python -m benchmarks

bench-distributed: install
	$(BIN)/python -m benchmarks.distributed

bench-experts: install
	$(BIN)/python -m benchmarks.experts

bench-hybrids: install
	$(BIN)/python -m benchmarks.hybrids

bench-kernels: install
	$(BIN)/python -m benchmarks.kernels

bench-operations: install
	$(BIN)/python -m benchmarks.operations

bench-pod: install
	$(BIN)/python -m benchmarks.pod

bench-serve: install
	$(BIN)/python -m benchmarks.serving

bench-shapes: install
	$(BIN)/python -m benchmarks.shapes

bench-start: install
	$(BIN)/python -m benchmarks.start
	$(BIN)/python -m benchmarks.depth
