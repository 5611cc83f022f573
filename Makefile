PYTHON ?= python3
BIN := .venv/bin
# The tests' networks are so small that optimising them takes longer than it saves.
PYTEST := XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/pytest -q
ON_TWO_CORES := -n 2 --dist loadfile
CHECKS := test-tensorflow test-jax test-oldest-keras test-keras-hub lint docs
OLDEST := .venv/keras-3.14.0
INSIDE_KERAS := $(addprefix tests/,derived engine features packed/test_layers.py regression stochastic \
	ensemble/test_real_models.py laws/test_as_in_training.py laws/test_as_predict.py)
HUB := .venv/keras-hub

# The tools are installed uncompiled, so Python must be free to cache the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torch pictures $(CHECKS)

demo: .venv/.package
	$(BIN)/uncertainty-suite demo

# The checks run side by side, so that no core waits for the last test of one of them.
test: .venv/.tools
	$(MAKE) --jobs=3 --keep-going $(CHECKS)

test-tensorflow: .venv/.tools
	KERAS_BACKEND=tensorflow $(PYTEST) $(ON_TWO_CORES)

test-jax: .venv/.tools
	KERAS_BACKEND=jax $(PYTEST) -m core

test-oldest-keras: .venv/.tools $(OLDEST)
	KERAS_BACKEND=tensorflow PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTEST) -m core -k "not stored" $(INSIDE_KERAS)

test-keras-hub: $(HUB)
	KERAS_BACKEND=tensorflow PYTHONPATH=$(CURDIR)/$(HUB) $(PYTEST) tests/hub

test-torch: .venv/.tools
	$(BIN)/pip install -q -e ".[torch]"
	KERAS_BACKEND=torch $(PYTEST) $(ON_TWO_CORES) -m core

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.tools
	$(BIN)/mkdocs build --strict

# Runs the tutorials, and keeps the pictures that they show. It needs Chromium.
pictures: .venv/.tools $(HUB)
	PYTHONPATH=$(CURDIR) $(BIN)/python docs/tutorials/make_pictures.py table forecasts
	PYTHONPATH=$(CURDIR):$(CURDIR)/$(HUB) $(BIN)/python docs/tutorials/make_pictures.py pretrained-model

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# It cannot read the stored files, which a later Keras wrote.
$(OLDEST): | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ $(subst -,==,$(@F))

# KerasHub 0.32 does not import on Keras 3.16. TensorFlow and NumPy come from the environment.
$(HUB): | .venv/.tools
	$(BIN)/pip install -q --no-deps --target $@ keras==3.15.1 "keras-hub==0.32.*" \
		"tensorflow-text==$$($(BIN)/pip show tensorflow | sed -n 's/^Version: \(.*\)\..*/\1/p').*" \
		"tokenizers<0.23" regex sentencepiece
	$(BIN)/pip install -q --target $@ huggingface_hub safetensors

.venv/.package: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.tools: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e ".[dev,jax,dask,export]"
	touch $@ .venv/.package
