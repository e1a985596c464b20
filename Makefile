PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The install compiles nothing, so without cached bytecode every process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint test-quick test-slow test-gpu test-cluster peers

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	touch $@

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/bigkge train configs/demo.yaml out=runs/demo

test: $(INSTALLED)
	$(MAKE) --jobs 2 lint test-quick

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-quick: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

test-cluster: $(INSTALLED)
	bash tests/cluster/launcher.sh

peers: $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test,peers]'
