PYTHON ?= python3
BIN := .venv/bin
LENS3 := .venv/transformer-lens-3
# glibc's allocator keeps freed memory and backs it with huge pages, so that new tensors cause few page faults.
MALLOC := glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.top_pad=67108864
PYTEST := OMP_NUM_THREADS=1 GLIBC_TUNABLES=$(MALLOC) $(BIN)/pytest -q
WORKERS := -n 2 --dist worksteal
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python

# uv does not compile bytecode, so Python must cache it on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint pytest pytest-lens-3

demo: .venv/installed
	$(BIN)/circuits discover gpt2 ioi --out out

check: lint
	$(PYTEST) $(WORKERS) -m "not slow and not pretrained and not browser"

# lint and pytest-lens-3 use one core each, and run in turn beside pytest.
test: $(LENS3)/installed
	$(MAKE) -j 2 pytest lint pytest-lens-3

pytest: .venv/installed
	$(PYTEST) $(WORKERS) --durations 20

# This run puts TransformerLens 3.9 ahead of the installed 4.x. Its output is buffered, so the two runs do not interleave.
pytest-lens-3: $(LENS3)/installed
	output=$$(PYTHONPATH=$(LENS3) $(PYTEST) -m transformer_lens 2>&1); status=$$?; printf '\n%s\n' "$$output"; exit $$status

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt uv
	$(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

$(LENS3)/installed: .venv/installed
	$(INSTALL) --no-deps --target $(LENS3) transformer-lens==3.9.0 better-abc==0.0.3
	touch $@
