PYTHON ?= python3
VENV := .venv
PYTEST := $(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal --timeout 900
NATIVE := $(shell find hcq -name '*.c' -o -name '*.h' -o -name '*.cu')

.PHONY: demo test test-slow lint bench clean

demo: $(VENV)/built
	@$(VENV)/bin/hcq demo

test: $(VENV)/built
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/built
	$(PYTEST) -m slow

lint: $(VENV)/built
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/built
	@$(VENV)/bin/hcq bench

clean:
	rm -rf $(VENV) build dist *.egg-info hcq/compiler/prebuilt
	find hcq -name '*.so' -delete

$(VENV)/built: pyproject.toml setup.py $(NATIVE)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
