# demo and test make their own virtual environments. gpu-check uses $(PYTHON) as it is.
PYTHON ?= python3
# The torch to install, for example TORCH='torch --index-url <PyTorch's CPU index>'.
TORCH ?= torch
OUT ?= gpu-results
# Narrows test-old-triton, for example to -m smoke.
OLD_TRITON_TESTS ?=
OLD_TRITON_TARGETS ?= 80 90 100 gfx942
CURRENT_TRITON_TARGETS ?= 80 90 100 gfx942

BIN := $(CURDIR)/.venv/bin
SOURCES := setup.py CMakeLists.txt pyproject.toml $(wildcard csrc/*.* csrc/simd/*)
OLD_TRITON := $(CURDIR)/.venv/triton-3.6.0
# Test processes share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q
ALL_CORES := -n auto --dist worksteal
# These start processes, trace or train, so test-quick leaves them to `test`.
NOT_QUICK := integrations $(patsubst %,test_%.py,coverage distributed examples gpu_check internals \
	launches ops runtime transforms)
# The compiled GPU code, executed by tools/ptxsim.
SIMULATE := TRITON_INTERPRET=0 CUDA_VISIBLE_DEVICES= $(PYTEST) $(ALL_CORES) --every-kernel -k ptxsim \
	--ignore python_tests/integrations
ON_TRITON := TAILRL_KERNELS_BACKEND=triton $(BIN)/python
TRACING_TESTS := python_tests/test_ops.py python_tests/test_transforms.py \
	-k 'new_value_each_step or export_with_labels'
BUILD_TOOLS := 'setuptools>=64' pybind11 cmake ninja

.PHONY: demo test gpu-check bench test-slow lint test-old-triton compile-kernels sanitize \
	test-wheel rehearse-gpu-check test-compiled check-traffic save-traffic main-job \
	test-every-kernel test-new-transformers test-torch-range manylinux-wheel rehearse-experiments \
	test-recipes test-quick test-extended

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

test: .venv/installed
	$(PYTEST) $(ALL_CORES) -k 'not ptxsim' -m 'not extended and not slow'

test-quick: .venv/installed
	$(PYTEST) $(ALL_CORES) -k 'not triton and not ptxsim and not cpu_baseline' \
		-m 'not extended and not slow' $(NOT_QUICK:%=--ignore python_tests/%)

test-extended: .venv/installed
	$(PYTEST) $(ALL_CORES) -k 'not ptxsim' -m 'extended and not slow'

gpu-check:
	$(PYTHON) -m tools.gpu_check --out '$(OUT)'

bench: .venv/installed
	$(BIN)/python -m bench
	$(BIN)/python -m bench.host
	$(BIN)/python -m bench.memory
	$(BIN)/python -m bench.ranks
	$(BIN)/python -m bench.lm
	$(BIN)/python -m bench.preview

test-slow: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*.* csrc/simd/* tools/*/*.cpp
	@# Code that needs AVX must share no symbol with the rest, or the linker may pick its copy.
	nm -C -g --defined-only -A $$(find build/cmake -name '*.o' -path '*/avx*') > build/avx-symbols
	! grep -v -e 'tailrl::avx' -e 'DW.ref.__gxx' -e '__clang_call_terminate' build/avx-symbols

# The oldest Triton that torch 2.11 brings. `test` has the one that pip chose.
test-old-triton: .venv/installed $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) $(ALL_CORES) $(OLD_TRITON_TESTS) -k 'triton and not test_ops' \
		--ignore python_tests/integrations

# verl holds `test` to an older transformers than TRL's users get.
test-new-transformers: .venv/installed
	rm -rf build/transformers
	$(BIN)/uv pip install -q --python $(BIN)/python --target build/transformers transformers
	PYTHONPATH=$(CURDIR)/build/transformers $(PYTEST) $(ALL_CORES) -k 'not real and not near_miss' \
		python_tests/integrations/test_lm*.py python_tests/integrations/test_trl_rlcpr.py

