PYTHON ?= python3
BIN := .venv/bin
SPECULATORS := .venv/speculators
OLDEST := .venv/oldest-transformers
OLDEST_TORCH := .venv/oldest-torch
NEWEST := .venv/newest
SITE := import sysconfig; print(sysconfig.get_path('purelib'))
# One thread for each test process: tiny models gain nothing from more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

.PHONY: install quickstart test test-slow test-gpu test-oldest test-oldest-torch test-newest test-speculators test-engines lint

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

# The oldest supported torch gets an interpreter of its own, which finds every other package in the main environment.
# conda-forge's CPU build is a download of 180 MB. Without micromamba pip fetches it, on Linux with several GB of CUDA.
$(OLDEST_TORCH)/installed: .venv/installed
	rm -rf $(OLDEST_TORCH)
ifneq ($(shell command -v micromamba),)
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST_TORCH)) --override-channels --channel conda-forge \
		"python=$$($(BIN)/python -c 'import sysconfig as s; print(s.get_python_version())')" "pytorch=2.9.1=cpu_generic*"
else
	$(BIN)/python -m venv $(OLDEST_TORCH)
	$(OLDEST_TORCH)/bin/pip install --quiet "torch==2.9.1"
endif
	$(BIN)/python -c "$(SITE)" > "$$($(OLDEST_TORCH)/bin/python -c "$(SITE)")/draftsmith.pth"
	touch $@

# What torch.compile can trace differs between versions.
test-oldest-torch: $(OLDEST_TORCH)/installed
	$(OLDEST_TORCH)/bin/python -c "import torch; assert torch.__version__.startswith('2.9.')"
	OMP_NUM_THREADS=1 $(OLDEST_TORCH)/bin/python -m pytest -n 2 tests/train/test_step.py -k "compile_once or compiles_once"

test-oldest: $(OLDEST) test-oldest-torch
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -c "import transformers as t; assert t.__version__ == '5.17.0'"
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m "not slow"

# The quick suite with the newest release of every package that pyproject.toml allows. It is not part of CI, because
# its result changes whenever a dependency does. The environment is rebuilt each time, so that nothing in it is stale.
test-newest:
	$(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable ".[dev]"
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -n 2 -m "not slow and not exhaustive"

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
	@test -n "$$VLLM$$VLLM_WITH_TRITON$$VLLM_PYTHON$$LLAMA_SERVER" || { echo "Set VLLM, VLLM_PYTHON or LLAMA_SERVER." >&2; exit 2; }
	$(BIN)/python -m pytest tests/consumers/test_engines.py tests/consumers/test_vllm.py tests/consumers/test_vllm_teacher.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
