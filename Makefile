PYTHON ?= python3
BIN := .venv/bin
# Two workers with one torch thread each: the tests' tensors are too small to gain from intra-op threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-all test-newest lint reference gpu-check peer

demo: .venv/runtime-installed
	$(BIN)/findsylls segment samples/speech.flac

test: .venv/installed
	$(PYTEST) -m "not slow"

test-all: .venv/installed
	$(PYTEST)

# A quick set of tests on the newest release of every dependency, which is what a user's fresh install gets.
test-newest: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .newest
	$(BIN)/uv pip install --quiet --python .newest --upgrade --editable . pytest onnxruntime
	.newest/bin/pytest findsylls tests/test_newest.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/installed
	$(BIN)/python docs/reference.py

# It installs and downloads nothing, so it runs on a GPU machine's own Python.
gpu-check:
	PYTHONPATH=. HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q tests/test_stages.py tests/test_segmenters.py tests/test_syllabifier.py -k "accelerator and not lazy"
	PYTHONPATH=. HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu

# The paper's own package has the same name as this one, so benchmarks.speed runs it from a second environment.
peer:
	$(PYTHON) -m venv .peer
	.peer/bin/pip install findsylls==3.3.0 torch 'numba>=0.68'  # an older one installs, but fails on today's NumPy

.venv/runtime-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[torchscript]'
	touch $@

.venv/installed: .venv/runtime-installed
	$(BIN)/pip install --editable '.[dev,torchscript]'
	touch $@
