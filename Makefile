# Each target makes the environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
PEER ?= .venv-peer
GPU_SECONDS ?= 570
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(shell find ntkbatch/_backends/*/src -type f)

.PHONY: demo test lint docs notebooks bench bench-engine bench-predict bench-search bench-empirical
.PHONY: bench-variants bench-features bench-recurrent bench-sklearn cuda test-gpu bench-gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/digits_search.py

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

notebooks: $(VENV)/.notebooks
	$(BIN)/python colab/check.py $(ARGS)

# Needs no GPU.
cuda: $(VENV)/.cuda
	$(BIN)/python .ci/check_cuda.py

bench: $(VENV)/.bench $(PEER)/.installed
	NTKBATCH_PEER_PYTHON=$(abspath $(PEER))/bin/python $(BIN)/pytest benchmarks $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-variants)

bench-variants: $(VENV)/.bench $(PEER)/.installed
	$(BIN)/python benchmarks/variants --nt $(PEER)/bin/python $(ARGS)

bench-engine: $(VENV)/.bench
	$(BIN)/python benchmarks/engine $(ARGS)

bench-predict: $(VENV)/.installed
	$(BIN)/python benchmarks/fashion.py $(ARGS)

bench-features: $(VENV)/.bench
	$(BIN)/python benchmarks/features $(ARGS)

bench-recurrent: $(VENV)/.installed
	$(BIN)/python benchmarks/recurrent.py $(ARGS)

bench-sklearn: $(VENV)/.bench
	$(BIN)/python benchmarks/estimators.py

bench-search: $(VENV)/.installed $(PEER)/.installed
	$(BIN)/python benchmarks/search --nt $(PEER)/bin/python $(ARGS)

bench-empirical: $(VENV)/.installed $(PEER)/.installed $(PEER)-old/.installed $(PEER)-torch/.installed
	$(BIN)/python benchmarks/empirical --nt $(PEER)/bin/python --nt $(PEER)-old/bin/python \
	--torch $(PEER)-torch/bin/python $(ARGS)

# These two make no environment: PYTHON must have JAX with CUDA. ARGS=--cpu rehearses them.
test-gpu:
	@.ci/gpu $(PYTHON) tests/gpu $(GPU_SECONDS) $(ARGS)

bench-gpu:
	@.ci/gpu $(PYTHON) benchmarks/gpu $(GPU_SECONDS) $(ARGS)

$(VENV)/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# An extra's own requirements, so that adding one doesn't compile the kernels again.
$(VENV)/.demo $(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.notebooks $(VENV)/.bench \
		$(VENV)/.cuda: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], \
	sep="\n")' > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

# neural-tangents on the JAX where it is fastest, without TensorFlow. Needs Python 3.11 or 3.12.
$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet jax==0.4.30 jaxlib==0.4.30 frozendict
	$(PEER)/bin/pip install --quiet --no-deps neural-tangents==0.6.5
	touch $@

# Its structured derivatives need a still older JAX.
$(PEER)-old/.installed:
	$(PYTHON) -m venv $(PEER)-old
	$(PEER)-old/bin/pip install --quiet jax==0.4.23 jaxlib==0.4.23 'numpy<2' 'scipy<1.13' frozendict
	$(PEER)-old/bin/pip install --quiet --no-deps neural-tangents==0.6.5
	touch $@

$(PEER)-torch/.installed:
	$(PYTHON) -m venv $(PEER)-torch
	$(PEER)-torch/bin/pip install --quiet torch==2.13.0 numpy
	touch $@
