# The checks beyond `make test`, which docs/guarantees.md explains.
.PHONY: test-long test-large test-architectures test-versions test-floors test-sanitizers-quick test-sanitizers \
  test-threads test-valgrind test-clang test-emulated test-older-cpus \
  test-faults fuzz fuzz-checkpoints soak accuracy benchmark-guarantees

TESTS := tests/cpp/seqfuse_tests
HIGHWAY := $(CURDIR)/.venv/highway
OTHER_CPU := $(if $(filter x86_64,$(shell uname -m)),aarch64,x86_64)

# $(call preset,NAME,TARGET[,CMAKE FLAGS]) builds the target in build-NAME.
preset = $(BIN)/cmake --preset $(1) --log-level=WARNING $(3) && $(BIN)/cmake --build build-$(1) --target $(2)
# $(call run,DEFAULT ROUNDS,PROGRAM[,TESTS TO LEAVE OUT]). ROUNDS and FILTER override.
run = SEQFUSE_TEST_ROUNDS=$(or $(ROUNDS),$(1)) $(2) --gtest_brief=1 --gtest_filter='$(or $(FILTER),*)-$(3)'

# Many problems take more threads than there are cores, so those that wait must not spin.
test-long: build
	OMP_WAIT_POLICY=passive $(call run,100,build/$(TESTS))

test-large: build
	$(BIN)/cmake --build build --target seqfuse_large_tests
	$(call run,1,build/tests/cpp/seqfuse_large_tests)

# ARCHITECTURES=llama,t5 takes only those, and ROUTING=default or ROUTING=any_size only that one.
test-architectures: build
	SEQFUSE_TEST_ARCHITECTURES=$(or $(ARCHITECTURES),all) $(BIN)/pytest -q -rfs tests/python/test_architectures.py \
	  -k '$(ROUTING)'

# VERSIONS='torch-2.12 transformers-5.3' takes other releases.
test-versions: build
	tests/install/versions.sh $(VERSIONS)

test-floors:
	$(call need,$(BUILD_PACKAGES))
	PYTHON=$(PYTHON) tests/install/floors.sh $(BUILD_FLAGS)

test-sanitizers-quick: .venv/clang
	$(call preset,sanitize,seqfuse_tests)
	$(call run,0.05,build-sanitize/$(TESTS),StreamedOutput.*)

test-sanitizers: .venv/clang
	$(call preset,sanitize,seqfuse_tests)
	$(call run,1,build-sanitize/$(TESTS))

fuzz: .venv/clang
	$(call preset,sanitize,seqfuse_c_api_fuzzer)
	mkdir -p build-sanitize/corpus
	cd build-sanitize && tests/cpp/seqfuse_c_api_fuzzer corpus -max_total_time=$(or $(SECONDS),600) \
	  -max_len=1024 -len_control=0 -rss_limit_mb=1024 -malloc_limit_mb=256 -print_funcs=0

fuzz-checkpoints: .venv/clang
	$(call preset,sanitize,seqfuse_checkpoint_fuzzer)
	mkdir -p build-sanitize/checkpoints
	cd build-sanitize && tests/cpp/seqfuse_checkpoint_fuzzer checkpoints -max_total_time=$(or $(SECONDS),600) \
	  -max_len=16384 -len_control=0 -rss_limit_mb=1024 -malloc_limit_mb=256 -print_funcs=0

# LLVM's OpenMP tells ThreadSanitizer of its own synchronisation. The sanitizer has no room for
# vast mappings, and cannot follow a child of fork that starts threads.
test-threads: .venv/clang
	$(call preset,threads,seqfuse_tests)
	OMP_TOOL_LIBRARIES=/usr/lib/llvm-19/lib/libarcher.so \
	  TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 \
	  $(call run,0.2,build-threads/$(TESTS),*OffsetsPast32Bits*:*Fork*:OneDnn.*)

# valgrind has no room for vast mappings either, and imitates neither flushing nor rounding modes.
# It makes system calls of its own, in the process that it watches.
test-valgrind: build
	$(call need,valgrind)
	OMP_WAIT_POLICY=passive $(call run,0.02,valgrind -q --error-exitcode=1 --suppressions=tests/valgrind.supp \
	  --soname-synonyms=somalloc=nouserintercepts build/$(TESTS),*OffsetsPast32Bits*:*Subnormals*:*FloatingPointState*:*NoSystemCall*:OneDnn.*)

test-clang: .venv/clang .venv/highway
	$(call preset,clang,seqfuse_tests,-Dhwy_DIR=$(HIGHWAY)/lib/cmake/hwy)
	$(call run,1,build-clang/$(TESTS))

# Highway's headers serve any CPU. HWY_DIR=.venv/highway/lib/cmake/hwy takes the newest.
# qemu keeps a record of every mapped page, so vast mappings exhaust it.
test-emulated: .venv/installed
	$(call need,g++-$(subst _,-,$(OTHER_CPU))-linux-gnu googletest qemu-user)
	$(call preset,emulated,seqfuse_tests,-DCMAKE_SYSTEM_PROCESSOR=$(OTHER_CPU) \
	  -DCMAKE_CXX_COMPILER=$(OTHER_CPU)-linux-gnu-g++ -DCMAKE_C_COMPILER=$(OTHER_CPU)-linux-gnu-gcc \
	  -Dhwy_DIR=$(abspath $(or $(HWY_DIR),/usr/lib/$(shell gcc -dumpmachine)/cmake/hwy)))
	$(call run,0.1,qemu-$(OTHER_CPU) -L /usr/$(OTHER_CPU)-linux-gnu build-emulated/$(TESTS),*OffsetsPast32Bits*)

# x86 CPUs as hypervisors offer them. qemu has no AVX-512. glibc itself needs BMI1 if it sees BMI2.
CPUS := Nehalem Haswell,-aes,-pclmulqdq Haswell,-f16c Haswell,-fma Haswell,-bmi1,-bmi2 Haswell,-xsave
test-older-cpus: FILTER = InstructionSets.*:*.TunedMatchesReference/*:*.LowerPrecisionsMatchReference/*
test-older-cpus: build
	$(call need,qemu-user)
	for cpu in $(CPUS); do echo "== $$cpu"; \
	  OMP_WAIT_POLICY=passive $(call run,0.02,qemu-x86_64 -cpu $$cpu build/$(TESTS)) || exit 1; done

test-faults: .venv/installed
	$(BIN)/python tests/plant_faults.py

soak: build
	$(BIN)/python tests/soak.py $(ARGS)

accuracy: build
	$(BIN)/pytest -q -s tests/python/test_accuracy.py

benchmark-guarantees: build
	$(BIN)/python benchmarks/guarantees.py $(ARGS)

.venv/clang: .venv/installed
	$(call need,$(CLANG_PACKAGES))
	touch $@

.venv/highway: | .venv/installed
	micromamba create --yes --quiet --prefix $(HIGHWAY) --channel conda-forge libhwy
