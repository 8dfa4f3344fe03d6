PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint test-cuda-api test-estimators test-installs

demo: .venv/base-installed
	$(BIN)/gpuad demo

# Two workers share the cores, so idle threads must sleep and not spin.
test: .venv/dev-installed
	OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Checks our calls against the real CuPy and cuML, and compiles our kernels. It needs no GPU, but
# downloads about 4 GB.
test-cuda-api:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet ".[cuml-cuda12]" pytest
	.venv-cuda/bin/pytest -m cuda_packages tests/test_cuda_api.py

# Runs the installed scikit-learn's own tests on our PCA, KernelPCA and OneClassSVM.
test-estimators: .venv/dev-installed
	SKLEARN_RUN_FLOAT32_TESTS=1 $(BIN)/python -m pytest -q -rs -c /dev/null -p no:cacheprovider \
		-p tests.sklearn_plugin --pyargs \
		sklearn.decomposition.tests.test_pca sklearn.decomposition.tests.test_kernel_pca \
		sklearn.svm.tests.test_svm $(ARGS)

# Checks that each install in the docs resolves, and to one CUDA version. It needs PyPI.
test-installs: .venv/dev-installed
	$(BIN)/pytest -m package_index tests/test_installs.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/base-installed
