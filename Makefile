PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
OLDEST := .venv/keras-3.14.0

.PHONY: demo test test-torch lint docs

demo: .venv/.package
	$(BIN)/uncertainty-suite demo

test: lint docs $(OLDEST)
	KERAS_BACKEND=tensorflow $(PYTEST)
	KERAS_BACKEND=tensorflow PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTEST) -m core -k "not stored"
	KERAS_BACKEND=jax $(PYTEST) -m core

test-torch: .venv/.tools
	$(BIN)/pip install -q -e ".[torch]"
	KERAS_BACKEND=torch $(PYTEST) -m core

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.tools
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# It cannot read the stored files, which a later Keras wrote.
$(OLDEST): | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ $(subst -,==,$(@F))

.venv/.package: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.tools: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev,jax,dask,export]"
	touch $@ .venv/.package
