# The lab's ordinary users must be able to run it, so not a Python under a home directory.
PYTHON ?= /usr/bin/python3
VENV ?= .venv
DIST ?= dist
# More than the cores, since a test in the lab spends much of its time waiting for Slurm.
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 4 ? 3 * n : 12)))
BIN := $(VENV)/bin
PACKAGES := acl bindfs busybox-static cron docker-registry e2fsprogs iproute2 isal man-db munge procps python3-venv \
	openssh-server prometheus rpm shellcheck skopeo slurm-client slurmctld slurmd squashfs-tools systemd xfsprogs

.PHONY: test test-vm lint demo bench soak packages setup

# Without bytecode, each worker would compile pytest's plugins for itself.
test: lint
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses=$(WORKERS) $(TESTS)

test-vm: setup
	@tests/install-packages kmod mmdebstrap qemu-system-x86
	$(BIN)/pytest $(or $(TESTS),tests/vm)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: setup
	PYTHONPATH=tests $(BIN)/python -m demo

bench: setup
	PYTHONPATH=tests $(BIN)/python -m bench $(ONLY)

soak: setup
	PYTHONPATH=tests $(BIN)/python -m soak $(JOBS)

packages:
	@tests/install-packages python3-venv rpm
	PYTHON=$(PYTHON) deploy/packages/build $(DIST)

setup:
	@tests/install-packages $(PACKAGES)
	@$(MAKE) --silent $(VENV)/installed $(if $(shell command -v micromamba),$(VENV)/squashfuse)

# Debian 12's is too old for lazy images. Without this one, their tests skip.
$(VENV)/squashfuse: | $(VENV)/installed
	-micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge squashfuse

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev,ansible]'
	touch $@
