PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLUSTER ?= cluster.yaml
ARGS ?= --num-workers 2
RUNS ?= runs
# gpu-check installs nothing, so that it tests the torch that the machine has.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
OLDEST_RAY := 2.55.0
OLDEST_RAY_DIR := $(abspath $(VENV))/ray-$(OLDEST_RAY)
# The first list covers Ray's private names, and the second its published ones.
OLDEST_RAY_TESTS := tests/launch/test_compat.py \
	tests/sweeps/test_on_ray.py::test_fit_reports_pauses_and_forks_in_a_tuner_of_the_users \
	tests/launch/test_ray.py::test_growing_and_draining_lose_no_step \
	tests/launch/test_ray_workers.py::test_a_job_that_lives_on_keeps_no_resources \
	tests/launch/test_local.py::test_a_local_ray_is_closed_to_others_and_leaves_the_users_token_alone \
	tests/launch/test_local.py::test_a_local_run_stays_on_loopback_and_sigterm_ends_all_of_it
OLDEST_RAY_MORE := \
	tests/inference/test_workers.py::test_a_pool_outlives_its_pipeline_but_not_a_task_that_kills_each_worker \
	tests/sweeps/test_on_ray.py::test_a_sweep_from_python_goes_on_after_trials_that_fail \
	tests/launch/test_ray_workers.py::test_a_crash_is_reported_with_its_signal_and_last_words
# Without bytecode, every process of the tests would compile what it imports again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --durations 15
# Test processes. Each takes whole files, so that a file's shared runs are trained once.
JOBS ?= 2
IN_PARALLEL := --numprocesses $(JOBS) --dist loadfile

.PHONY: train test test-slow test-gpu test-slow-and-gpu gpu-check test-ray test-oldest-ray test-cluster lint docs bench chaos up dashboard submit tensorboard down

train: $(VENV)/.has-tested
	$(BIN)/python -m ray_ddp.train $(ARGS)

test: $(VENV)/.has-dev
	$(PYTEST) $(IN_PARALLEL) -m "not slow and not ray and not cluster and not gpu"

test-slow: $(VENV)/.has-dev
	$(PYTEST) $(IN_PARALLEL) -m slow

test-gpu: $(VENV)/.has-dev
	$(PYTEST) $(IN_PARALLEL) -m gpu

test-slow-and-gpu: $(VENV)/.has-dev
	$(PYTEST) $(IN_PARALLEL) -m "slow or gpu"

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(if $(ONLY),--only "$(ONLY)")

test-ray: $(VENV)/.has-dev
	$(PYTEST) -m ray $(RAY_TESTS)

test-oldest-ray: $(VENV)/.has-dev $(OLDEST_RAY_DIR)
	OLDEST_RAY=$(OLDEST_RAY) PYTHONPATH=$(OLDEST_RAY_DIR) $(PYTEST) $(OLDEST_RAY_TESTS) $(OLDEST_RAY_MORE)

test-cluster: $(VENV)/.has-dev
	$(PYTEST) -m cluster -s $(if $(ONLY),-k "$(ONLY)")

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/python docs/generate.py

bench: $(VENV)/.has-dev $(VENV)/.has-bench
	$(BIN)/python -m benchmarks --data "$(DATA)" $(BENCH_ARGS)

chaos: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks chaos $(CHAOS_ARGS)

up: $(VENV)/.has-tested
	$(BIN)/ray up --disable-usage-stats --no-config-cache $(CLUSTER)

dashboard: $(VENV)/.has-tested
	$(BIN)/ray dashboard $(CLUSTER)

submit: $(VENV)/.has-tested
	PYTHONUNBUFFERED=1 $(BIN)/ray job submit --address http://localhost:8265 --working-dir . \
		-- python -m ray_ddp.train $(ARGS)

tensorboard: $(VENV)/.has-tested
	$(BIN)/tensorboard --logdir "$(RUNS)"

down: $(VENV)/.has-tested
	$(BIN)/ray down $(CLUSTER)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Ahead of the environment's own Ray on the path, which saves a second copy of torch.
$(OLDEST_RAY_DIR): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ ray==$(OLDEST_RAY)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[tested,$*]"
	touch $@
