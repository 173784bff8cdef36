PYTHON ?= python3
VENV := .venv
PYTEST := OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal --timeout 900
PIP := $(VENV)/bin/pip install --quiet --disable-pip-version-check
BUILD_NEEDS := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
NATIVE := $(shell find hcq/native hcq/mock -name '*.[ch]')
KERNELS := $(shell find hcq -name '*.cu' -o -name '*.h')

.PHONY: demo test test-slow test-all lint bench bytecode clean

demo: $(VENV)/built
	@$(VENV)/bin/hcq demo

test: bytecode $(VENV)/kernels $(VENV)/tools
	$(PYTEST) -m "not slow"

test-slow: bytecode $(VENV)/kernels $(VENV)/tools
	$(PYTEST) -m "slow and not exhaustive"

# With every case on every chip, where the two above let the chips take turns.
test-all: bytecode $(VENV)/kernels $(VENV)/tools
	$(PYTEST)

lint: $(VENV)/built $(VENV)/tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/built
	@$(VENV)/bin/hcq bench

# Many tests start an interpreter, which would compile hcq anew wherever Python is told not to write this.
bytecode: $(VENV)/built
	@$(VENV)/bin/python -m compileall -q hcq

clean:
	rm -rf $(VENV) build dist *.egg-info hcq/compiler/prebuilt
	find hcq -name '*.so' -delete

# Into the environment itself: an isolated build would unpack both compilers anew each time.
$(VENV)/compilers: pyproject.toml
	@echo "Installing hcq's dependencies and the two GPU compilers into $(VENV)"
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@$(VENV)/bin/python -c '$(BUILD_NEEDS)' > $(VENV)/build-requirements.txt
	@$(PIP) --requirement $(VENV)/build-requirements.txt
	@touch $@

$(VENV)/built: $(VENV)/compilers setup.py $(NATIVE)
	@echo "Building the native core and the mock"
	@HCQ_PREBUILD=0 $(PIP) --no-build-isolation --editable .
	@touch $@

# The demo does without this, and compiles the few that it uses.
$(VENV)/kernels: $(VENV)/built $(KERNELS)
	@echo "Compiling hcq's own kernels for every GPU"
	@$(VENV)/bin/python -m hcq.cli.prebuild
	@touch $@

# By name, which pip finds installed, so it adds the extra and does not build again.
$(VENV)/tools: pyproject.toml | $(VENV)/built
	@echo "Installing the tools for tests and linting into $(VENV)"
	@$(PIP) "hcq[dev]"
	@touch $@
