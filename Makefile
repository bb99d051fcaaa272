# Each target but gpu-check makes the virtual environment that it needs.
PYTHON ?= python3
PYTEST_ARGS ?= -n 4 --dist loadgroup
PROTO := proto/mfu_agent/wire/v1/telemetry.proto
# The tests start thousands of interpreters, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint bench gpu-check stubs check-protocol

demo: .venv-demo/installed
	.venv-demo/bin/mfu-agent demo $(ARGS)

test: .venv/installed .cache/oldest/installed
	.venv/bin/python -m pytest $(PYTEST_ARGS)

test-slow: .venv/installed .cache/ray/installed .cache/trl/installed .cache/wandb/installed
test-slow: .cache/oldest/installed .cache/python3.10/bin/python .cache/python3.13/bin/python
test-slow: .cache/firefox/bin/geckodriver .cache/openmpi/lib/libmpi.so
	.ci/install-slurm
	.venv/bin/python -m pytest -m slow

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

bench: .venv/installed
	.venv/bin/python -m benchmarks $(ARGS)

# It uses this machine's own Python, which has its torch, and installs nothing.
gpu-check:
	$(PYTHON) -m gpu_check $(ARGS)

stubs: .cache/protoc/installed
	.cache/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. $(PROTO)

# released.binpb is the protocol as last released. Record it again when a release adds fields:
#   buf build proto --exclude-source-info -o proto/released.binpb
check-protocol: export PATH := $(CURDIR)/.cache/programs/bin:$(PATH)
check-protocol: .cache/protoc/installed
	cd proto && buf lint && buf breaking --against released.binpb
	rm -rf .cache/stubs && mkdir .cache/stubs
	.cache/protoc/bin/python -m grpc_tools.protoc -Iproto \
		--python_out=.cache/stubs --pyi_out=.cache/stubs $(PROTO)
	diff -r -x __init__.py -x __pycache__ .cache/stubs/mfu_agent/wire/v1 mfu_agent/wire/v1

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# An editable install has its own copy of the hook.
.venv/installed: pyproject.toml mfu_agent/launch/startup/_mfu_agent_hook.py
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile torch==2.13.0
	.venv/bin/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# Ray stays out of .venv, which CI builds. Before changing its version, see RAY_ENV in
# tests/launchers/test_ray.py.
.cache/ray/installed: | .venv/installed
	.venv/bin/python -m pip install --quiet --upgrade --target .cache/ray 'ray[train]==2.61.0'
	touch $@

# For tests/integrations/jobs/post_training.py, which takes torch and transformers from .venv.
.cache/trl/installed: | .venv/installed
	.venv/bin/python -m pip install --quiet --upgrade --target .cache/trl 'datasets==5.2.0'
	.venv/bin/python -m pip install --quiet --upgrade --target .cache/trl --no-deps 'trl==1.20.0'
	touch $@

.cache/wandb/installed: | .venv/installed
	.venv/bin/python -m pip install --quiet --upgrade --target .cache/wandb 'wandb==0.32.0'
	touch $@

# The oldest libraries that are supported, on conda-forge's Python, which has no os.memfd_create.
.cache/oldest/installed: pyproject.toml
	rm -rf .cache/oldest
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/oldest --channel conda-forge \
		python=3.11 pip pytorch-cpu=2.6
	.cache/oldest/bin/python -m pip install --quiet --no-compile --editable . \
		transformers==4.47.0 accelerate==1.2.0 lightning==2.5.0
	touch $@

.cache/firefox/bin/geckodriver:
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/firefox --channel conda-forge \
		firefox geckodriver

.cache/openmpi/lib/libmpi.so:
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/openmpi --channel conda-forge openmpi

# The oldest and the newest Python that the wheel is installed on.
.cache/python%/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/python$* --channel conda-forge python=$*

# Stubs from this release load on protobuf 4.24 to 7. Newer ones refuse older runtimes.
# It has wheels for Python 3.12 and earlier.
.cache/protoc/installed:
	$(PYTHON) -m venv .cache/protoc
	.cache/protoc/bin/pip install --quiet grpcio-tools==1.62.3 setuptools
	touch $@
