# demo and test make their own virtual environments. gpu-check uses $(PYTHON) as it is.
PYTHON ?= python3
# The torch to install, for example TORCH='torch --index-url <PyTorch's CPU index>'.
TORCH ?= torch
OUT ?= gpu-results
# These narrow test-compiled: to the tests with a marker, and to some of the other GPUs.
MARKER ?= simulated
OLD_TRITON_TARGETS ?= 80 89 90 100 120 gfx942
CURRENT_TRITON_TARGETS ?= 80 89 90 100 120 gfx942
# And these narrow test-extended, and what test-stand-in gives to ptxsim.
EXTENDED ?= extended
GPU_ONLY ?= gpu_only
# The compilers of test-clang, and the tests that run on each build of test-clang and test-aarch64.
CLANGS ?= clang++
OTHER_BUILDS ?= cpu

BIN := $(CURDIR)/.venv/bin
SOURCES := setup.py CMakeLists.txt pyproject.toml $(shell find csrc -type f) \
	tailrl_kernels/_core/limits.py tailrl_kernels/_core/rounding.py
# One of each release whose launcher the library calls directly.
TRITONS := 3.6.0 3.7.1 3.8.0 3.9.0
OLD_TRITON := $(CURDIR)/.venv/triton-3.6.0
# Test processes share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q
ALL_CORES := -n auto --dist worksteal
# Importing these takes long.
NO_MODELS := $(patsubst %,--ignore python_tests/%,integrations lm test_stored.py)
SIMULATE := TRITON_INTERPRET=0 CUDA_VISIBLE_DEVICES= $(PYTEST) $(ALL_CORES) $(NO_MODELS) \
	--every-kernel -m 'simulated and $(MARKER) and not slow'
ON_TRITON := TAILRL_KERNELS_BACKEND=triton $(BIN)/python
STAND_IN := $(BIN)/python -m tools.stand_in
BUILD_TOOLS := 'setuptools>=64' pybind11 cmake ninja
UV_INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
# Prints what a package needs, but for torch and its GPU libraries. Its name comes on stdin.
BESIDE_OUR_TORCH := $(BIN)/uv pip compile -q --python $(BIN)/python - | grep -Ev '^(torch==|triton|nvidia|cuda)'

# Each release of TRL that is tested, with the packages of its time. The others are those of .venv.
OF_2025 := datasets==4.0.0 peft==0.17.1 accelerate==1.10.1 fsspec==2025.3.0 dill==0.3.8 multiprocess==0.70.16
TRL_0.22.2 := transformers==4.56.2 trl==0.22.2 $(OF_2025)
TRL_0.26.2 := transformers==4.57.3 trl==0.26.2 $(OF_2025)
TRL_0.29.1 := transformers==5.3.0 trl==0.29.1
TRL_1.8.0 := transformers==5.13.0 trl==1.8.0
TRL_1.15.0 := transformers==5.17.0 trl==1.15.0
TRL_newest := transformers trl
TRL_TESTS := $(patsubst %,python_tests/integrations/test_trl_%.py,attach launcher rlcpr)

# $(call build_copy,FOLDER,PYTHON,OPTIONS) copies the project into build/FOLDER, and builds it there.
define build_copy
rm -rf build/$(1) && mkdir -p build/$(1)
tar c --exclude='*.so' tailrl_kernels python_tests bench examples experiments tools pyproject.toml README.md docs \
	| tar x -C build/$(1)
PATH=$(BIN):$$PATH cmake -GNinja -S . -B build/cmake-$(1) -DPython_EXECUTABLE=$(2) $(3) \
	-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
	-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/build/$(1)/tailrl_kernels
$(BIN)/cmake --build build/cmake-$(1)
endef
RELEASE := -DCMAKE_BUILD_TYPE=Release -DTAILRL_WERROR=ON
KERNEL_TESTS := python_tests/ops python_tests/backends/test_runtime.py python_tests/backends/test_float32_kernels.py
ARM := $(CURDIR)/build/arm64-root
FOR_ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CROSSCOMPILING_EMULATOR=env \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS='-idirafter $(ARM)/usr/include' \
	-DPython_INCLUDE_DIR=$(ARM)/usr/include/python3.11

.PHONY: demo test-quick test test-extended test-compiled test-stand-in test-manual test-clang \
	test-aarch64 test-axolotl test-releases lint sanitize wheel rehearse bench gpu-check

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

test-quick: .venv/installed
	$(PYTEST) $(ALL_CORES) $(NO_MODELS) -m 'not (triton or simulated or baseline or heavy or extended or slow)'

test: .venv/installed
	$(PYTEST) $(ALL_CORES) -m 'not (simulated or extended or slow)'

