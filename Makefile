# A wrapper for CMake that also installs missing system packages. See README.md.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
# Tests run in parallel, so idle threads must not spin.
CTEST = OMP_WAIT_POLICY=passive ctest --output-on-failure --no-tests=error --parallel $(JOBS)

# $(call build,DIRECTORY,FLAGS)
define build
	@cmake -S . -B $(1) --log-level=WARNING $(2) $(CMAKE_FLAGS)
	@MAKEFLAGS=-s cmake --build $(1) --parallel $(JOBS)
endef

.PHONY: all demo wheel mpi test test-sanitized test-mpi test-gpu fuzz lint format slides bench install clean

all:
	@scripts/need-packages build
	$(call build,$(BUILD))

demo: all
	$(BUILD)/varinv demo cauchy --noise-level 0.03 --out $(BUILD)/demo

# $(call environment,DIRECTORY,REQUIREMENTS) creates a virtual environment and installs the wheel in it.
define environment
	@test -x $(1)/bin/pip || /usr/bin/python3 -m venv $(1)
	@$(1)/bin/pip install -q --upgrade -r $(2) cffi
	@$(1)/bin/pip install -q --no-deps --force-reinstall $(BUILD)/dist/*.whl
endef

wheel:
	@scripts/need-packages build python
	@test -x $(BUILD)/python/bin/pip || /usr/bin/python3 -m venv $(BUILD)/python
	@rm -rf $(BUILD)/dist
	$(BUILD)/python/bin/pip wheel -q --no-deps -w $(BUILD)/dist --config-settings build-dir=$(BUILD)-wheel .

# The test build, the wheel, a clone's wheel and the lint build compile the same sources with the same flags, so ccache
# compiles them once. Its direct mode is off because it does not track #embed.
LAUNCHER = env;CCACHE_DIR=$(abspath $(BUILD))-ccache;CCACHE_NODIRECT=1;ccache
test lint: export CMAKE_C_COMPILER_LAUNCHER = $(LAUNCHER)
test lint: export CMAKE_CXX_COMPILER_LAUNCHER = $(LAUNCHER)
test lint: export CCACHE_BASEDIR = $(CURDIR)

# The two halves run concurrently, because each has steps that use one core.
.PHONY: build-tests test-command test-python
test:
	@scripts/need-packages build python test
	@$(MAKE) --no-print-directory build-tests
	@$(MAKE) --no-print-directory --jobs 2 --output-sync=line --keep-going test-command test-python

build-tests:
	@scripts/need-packages build test
	$(call build,$(BUILD),-DVARINV_TESTS=ON)

test-command: build-tests
	$(CTEST) --test-dir $(BUILD) --label-exclude calibration

test-python: wheel build-tests
	$(call environment,$(BUILD)/python,tests/python/requirements.txt)
	OMP_WAIT_POLICY=passive VARINV_BUILD=$(abspath $(BUILD)) \
	  $(BUILD)/python/bin/python -B -m pytest -q -p no:cacheprovider tests/python

.PHONY: test-calibration
test-calibration: build-tests
	$(CTEST) --test-dir $(BUILD) --label-regex calibration

# -g1 gives the sanitizers their file names and line numbers, and compiles faster than -g.
test-sanitized:
	@scripts/need-packages build test
	$(call build,$(BUILD)-sanitized,-DVARINV_TESTS=ON -DVARINV_SANITIZE=ON -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	  '-DCMAKE_C_FLAGS_RELWITHDEBINFO=-O2 -g1 -DNDEBUG')
	$(CTEST) --test-dir $(BUILD)-sanitized --label-exclude calibration

mpi:
	@scripts/need-packages build mpi
	$(call build,$(BUILD),-DVARINV_PETSC=ON)

test-mpi:
	@scripts/need-packages build test mpi
	$(call build,$(BUILD),-DVARINV_PETSC=ON -DVARINV_TESTS=ON)
	VARINV_BUILD=$(abspath $(BUILD)) /usr/bin/python3 -B -m pytest -q -p no:cacheprovider tests/mpi

test-gpu: wheel
	@scripts/need-packages test
	$(call build,$(BUILD),-DVARINV_TESTS=ON)
	$(call environment,$(BUILD)/gpu,tests/gpu/requirements.txt)
	scripts/check-gpu $(BUILD) $(BUILD)/gpu/bin/python

fuzz:
	@scripts/need-packages build fuzz
	@CC=clang-22 CXX=clang++-22 cmake -S . -B $(BUILD)-fuzz --log-level=WARNING -DVARINV_FUZZ=ON -DVARINV_SANITIZE=ON \
	  -DCMAKE_BUILD_TYPE=RelWithDebInfo
	@$(MAKE) -s -C $(BUILD)-fuzz/tests/fuzz -j $(JOBS)
	scripts/fuzz $(BUILD)-fuzz $(or $(SECONDS),600) $(ONLY)

lint:
	@scripts/need-packages build test mpi lint
	$(call build,$(BUILD)-lint,-DVARINV_TESTS=ON -DVARINV_BENCH=ON -DVARINV_PETSC=ON \
	  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON)
	scripts/lint $(BUILD)-lint

format:
	@scripts/need-packages lint
	scripts/lint --fix $(BUILD)-lint

slides:
	@scripts/need-packages build test
	$(call build,$(BUILD),-DVARINV_TESTS=ON)
	mkdir -p $(BUILD)/slides && cd $(BUILD)/slides && ../tests/slides_table

bench: wheel
	@scripts/need-packages bench
	$(call build,$(BUILD),-DVARINV_BENCH=ON)
	$(call environment,$(BUILD)/venv,bench/requirements.txt)
	$(BUILD)/venv/bin/python bench/run.py $(BUILD) $(ONLY)

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD) $(BUILD)-sanitized $(BUILD)-lint $(BUILD)-fuzz $(BUILD)-wheel $(BUILD)-ccache
