PYTHON ?= python3
BIN := .venv/bin
COMPILED := $(wildcard madr_stream/_core/*.pyx madr_stream/_core/*.pxd)

.PHONY: demo test lint bench clean

demo: .venv/built
	$(BIN)/madr-stream demo

test: .venv/test
	$(BIN)/pytest -q

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/cython-lint $(COMPILED)
	$(BIN)/mypy

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv build *.egg-info madr_stream/_core/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml setup.py $(COMPILED) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# One stamp for each extra. It stands in for .venv/built, so that the extensions compile once.
.venv/test .venv/lint .venv/bench: pyproject.toml setup.py $(COMPILED) | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$(notdir $@)]"
	touch $@ .venv/built
