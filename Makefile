# Each target installs what it needs on Debian. Labs need root, so they run under sudo.

PYTHON ?= python3
APT ?= scripts/apt-ensure
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

BASE_PACKAGES := ca-certificates git openssh-client
# prometheus is for its promtool.
CHECK_PACKAGES := curl debian-archive-keyring docker-registry gpg gpg-agent openssl procps \
	nginx-light prometheus shellcheck skopeo squashfs-tools-ng xz-utils zstd
LAB_PACKAGES := apt-utils debian-archive-keyring e2fsprogs iproute2 mmdebstrap qemu-system-x86 \
	squashfs-tools-ng systemd-container xfsprogs zstd
TEST_PACKAGES := $(CHECK_PACKAGES) $(LAB_PACKAGES) buildah busybox-static chromium kmod nftables \
	socat
FULL_PACKAGES := podman uidmap
BENCH_PACKAGES := rsync

KEPT := FLEETSPEC_CONDA_CHANNEL,FLEETSPEC_DEBIAN_MIRROR,FLEETSPEC_LAB_FIRECRACKER
KEPT := $(KEPT),FLEETSPEC_TEST_FRAMEWORKS,FLEETSPEC_TEST_LAB,FLEETSPEC_TEST_STORES
KEPT := $(KEPT),FLEETSPEC_TEST_TOOLS
KEPT := $(KEPT),PIP_INDEX_URL,http_proxy,https_proxy,no_proxy
# Root leaves no files in the checkout that its owner could not remove.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=$(KEPT) \
	env PYTHONDONTWRITEBYTECODE=1 HYPOTHESIS_STORAGE_DIRECTORY=/root/.cache/hypothesis)
QUICK_TESTS := tests/sim/test_faults.py tests/sim/test_races.py \
	tests/sim/test_simulator.py::test_the_quick_share_of_schedules_breaks_no_rule \
	$(addprefix tests/unit/,contract engine placement planning policy review rollout)
TOGETHER = $(MAKE) --jobs=2 --output-sync=line

BENCHMARKS := $(filter-out _%,$(basename $(notdir $(wildcard benchmarks/*.py))))

export PATH := $(PATH):/usr/sbin:/sbin
MAKEFLAGS += --no-print-directory
.PHONY: help demo check test test-full bench lint quick bytecode check-tools lab-tools test-tools \
	store-servers framework-envs operator-tools

help:
	@echo "make demo           start a lab, apply it, and watch an agent sleep and wake"
	@echo "make demo STAY=1    the same, and then show the console until Ctrl-C"
	@echo "make check          lint, types, and the quickest tests (about a minute)"
	@echo "make test           the tests that need no lab, and each of a host's operations once on a lab"
	@echo "make test-full      the same, with every lab test"
	@echo "make bench NAME=x   run benchmarks/x.py with ARGS; its last line is JSON"

demo: bytecode lab-tools
	@$(AS_ROOT) env STAY=$(STAY) $(BIN)/python scripts/demo.py

check:
	@$(TOGETHER) bytecode check-tools
	@$(TOGETHER) lint quick

test test-full:
	@$(if $(filter test-full,$@),$(APT) $(FULL_PACKAGES))
	@AS_ROOT="$(AS_ROOT)" scripts/test-stages $(if $(filter test-full,$@),--full)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: .venv/installed
	$(BIN)/pytest -q $(QUICK_TESTS) -n 2 --dist loadfile

# Root may not write it, and without it each of the tests' commands would compile the package.
bytecode: .venv/installed
	@$(BIN)/python -m compileall -q src

ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifeq ($(filter $(NAME),$(BENCHMARKS)),)
$(error NAME=$(NAME) is no benchmark; run `make bench NAME=x` with one of: $(sort $(BENCHMARKS)))
endif
endif

bench: bytecode lab-tools $(if $(filter apply,$(NAME)),.venv/bench-installed) \
		$(if $(filter failover groups recovery,$(NAME)),store-servers) \
		$(if $(filter ingress release soak,$(NAME)),test-tools)
	@$(AS_ROOT) $(BIN)/python -m benchmarks.$(NAME) $(ARGS)

store-servers framework-envs operator-tools: .venv/installed
	@$(AS_ROOT) scripts/$@ > /dev/null

check-tools:
	@$(APT) $(CHECK_PACKAGES)

lab-tools:
	@$(APT) $(LAB_PACKAGES)

test-tools:
	@$(APT) $(TEST_PACKAGES)

.venv/installed: requirements/dev.txt pyproject.toml
	@$(APT) $(BASE_PACKAGES)
	@$(PYTHON) -c 'import ensurepip' 2> /dev/null || $(APT) python3-venv
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"fleetspec needs Python 3.11 or later; name one with PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --require-hashes --requirement requirements/dev.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	@touch $@

.venv/bench-installed: requirements/bench.txt .venv/installed
	@$(APT) $(BENCH_PACKAGES)
	$(PIP) --require-hashes --requirement requirements/bench.txt
	@touch $@
