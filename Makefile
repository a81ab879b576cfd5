PYTHON ?= python3
BIN := .venv/bin
COMPILED := $(wildcard madr_stream/_core/*.pyx madr_stream/_core/*.pxd)
FLOORS := build/floors
CHECKED := build/checked

.PHONY: demo test test-floors test-checked lint bench clean

demo: .venv/built
	$(BIN)/madr-stream demo

test: .venv/test
	$(BIN)/pytest -q -n auto --maxprocesses 4

# The oldest libraries that pyproject.toml allows. As with pip's isolated builds, the extensions were
# compiled against the newest SciPy.
test-floors: .venv/built $(FLOORS)/installed
	PYTHONPATH="$(CURDIR)" $(FLOORS)/bin/pytest -q -n auto --maxprocesses 4 \
		tests/data tests/estimators tests/passes tests/system tests/model/test_file.py

# A copy of the package, built with bounds checks and GCC's sanitizers. A report ends the process, so pytest
# must not capture it. Python itself frees little at exit, so leaks are not reported. The sanitizer
# holds on to freed memory and takes bus errors for itself, so the tests of those are left out.
test-checked: .venv/test
	rm -rf $(CHECKED) && mkdir -p $(CHECKED)/source
	tar -c --exclude='*.so' madr_stream setup.py pyproject.toml README.md LICENSE | tar -x -C $(CHECKED)/source
	MADR_STREAM_CHECKED=1 $(BIN)/pip install -q --no-deps --target $(CHECKED) $(CHECKED)/source
	cp -r tests $(CHECKED)
	cd $(CHECKED) && PYTHONPATH="$$PWD" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		"$(abspath $(BIN))/pytest" -q --capture=sys \
		-k "not (mapped_pages_are_given_back or keep_the_memory or ten_times_the_budget or handler_of_bus_errors)" \
		tests/solvers tests/features tests/fit tests/data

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

$(FLOORS)/installed: pyproject.toml .ci/floors.py
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) .ci/floors.py > $(FLOORS)/requirements.txt
	$(FLOORS)/bin/pip install -q --prefer-binary -r $(FLOORS)/requirements.txt
	touch $@

# One stamp for each extra. It stands in for .venv/built, so that the extensions compile once.
.venv/test .venv/lint .venv/bench: pyproject.toml setup.py $(COMPILED) | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$(notdir $@)]"
	touch $@ .venv/built
