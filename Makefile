PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RUNNABLE := .venv/.runnable

.PHONY: install demo test lint test-processes test-faults test-simulation test-slurm test-vllm test-pretend-gpu test-install gpu-check

install: $(INSTALLED)

$(RUNNABLE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 13) or sys.exit("Python 3.11 to 3.13 is needed. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

# The tools for tests come apart, so that the demo does not wait for them.
$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(RUNNABLE)
	$(BIN)/ablate -m study=quick

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-processes: install
	$(BIN)/pytest -n 2 -m processes

test-faults: install
	$(BIN)/pytest -m faults

# It needs g++. The pretend device changes its whole process, so no other test shares one with it.
test-pretend-gpu: install
	$(BIN)/pytest -n 2 -m pretend_gpu

test-install: install
	$(BIN)/pytest -m install

test-simulation: install
	$(BIN)/pytest -n 2 -m simulation -rP

# Starts two small clusters of its own, as root. SLOW=1 adds the cases that wait for a real time limit.
test-slurm: install
	$(BIN)/pytest -m 'slurm$(if $(SLOW),, and not slow)'

# VLLM_PYTHON names an environment that has vLLM and this project.
VLLM_PYTHON ?= $(BIN)/python
test-vllm:
	$(VLLM_PYTHON) -m pytest -m vllm

# Installs nothing: it needs only torch, triton and transformers.
gpu-check:
	PYTHONPATH=.:kernels:verifiers $(PYTHON) -P -m ablation.bench.gpu_check $(ARGS)
