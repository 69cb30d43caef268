# Needs only Python 3.11+ and make. `make test PYTHON=python3.13 VENV=.venv-3.13` tries another Python.
PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= notebooks/*.ipynb
BIN := $(VENV)/bin
# The notebooks' kernel must be this environment's, whatever other "python3" kernel the machine has.
JUPYTER := PATH="$(abspath $(BIN)):$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(BIN)/jupyter
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
EXTENSION := extensions/jupyterlab
HAS_NODE := $(shell command -v npm 2>/dev/null)

.PHONY: lab demo test test-slow lint lint-extension bench extension targets

lab: $(VENV)/.has-lab extension
	$(JUPYTER) lab notebooks $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

demo: $(VENV)/.has-lab
	$(JUPYTER) nbconvert --to html --execute --output-dir build $(NOTEBOOKS)

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-test extension
	$(PYTEST) -m slow $(ARGS)

# About 600 MB. Without it, the tests that compile for a GPU are skipped.
targets: $(VENV)/.has-test
	$(BIN)/python -c "import tenzr_lab; tenzr_lab.install_targets()"

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-extension:
	cd $(EXTENSION) && npm ci --no-audit --no-fund && npm run lint && npm run typecheck

# JupyterLab works without it, so a Node that is missing or too old stops nothing.
extension: | $(BIN)/python
	@$(if $(HAS_NODE),$(MAKE) --no-print-directory $(VENV)/.extension ||) \
		echo "Going on without the JupyterLab extension, which needs Node 20.19 or newer."

$(VENV)/.extension: $(wildcard $(addprefix $(EXTENSION)/,package.json pyproject.toml src/* style/* schema/*))
	$(BIN)/python -m pip install --quiet ./$(EXTENSION)
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "tenzr-lab needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
