PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS := build/frameworks
ENGINES := build/engines
FOREIGN := build/foreign
NEWEST_VLLM := build/newest-vllm
CUDA := build/cuda
UPSTREAM := $(patsubst tests/upstream/%.txt,build/upstream-%,$(wildcard tests/upstream/*.txt))
SEAWEEDFS := build/seaweedfs
TORCHRUN := OMP_NUM_THREADS=1 $(BIN)/torchrun --nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

.PHONY: setup demo test test-integrations test-upstream test-gpu lint bench bench-gpu

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

# The frameworks, the engines and the writers of other formats each go in an environment of their own, which sees .venv but leaves it as it is.
.SECONDEXPANSION:
$(FRAMEWORKS)/.ready $(ENGINES)/.ready $(FOREIGN)/.ready: build/%/.ready: .venv/.ready $$(wildcard tests/$$*/requirements*.txt)
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/core.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -r tests/$*/requirements.txt
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps \
		--no-build-isolation -r tests/$*/requirements-no-deps.txt
	touch $@

$(NEWEST_VLLM)/.ready: $(ENGINES)/.ready tests/engines/newest.txt
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(ENGINES)/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/engines.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps -r tests/engines/newest.txt
	touch $@

# CUDA builds of PyTorch, each in a whole environment of several GB: the one for CI, and the oldest and the newest
# that anyshard supports.
define whole_environment
$(PYTHON) -m venv --clear $(@D)
$(@D)/bin/pip install --quiet --disable-pip-version-check -r $< -e ".[dev]"
touch $@
endef

$(CUDA)/.ready: tests/cuda/requirements.txt pyproject.toml
	$(whole_environment)

build/upstream-%/.ready: tests/upstream/%.txt pyproject.toml
	$(whole_environment)

# A real S3 server for the tests of object stores.
$(SEAWEEDFS)/bin/weed:
	@command -v micromamba >/dev/null || { echo "SeaweedFS is installed with micromamba, which is not on PATH"; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(SEAWEEDFS) --override-channels --channel conda-forge seaweedfs=4.18

# With MODEL=path/to/model.safetensors or MODEL=some/hub-id, it only reshards that model.
demo: setup
	$(TORCHRUN) --nproc-per-node 4 examples/reshard_model.py $(if $(MODEL),"$(MODEL)")
	$(if $(MODEL),,$(BIN)/python examples/lifecycle/run.py)
	$(if $(MODEL),,run=$$(mktemp -d) && $(TORCHRUN) --nproc-per-node 3 --max-restarts 1 examples/elastic.py $$run --kill-at 25 && rm -r $$run)

test: setup
	$(BIN)/python -m tests

test-integrations: setup $(FRAMEWORKS)/.ready $(ENGINES)/.ready $(NEWEST_VLLM)/.ready $(FOREIGN)/.ready $(CUDA)/.ready $(SEAWEEDFS)/bin/weed
	$(BIN)/python -m tests --integration
	$(FRAMEWORKS)/bin/python -m pytest tests/frameworks
	$(ENGINES)/bin/python -m tests.engines
	$(NEWEST_VLLM)/bin/python -m tests.engines tests/engines -k "test_vllm.py or experts or finds_the_backend or (in_each_rank and lora)"
	$(FOREIGN)/bin/python -m pytest tests/foreign
	$(CUDA)/bin/python -m tests.cuda

# They run on the CPU, and on the null CUDA runtime.
test-upstream: $(UPSTREAM:=/.ready)
	for environment in $(UPSTREAM); do \
		$$environment/bin/python -m tests --upstream && $$environment/bin/python -m tests.cuda || exit; \
	done

test-gpu: setup
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m "accelerator and not integration"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ONLY="reshard planning"
bench: setup $(FRAMEWORKS)/.ready $(ENGINES)/.ready $(FOREIGN)/.ready $(SEAWEEDFS)/bin/weed
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ONLY)

bench-gpu: setup
	$(BIN)/python -m benchmarks gpu
