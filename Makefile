PYTHON ?= python3
BIN := .venv/bin
TORCHRUN := OMP_NUM_THREADS=1 $(BIN)/torchrun --nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

.PHONY: setup demo test test-integrations test-gpu lint bench bench-gpu

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

# With MODEL=path/to/model.safetensors or MODEL=some/hub-id, it only reshards that model.
demo: setup
	$(TORCHRUN) --nproc-per-node 4 examples/reshard_model.py $(if $(MODEL),"$(MODEL)")
	$(if $(MODEL),,$(BIN)/python examples/lifecycle/run.py)

test: setup
	$(BIN)/python -m tests

test-integrations: setup
	$(BIN)/pytest -m integration

test-gpu: setup
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m accelerator

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ONLY="reshard planning"
bench: setup
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ONLY)

bench-gpu: setup
	$(BIN)/python -m benchmarks gpu
