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

.PHONY: demo test-quick test test-extended test-compiled test-stand-in test-manual lint sanitize \
	wheel rehearse bench gpu-check

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

test-quick: .venv/installed
	$(PYTEST) $(ALL_CORES) $(NO_MODELS) -m 'not (triton or simulated or baseline or heavy or extended or slow)'

test: .venv/installed
	$(PYTEST) $(ALL_CORES) -m 'not (simulated or extended or slow)'

# Then with other releases of Triton, and with the newest and the oldest transformers.
test-extended: .venv/installed $(TRITONS:%=$(CURDIR)/.venv/triton-%)
	$(PYTEST) $(ALL_CORES) -m '$(EXTENDED) and not (simulated or slow)'
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) $(ALL_CORES) $(NO_MODELS) -m 'triton and smoke and not opcheck'
	for triton in $(TRITONS); do \
		PYTHONPATH=$(CURDIR)/.venv/triton-$$triton $(PYTEST) python_tests/backends/test_launches.py || exit 1; \
	done
	rm -rf build/transformers build/old-transformers
	$(BIN)/uv pip install -q --python $(BIN)/python --target build/transformers transformers
	PYTHONPATH=$(CURDIR)/build/transformers $(PYTEST) $(ALL_CORES) -m 'not extended' \
		python_tests/lm python_tests/integrations/test_trl_rlcpr.py
	$(BIN)/uv pip install -q --python $(BIN)/python --target build/old-transformers transformers==4.56.2
	PYTHONPATH=$(CURDIR)/build/old-transformers $(PYTEST) -m 'not extended' python_tests/lm/test_scores.py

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
	$(BIN)/uv pip install -q --python $(BIN)/python --no-deps --target build/deepspeed \
		deepspeed einops hjson py-cpuinfo
	PATH=$(BIN):$$PATH PYTHONPATH=$(CURDIR)/build/deepspeed $(PYTEST) -m slow \
		python_tests/integrations/test_trl_sharded.py
	for trainer in tinker-cookbook openpipe-art ms-swift; do \
		rm -rf build/recipe && printf '%s\ntransformers' $$trainer | $(BIN)/uv pip compile -q --python $(BIN)/python - \
		| grep -Ev '^(torch==|triton|nvidia|cuda)' \
		| $(BIN)/uv pip install -q --python $(BIN)/python --no-deps --target build/recipe -r - && \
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
	rm -rf build/sanitized && mkdir -p build/sanitized
	tar c --exclude='*.so' tailrl_kernels python_tests bench examples experiments tools pyproject.toml README.md docs \
		| tar x -C build/sanitized
	PATH=$(BIN):$$PATH cmake -GNinja -S . -B build/cmake-sanitized -DTAILRL_SANITIZE=ON \
		-DTAILRL_EMULATE_AVX512=ON -DPython_EXECUTABLE=$(BIN)/python \
		-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/build/sanitized/tailrl_kernels
	$(BIN)/cmake --build build/cmake-sanitized
	cd build/sanitized && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) $(ALL_CORES) --capture=sys $(NO_MODELS) -m 'cpu and not (opcheck or slow)'

# Builds the sdist, and from it a wheel without torch's OpenMP runtime, so that the two share one pool
# of threads. It then runs under the oldest torch that is claimed and the newest, a few GB each.
wheel: .venv/installed
	rm -rf dist wheelhouse
	$(BIN)/python -m build > build/wheel.log 2>&1 || (cat build/wheel.log && false)
	PATH=$(BIN):$$PATH auditwheel repair --exclude libgomp.so.1 dist/*.whl
	for torch in 'torch==2.11.*' torch; do \
		$(BIN)/uv venv -q --clear --python $(BIN)/python build/torch && \
		$(BIN)/uv pip install -q --no-cache --python build/torch "$$torch" wheelhouse/*.whl pytest hypothesis && \
		(cd build/torch && bin/tailrl-kernels && bin/python - < $(CURDIR)/tools/check_openmp.py) && \
		build/torch/bin/python -m pytest -q -m torch_range python_tests/dispatch || exit 1; \
	done
	rm -rf build/torch

rehearse: .venv/installed
	$(BIN)/python -m experiments pretrained maze grounding localization rlcpr preview --quick
	PATH=$(BIN):$$PATH $(BIN)/python -m tools.gpu_rehearsal ptxsim

bench: .venv/installed $(OLD_TRITON)
	$(BIN)/python -m bench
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