# These trainers' requirements clash, so each gets its own, beside the torch that is installed.
test-recipes: .venv/installed
	for trainer in tinker-cookbook openpipe-art ms-swift; do \
		rm -rf build/recipe && printf '%s\ntransformers' $$trainer | $(BIN)/uv pip compile -q --python $(BIN)/python - \
		| grep -Ev '^(torch==|triton|nvidia|cuda)' \
		| $(BIN)/uv pip install -q --python $(BIN)/python --no-deps --target build/recipe -r - && \
		PYTHONPATH=build/recipe $(BIN)/python -m python_tests.integrations.recipes $$trainer || exit 1; \
	done

test-every-kernel: .venv/installed $(OLD_TRITON)
	$(SIMULATE) -m compiled
	PYTHONPATH=$(OLD_TRITON) $(SIMULATE) -m compiled

test-compiled: .venv/installed $(OLD_TRITON)
	$(SIMULATE)
	PYTHONPATH=$(OLD_TRITON) $(SIMULATE)

compile-kernels: .venv/installed $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(ON_TRITON) -m tools.compile_kernels $(OLD_TRITON_TARGETS)
	$(ON_TRITON) -m tools.compile_kernels $(CURRENT_TRITON_TARGETS)

check-traffic save-traffic: %-traffic: .venv/installed $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(ON_TRITON) -m bench.traffic --$*
	$(ON_TRITON) -m bench.traffic --$*

main-job: .venv/installed
	$(ON_TRITON) -m tools.main_job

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
		$(PYTEST) $(ALL_CORES) --capture=sys -k 'cpu_ and not test_ops' \
		--ignore python_tests/integrations

# Builds the sdist, a wheel from it, and runs that wheel away from the sources.
test-wheel: .venv/installed
	rm -rf dist build/wheel
	$(BIN)/python -m build > build/wheel.log 2>&1 || (cat build/wheel.log && false)
	$(BIN)/pip install -q --no-deps --target build/wheel dist/*.whl
	cd build/wheel && $(BIN)/python -m tailrl_kernels

# The same wheel under the oldest torch that is claimed, and under the newest. Each is a few GB.
# Tracing is where releases differ most, so some of its tests run too.
test-torch-range: test-wheel
	for torch in 'torch==2.11.*' torch; do \
		$(BIN)/uv venv -q --clear --python $(BIN)/python build/torch && \
		$(BIN)/uv pip install -q --no-cache --python build/torch "$$torch" dist/*.whl pytest hypothesis && \
		(cd build/torch && bin/python -m tailrl_kernels) && \
		build/torch/bin/python -m pytest -q $(TRACING_TESTS) || exit 1; \
	done
	rm -rf build/torch

# torch's OpenMP runtime is left out of the wheel, so that the two share one pool of threads.
manylinux-wheel: test-wheel
	$(BIN)/pip install -q auditwheel patchelf
	rm -rf wheelhouse build/manylinux
	PATH=$(BIN):$$PATH auditwheel repair --exclude libgomp.so.1 dist/*.whl
	$(BIN)/pip install -q --no-deps --target build/manylinux wheelhouse/*.whl
	cd build/manylinux && $(BIN)/python -m tailrl_kernels
	cd build/manylinux && $(BIN)/python - < $(CURDIR)/tools/check_openmp.py

rehearse-gpu-check: .venv/installed
	PATH=$(BIN):$$PATH $(BIN)/python -m tools.gpu_check --device cpu --out build/gpu-rehearsal

rehearse-experiments: .venv/installed
	$(BIN)/python -m experiments maze shortcut grounding rlcpr --quick
	$(BIN)/python -m examples.compare_estimators --quick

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

$(OLD_TRITON): | .venv/dependencies
	$(BIN)/pip install -q --no-deps --target $@ triton==3.6.0
