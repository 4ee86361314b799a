PYTHON ?= python$(shell cat .python-version)
# KServe and MLServer run on no Python after 3.12.
SERVER_PYTHON ?= python3.12
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
DATA ?= ../shared

.PHONY: demo test lint bench extras servers

demo: .venv/.product
	$(BIN)/sparring demo

# One thread each: libraries that spin on a busy core are many times slower.
test: .venv/.test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(TESTS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench extras
	$(BIN)/python -m bench.run $(DATA) $(PARTS)

extras: .venv/.hub .venv/.ray .venv/.tflite

servers: .venv-kserve/.done .venv-mlserver/.done

.venv/.python: .python-version
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.product: .venv/.python pyproject.toml constraints.txt
	$(INSTALL) .
	touch $@

.venv/.test .venv/.bench .venv/.hub .venv/.ray .venv/.tflite: .venv/.%: .venv/.product
	$(INSTALL) ".[$*]"
	touch $@

# The servers' dependencies clash with each other's and with ours.
.venv-%/.done: tests/servers/%.txt
	$(SERVER_PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip install --quiet --requirement $<
	touch $@
