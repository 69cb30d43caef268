# Needs only Python 3.11+ and make. `make test PYTHON=python3.13 VENV=.venv-3.13` tries another Python.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The notebooks' kernel must be this environment's, whatever other "python3" kernel the machine has.
JUPYTER := PATH="$(abspath $(BIN)):$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(BIN)/jupyter

.PHONY: lab demo test lint bench

lab: $(VENV)/.has-lab
	$(JUPYTER) lab notebooks $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

demo: $(VENV)/.has-lab
	$(JUPYTER) nbconvert --to html --execute --output-dir build notebooks/tour.ipynb

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

bench: $(VENV)/.has-lab
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "tenzr-lab needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
