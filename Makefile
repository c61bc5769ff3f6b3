PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready
# The files run in the order that tests/conftest.py gives them.
IN_PARALLEL := --numprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-versions test-oldest test-newest lint bench docs example

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/commbench allreduce --sizes 1M..16M --label demo
	$(BIN)/commbench ddp-step --model 60m --chunks 0,4M,default,256M --iters 6 --label demo $(DEMO_LINK)
	$(BIN)/commbench plot results/

# The emulated link needs Linux. It also needs Gloo, which is not the default beside several GPUs.
DEMO_LINK := $(if $(filter Linux,$(shell uname -s)),--device cpu --link 2.5gbit)

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile anew.
test: $(READY)
	$(BIN)/python -m compileall -q commbench
	$(BIN)/pytest $(IN_PARALLEL)

# The tests on the oldest and on the newest releases that pyproject.toml allows. Each takes PyPI's
# torch, which is several GB. The optional extras are left out of the oldest, so their tests skip.
test-versions: test-oldest test-newest

test-oldest: EXTRAS := test
test-newest: EXTRAS := test,hf,jax,mpi
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/$*
	$(BIN)/uv pip install --quiet --python .venv/$* --compile-bytecode --resolution $(RESOLUTION) \
		--editable ".[$(EXTRAS)]"
	.venv/$*/bin/pytest $(IN_PARALLEL)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Intel's MPI and its benchmarks, kept apart so that they do not take the place of the system's.
.venv/intel-mpi: | $(READY)
	$(BIN)/pip install --quiet --ignore-installed --prefix $@ impi-rt

# HolisticTraceAnalysis, which reading traces is compared with. It needs older libraries.
.venv/hta: | $(READY)
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet HolisticTraceAnalysis==0.5.0 "pandas<3"

bench: $(READY) $(if $(TRACES),.venv/hta) $(if $(filter x86_64,$(shell uname -m)),.venv/intel-mpi)
	$(BIN)/python -m compileall -q commbench
	$(BIN)/python bench/targets.py $(PARTS)

docs: $(READY)
	$(BIN)/python docs/keys.py

# Redraws the docs' figures from the runs kept in results/example.
example: $(READY)
	$(BIN)/commbench plot results/example
	cp results/example/plots/overlap.png docs/overlap.png
	cp results/example/plots/timeline.png docs/timeline.png
	$(BIN)/commbench plot results/example/chunking-60m
	cp results/example/chunking-60m/plots/chunk-size.png docs/chunking-60m.png
	$(BIN)/commbench plot results/example/compute-ratio
	cp results/example/compute-ratio/plots/batch.png docs/compute-ratio.png
	$(BIN)/commbench plot results/example/ring
	cp results/example/ring/plots/message-size.png docs/ring.png
	$(BIN)/commbench plot results/example/strategies
	cp results/example/strategies/plots/strategies.png docs/strategies.png
	cp results/example/strategies/plots/timeline-2.png docs/pipeline.png
