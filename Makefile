PYTHON ?= python3
BIN := .venv/bin
SPECULATORS := .venv/speculators
OLDEST := .venv/oldest-transformers
# One thread for each test process: tiny models gain nothing from more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

.PHONY: install quickstart test test-slow test-gpu test-oldest test-speculators test-engines lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

quickstart: install
	$(BIN)/draftsmith train quickstart --out runs/quickstart

test: install
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: install
	$(PYTEST) -m "slow or exhaustive"

# The kernels and the decoder on CUDA, with real graphs.
test-gpu: install
	DRAFTSMITH_TEST_DEVICE=cuda $(PYTEST) -m gpu

# The oldest supported transformers is laid over the environment, which leaves the pinned one as it is.
$(OLDEST): .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ "transformers==5.17.0" "huggingface_hub<2"

test-oldest: $(OLDEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -c "import transformers as t; assert t.__version__ == '5.17.0'"
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m "not slow"

# vLLM's speculators needs an older transformers, and so an environment of its own. It lists torchaudio and torchvision
# too, which loading a drafter does not use.
$(SPECULATORS): tests/consumers/speculators.txt
	$(PYTHON) -m venv --clear $@
	$@/bin/pip install --quiet --requirement $<
	$@/bin/pip install --quiet --no-deps speculators==0.9.0 hs-connectors==0.9.0

test-speculators: install $(SPECULATORS)
	SPECULATORS_PYTHON=$(SPECULATORS)/bin/python $(BIN)/python -m pytest tests/consumers/test_speculators.py

# The exports in real engines, on loopback. docs/export.md says how to point it at them.
test-engines: install
	@test -n "$$VLLM$$VLLM_PYTHON$$LLAMA_SERVER" || { echo "Set VLLM, VLLM_PYTHON or LLAMA_SERVER." >&2; exit 2; }
	$(BIN)/python -m pytest tests/consumers/test_engines.py tests/consumers/test_vllm.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