# Then with other releases of Triton, and with the newest and the oldest TRL and transformers.
test-extended: .venv/installed $(TRITONS:%=$(CURDIR)/.venv/triton-%)
	$(PYTEST) $(ALL_CORES) -m '$(EXTENDED) and not (simulated or slow)'
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) $(ALL_CORES) $(NO_MODELS) -m 'triton and smoke and not opcheck'
	for triton in $(TRITONS); do \
		PYTHONPATH=$(CURDIR)/.venv/triton-$$triton $(PYTEST) python_tests/backends/test_launches.py || exit 1; \
	done
	$(MAKE) test-trl-newest TRL_MARKER='not extended' ALSO=python_tests/lm
	$(MAKE) test-trl-0.22.2
	PYTHONPATH=$(CURDIR)/build/trl-0.22.2 $(PYTEST) -m 'not extended' python_tests/lm/test_scores.py

# Only transformers brings its dependencies, since the others' would include torch.
TRL_MARKER ?= trl_range
test-trl-%: .venv/installed
	rm -rf build/trl-$*
	$(UV_INSTALL) --target build/trl-$* $(firstword $(TRL_$*))
	$(UV_INSTALL) --target build/trl-$* --no-deps $(wordlist 2,99,$(TRL_$*))
	PYTHONPATH=$(CURDIR)/build/trl-$* $(PYTEST) $(ALL_CORES) -m '$(TRL_MARKER)' $(TRL_TESTS) $(ALSO)

# The wheel under a release of torch, which takes a few GB.
TORCH_MARKER ?= torch_range
TORCH_TESTS ?= python_tests/dispatch python_tests/backends/test_runtime.py
test-torch-%: .venv/installed
	$(BIN)/uv venv -q --clear --python $(BIN)/python build/torch
	$(BIN)/uv pip install -q --no-cache --python build/torch '$(if $(filter newest,$*),torch,torch==$*.*)' \
		wheelhouse/*.whl pytest pytest-xdist hypothesis setuptools
	cd build/torch && bin/tailrl-kernels
	OMP_WAIT_POLICY=passive build/torch/bin/python -m pytest -q $(ALL_CORES) -m '$(TORCH_MARKER)' \
		$(TORCH_TESTS)
	rm -rf build/torch

test-axolotl: .venv/installed
	rm -rf build/axolotl
	echo axolotl | $(BESIDE_OUR_TORCH) | $(UV_INSTALL) --no-deps --target build/axolotl -r -
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/build/axolotl:$(CURDIR) $(BIN)/python -m python_tests.integrations.axolotl_job
	rm -rf build/axolotl

test-clang: $(CLANGS:%=test-built-by-%)

test-built-by-%: .venv/installed
	$(call build_copy,$*,$(BIN)/python,$(RELEASE) -DCMAKE_CXX_COMPILER=$*)
	cd build/$* && $(PYTEST) $(ALL_CORES) $(KERNEL_TESTS) -m '($(OTHER_BUILDS)) and not slow'

# Cross-compiles, and tests in Debian's Python for arm64 under qemu. It needs root, and Debian's
# g++-aarch64-linux-gnu, qemu-user and mmdebstrap.
test-aarch64: .venv/installed $(ARM)/python
	$(call build_copy,aarch64,$(ARM)/python,$(RELEASE) $(FOR_ARM))
	cd build/aarch64 && $(ARM)/python -m tailrl_kernels && \
		OMP_WAIT_POLICY=passive $(ARM)/python -m pytest -q $(ALL_CORES) $(KERNEL_TESTS) -m '($(OTHER_BUILDS)) and not slow'

$(ARM)/python: | .venv/installed
	rm -rf $(ARM)
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libpython3-dev,libgomp1,libstdc++6 bookworm $(ARM)
	$(UV_INSTALL) --python-platform aarch64-manylinux_2_28 --python-version 3.11 --target $(ARM)/usr/lib/python3/dist-packages \
		torch==2.9.1 numpy packaging scipy pytest pytest-xdist hypothesis
	printf '#!/bin/sh\nPYTHONHOME=$(ARM)/usr exec qemu-aarch64 -L $(ARM) -0 "$$0" $(ARM)/usr/bin/python3.11 "$$@"\n' > $@
	chmod +x $@

# Every release and machine in docs/compatibility.md that CI leaves out.
test-releases: wheel
	$(MAKE) $(patsubst %,test-trl-%,0.26.2 0.29.1 1.8.0 1.15.0) test-axolotl
	$(MAKE) $(patsubst %,test-torch-%,2.6 2.7 2.8 2.9 2.10 2.11) \
		TORCH_MARKER='not (triton or simulated or baseline or extended or slow)' \
		TORCH_TESTS='$(patsubst %,python_tests/%,dispatch ops objectives pipeline test_sampler.py)'
	$(MAKE) test-clang test-aarch64 CLANGS='clang++-14 clang++-19'

# The compiled GPU code under both Tritons: executed by tools/ptxsim, built for other GPUs, counted.
test-compiled: .venv/installed $(OLD_TRITON)
	$(SIMULATE)
	PYTHONPATH=$(OLD_TRITON) $(SIMULATE)
	$(ON_TRITON) -m tools.compile_kernels $(CURRENT_TRITON_TARGETS)
	PYTHONPATH=$(OLD_TRITON) $(ON_TRITON) -m tools.compile_kernels $(OLD_TRITON_TARGETS)
	$(ON_TRITON) -m bench.traffic --check
	PYTHONPATH=$(OLD_TRITON) $(ON_TRITON) -m bench.traffic --check

# The code that only a `cuda` tensor reaches. This needs a CPU build of torch. First all of gpu-check,
# and the models, trainers and ranks, with the CPU kernels' results. Then compiled kernels, in ptxsim.
test-stand-in: .venv/installed
	OMP_WAIT_POLICY=passive PATH=$(BIN):$$PATH $(BIN)/python -m tools.gpu_rehearsal cpu
	CUDA_VISIBLE_DEVICES=0 $(STAND_IN) --kernels cpu env $(PYTEST) $(ALL_CORES) -m 'cuda and not extended'
	$(STAND_IN) env $(PYTEST) $(ALL_CORES) $(NO_MODELS) -m 'gpu_only and $(GPU_ONLY) and not (huge or slow)'
	$(STAND_IN) $(BIN)/python -m tools.main_job

# The recipes' trainers have requirements that clash, so each gets its own, beside our torch.
test-manual: .venv/installed
	$(PYTEST) -m slow
	rm -rf build/deepspeed
	$(UV_INSTALL) --no-deps --target build/deepspeed deepspeed einops hjson py-cpuinfo
	PATH=$(BIN):$$PATH PYTHONPATH=$(CURDIR)/build/deepspeed $(PYTEST) -m slow \
		python_tests/integrations/test_trl_sharded.py
	for trainer in tinker-cookbook openpipe-art ms-swift; do \
		rm -rf build/recipe && printf '%s\ntransformers' $$trainer | $(BESIDE_OUR_TORCH) \
		| $(UV_INSTALL) --no-deps --target build/recipe -r - && \
		PYTHONPATH=build/recipe $(BIN)/python -m python_tests.integrations.recipes $$trainer || exit 1; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(SOURCES)) tools/*/*.cpp
	@# Code that needs AVX must share no symbol with the rest, or the linker may pick its copy.
	nm -C -g --defined-only -A $$(find build/cmake -name '*.o' -path '*/avx*') > build/avx-symbols
	! grep -v -e 'tailrl::avx' -e 'DW.ref.__gxx' -e '__clang_call_terminate' build/avx-symbols

