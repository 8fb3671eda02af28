# Every target sets up what it needs: system packages, .venv and the build.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ONEDNN := $(CURDIR)/.venv/onednn
export PATH := $(BIN):$(PATH)

CPP_FILES = $(shell git ls-files --cached --others --exclude-standard '*.h' '*.c' '*.cc' '*.cu' '*.cuh')
BUILD_PACKAGES := g++ libhwy-dev libxxhash-dev nlohmann-json3-dev python3-dev python3-venv
TEST_PACKAGES := libdnnl-dev libgtest-dev libopenmpi-dev pkg-config
CLANG_PACKAGES := clang-19 libclang-rt-19-dev libomp-19-dev llvm-19

# $(call need,PACKAGES) installs them, unless all are there.
need = @if [ "$$(dpkg-query -W -f '$${db:Status-Status}\n' $(1) 2>&1 | sort -u)" != installed ]; then \
  sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); set -x; \
  $$sudo apt-get update && $$sudo apt-get install -y $(1); fi

.PHONY: build demo test test-installs benchmark benchmark-all lint format clean

INSTALL = $(BIN)/pip install --no-build-isolation --no-deps --editable . -Cbuild-dir=build
WITH_TESTS := -Ccmake.define.SEQFUSE_BUILD_TESTS=ON -Ccmake.define.SEQFUSE_BUILD_COMMUNICATORS=ON

build: .venv/installed
	$(INSTALL) --quiet $(WITH_TESTS) -Ccmake.define.SEQFUSE_BUILD_CUDA=AUTO $(BUILD_FLAGS)

# It compiles the Python module alone, into the folder that `make build` goes on with. Once the tests'
# packages are installed it keeps the tests configured, since Ninja would forget having built them.
demo: .venv/demo
	$(INSTALL) --verbose $(if $(wildcard .venv/installed),$(WITH_TESTS)) \
	  -Cbuild.targets=_native -Cinstall.components=python $(BUILD_FLAGS)
	$(BIN)/python examples/demo.py $(ARGS)

# Two tests run at once, each with threads of its own, so those that wait must not spin.
test: build
	$(BIN)/ctest --test-dir build --output-on-failure --parallel 2
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist worksteal

test-installs:
	tests/install/all.sh

benchmark: build
	$(BIN)/python benchmarks/run.py --peers pytorch $(ARGS)

# conda-forge's oneDNN needs a newer libstdc++ than the system's, and PyTorch loads that one first.
benchmark-all: BUILD_FLAGS += -Ccmake.define.SEQFUSE_ONEDNN_PREFIX=$(ONEDNN)
benchmark-all: .venv/peers build
	LD_PRELOAD=$(ONEDNN)/lib/libstdc++.so.6 $(BIN)/python benchmarks/run.py $(ARGS)

lint: build
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python .ci/tidy.py build

format: .venv/installed
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet

clean:
	rm -rf build build-* .venv

include tests/checks.mk

.venv/demo: requirements-demo.txt
	$(call need,$(BUILD_PACKAGES))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-demo.txt
	touch $@

.venv/installed: .venv/demo requirements-dev.txt
	$(call need,$(TEST_PACKAGES))
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps silero-vad  # The tests read only its weights.
	touch $@

.venv/peers: .venv/installed
	$(call need,espeak-ng)
	$(BIN)/pip install --quiet ctranslate2 datasets fastembed gguf llama-cpp-python matplotlib nncf \
	  openvino openvino-genai sentencepiece timm
	$(PYTHON) -m venv .venv/optimum  # OpenVINO's exporter needs an older transformers and PyTorch.
	.venv/optimum/bin/pip install --quiet optimum-intel 'torch<2.11'
	micromamba create --yes --quiet --prefix $(ONEDNN) --channel conda-forge 'onednn=3.*=omp*'
	touch $@
