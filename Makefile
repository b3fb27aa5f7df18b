# Every target but gpu-report sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements-dev.txt
BIN := $(VENV)/bin
# Four ranks, since the ring's schedules differ only from three on; but one for each GPU where there are two or three.
DEMO_RANKS ?= $(shell $(BIN)/python -c "import torch; n = torch.cuda.device_count(); print(n if n in (2, 3) else 4)")
# `make demo SHARE_GPU=1` runs real NCCL between ranks that share one GPU.
DEMO_FLAGS := $(if $(filter-out 0,$(SHARE_GPU)),--share-gpu)
# `make gpu-report QUICK=1` runs only the parts that fit ten minutes.
REPORT_FLAGS := $(if $(filter-out 0,$(QUICK)),--quick)
READY := $(VENV)/.installed
FLASH_ATTN_4 := $(VENV)/flash-attn-4/.installed
ECOSYSTEM := $(VENV)/ecosystem/.installed
PYTEST := $(BIN)/pytest -n 2 --dist worksteal --durations 5

.PHONY: demo test test-extended test-slow test-torchtitan test-versions soak lint bench gpu-report

demo: $(READY)
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(DEMO_RANKS) examples/demo.py $(DEMO_FLAGS)

# Every feature and host, each with a representative case.
test: $(READY)
	$(PYTEST) -m "not slow and not extended"

# Further cases, and a sample of each compile matrix and of each survey of models.
test-extended: $(READY) $(FLASH_ATTN_4) $(ECOSYSTEM)
	$(PYTEST) -m "extended and not slow"

# The rest of the matrices and surveys, installs in clean environments, and sanitizers.
test-slow: $(READY) $(FLASH_ATTN_4) $(ECOSYSTEM) test-torchtitan
	$(PYTEST) -m slow

# torchtitan needs another torch, and older releases of libraries that the other tests use.
test-torchtitan:
	$(PYTHON) -m venv .venv-torchtitan
	.venv-torchtitan/bin/pip install --quiet --requirement requirements-torchtitan.txt
	.venv-torchtitan/bin/pytest tests/torchtitan_models

test-versions:
	$(MAKE) test test-extended VENV=.venv-oldest PINS=requirements-oldest.txt
	$(MAKE) test test-extended VENV=.venv-newest PINS=requirements-newest.txt

soak: $(READY)
	$(BIN)/pytest tests/attention/test_drawn.py --drawn-calls 10002
	$(BIN)/pytest tests/model/test_drawn_scripts.py --drawn-scripts 1000

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m bench

# A GPU machine often has no network, so this uses the Python that is there, with its torch, Triton and pytest.
gpu-report:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m bench.gpu_report --output gpu-report.md $(REPORT_FLAGS)

$(READY): $(PINS) pyproject.toml setup.py $(shell find csrc -type f)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement $(PINS) --editable ".[dev]"
	touch $@

# In a folder that only its own tests put on the path. With no dependencies but the pinned ones, torch stays as it is.
$(VENV)/%/.installed: requirements-%.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@