# This build also runs the 512-bit kernels, emulated, on machines that lack AVX-512.
sanitize: .venv/installed
	$(call build_copy,sanitized,$(BIN)/python,-DTAILRL_SANITIZE=ON -DTAILRL_EMULATE_AVX512=ON)
	cd build/sanitized && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) $(ALL_CORES) --capture=sys $(NO_MODELS) -m 'cpu and not (opcheck or slow)'

# Builds the sdist and from it a wheel, which then runs under the oldest torch and the newest.
wheel: .venv/installed
	rm -rf dist wheelhouse
	$(BIN)/python -m build > build/wheel.log 2>&1 || (cat build/wheel.log && false)
	PATH=$(BIN):$$PATH auditwheel repair dist/*.whl
	$(MAKE) test-torch-2.6
	$(MAKE) test-torch-newest

rehearse: .venv/installed
	$(BIN)/python -m experiments pretrained maze grounding localization rlcpr preview --quick
	PATH=$(BIN):$$PATH $(BIN)/python -m tools.gpu_rehearsal ptxsim

bench: .venv/installed $(OLD_TRITON)
	$(BIN)/python -m bench
	$(BIN)/python -m bench.small
	$(BIN)/python -m bench.host
	$(BIN)/python -m bench.memory
	$(BIN)/python -m bench.ranks
	$(BIN)/python -m bench.lm
	$(BIN)/python -m bench.preview
	$(BIN)/python -m bench.logs
	$(BIN)/python -m bench.adapters
	$(ON_TRITON) -m bench.traffic --save
	PYTHONPATH=$(OLD_TRITON) $(ON_TRITON) -m bench.traffic --save

gpu-check:
	$(PYTHON) -m tools.gpu_check --out '$(OUT)'

.venv-demo/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q $(TORCH)
	.venv-demo/bin/pip install -q -e '.[examples]'
	touch $@

.venv/dependencies: python_tests/integrations/requirements.txt python_tests/integrations/trainers.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip $(BUILD_TOOLS)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q triton -r $<
	$(BIN)/pip install -q --no-deps -r python_tests/integrations/trainers.txt
	touch $@

.venv/installed: .venv/dependencies $(SOURCES)
	PATH=$(BIN):$$PATH $(BIN)/pip install -q --no-build-isolation -e '.[dev,examples]'
	touch $@

$(CURDIR)/.venv/triton-%: | .venv/dependencies
	$(BIN)/pip install -q --no-deps --target $@ triton==$*
