# Each target installs what it needs, and uses sudo where it must.

export PATH := $(PATH):$(CURDIR)/target/tools/bin:$(CURDIR)/target/registry/usr/bin:$(CURDIR)/target/prometheus/usr/bin
export PATH := $(PATH):$(CURDIR)/target/haproxy/usr/sbin:$(CURDIR)/target/nomad/bin:$(CURDIR)/target/grpcurl/bin
export PATH := $(PATH):$(CURDIR)/target/sshd/usr/sbin:$(CURDIR)/target/buildah/bin
export PATH := $(HOME)/.cargo/bin:$(PATH)

# Only the tests whose names contain this text are run.
ONLY ?=
# The jail tests whose names contain one of these are not run again in the test host.
HOST_SKIP ?=
# K/N runs only the Kth of N shares of the jail tests in the test host.
HOST_SHARE ?= 1/1
# If this is set, test-compat runs only the parts that CI runs.
QUICK ?=
CARGO_AS_ROOT = cargo --config 'target."cfg(all())".runner = "$(CURDIR)/scripts/as-root"'
# Two tests run on each CPU, because tests spend much of their time waiting for timeouts.
THREADS = --test-threads=$(shell echo $$((2 * $$(nproc))))
PYTEST = target/python/venv/bin/python -B -m pytest -c sdk/python/pyproject.toml
WITH_SDK = scripts/as-root env PYTHONPATH=sdk/python/tests:sdk/python/src
E2B_PYTHON = scripts/as-root env PYTHONPATH=tests/e2b:sdk/python/tests:sdk/python/src target/e2b/python/bin/python -B
on_path = $(shell PATH="$(PATH)" command -v $(1))
# The programs that tests need and that this machine had no way to install. Those tests are skipped.
MISSING = $(strip $(shell test -d /usr/lib/chromium || echo chromium) $(foreach name,buildah grpcurl nomad,$(if $(call on_path,$(name)),,$(name))) \
	$(shell test -e target/python/harbor/installed || echo harbor; test -x target/e2b/node/bin/node || echo node))
HAS_FIRECRACKER = $(call on_path,firecracker)
NO_GRPCURL = $(filter grpcurl,$(MISSING))
NOT_RUN_buildah = the comparison with buildah, because neither buildah nor micromamba to fetch it is on PATH
NOT_RUN_chromium = the test of headless Chromium, because Debian's package chromium is not installed
NOT_RUN_grpcurl = the test of the grpcurl example, because neither grpcurl nor micromamba to fetch it is on PATH
NOT_RUN_harbor = the checks of the Harbor environment, because this machine has neither Python 3.12 nor micromamba to fetch it
NOT_RUN_node = the conformance suite of MCP and the tests of the JavaScript SDK of E2B, because neither Node 22.19 nor micromamba to fetch it is on PATH
NOT_RUN_nomad = the fleet tests, because neither nomad nor micromamba to fetch it is on PATH
report_missing = $(foreach name,$(filter $(1),$(MISSING)),echo "Not run: $(NOT_RUN_$(name)).";) true
NEEDS = needs-build needs-images needs-test needs-sdks needs-python needs-wheel needs-deploy needs-test-host needs-dist \
	needs-harbor needs-e2b needs-mcp needs-compat needs-bench needs-fuzz needs-lint needs-firecracker
NATIVE_SUITES = test-unit test-contract test-corpus test-dockerfiles test-load test-mcp-sdks test-sdk test-harbor \
	test-mcp test-e2b test-deploy test-scripts

.PHONY: measure-filters run build microvm deb wheel dist update-sdk test test-all require-test-tools test-compat test-package test-host \
	test-microvm test-arm64 test-sdk-microvm soak bench bench-microvm fuzz lint $(NATIVE_SUITES) $(NEEDS)
.NOTPARALLEL:

run: needs-build
	cargo build --locked --release --package sandboxd
	scripts/as-root target/release/sandboxd run -- sh -c 'echo "Hello from $$(whoami) in Run $$(hostname)"'

build: needs-build
	cargo build --locked --workspace --bins --tests

microvm: needs-images
	scripts/as-root scripts/set-up-microvms

deb: needs-build
	cargo build --locked --release --package sandboxd
	deploy/make-deb target/release/sandboxd target/deb

# This builds the sdist, and then the wheel from the sdist.
wheel: needs-wheel
	@diff --recursive --brief proto/sandboxd/v1 sdk/python/proto/sandboxd/v1 || { echo "Run \`make update-sdk\`." >&2; exit 1; }
	rm -rf target/python/dist
	/usr/bin/python3 -m build --outdir target/python/dist sdk/python >/dev/null

# The Python package has its own copy of these files, so that its folder can be built alone.
update-sdk:
	rm -rf sdk/python/proto
	mkdir -p sdk/python/proto/sandboxd
	cp --recursive proto/sandboxd/v1 sdk/python/proto/sandboxd
	cp LICENSE sdk/python

dist: needs-dist wheel
	scripts/build-portable
	rm -rf target/dist
	deploy/make-dist target/portable/release/sandboxd target/python/dist target/dist

test: $(NATIVE_SUITES)
	@echo "Not run: the comparison with runc, the package under systemd, the base image, the test host and microVMs. \`make test-all\` adds them."
	@$(call report_missing,%)

test-all: $(NATIVE_SUITES) test-compat test-package test-host $(if $(HAS_FIRECRACKER),test-microvm)
	@$(call report_missing,%)
	@$(if $(HOST_SKIP),echo "Not run again in the test host: $(HOST_SKIP)",true)
	@$(if $(HAS_FIRECRACKER),true,echo "Not run: the microVM suite, because Firecracker is not installed. \`make microvm\` installs it.")

# This fails if `make test` would skip a test because a program is missing.
require-test-tools: needs-test needs-deploy needs-harbor needs-e2b
	@$(if $(MISSING),echo "Tests need these programs: $(MISSING)" >&2; exit 1,true)

test-unit: needs-test
	cargo test --locked --workspace --lib --bins --test offline -- $(ONLY)

test-scripts: needs-python wheel build
	$(PYTEST) tests/scripts -k '$(ONLY)'

test-contract: needs-test build
	$(CARGO_AS_ROOT) test --locked --workspace --test contract -- $(THREADS) --include-ignored --skip the_base_image \
		$(patsubst %,--skip %,$(filter chromium grpcurl,$(MISSING))) $(ONLY)
	@$(call report_missing,chromium grpcurl)

test-corpus: needs-test build
	$(CARGO_AS_ROOT) test --locked --workspace --test corpus -- $(THREADS) $(ONLY)

test-dockerfiles: needs-test build
	$(if $(filter buildah,$(MISSING)),,ONLY='$(ONLY)' $(CARGO_AS_ROOT) test --locked --workspace --test dockerfiles)
	@$(call report_missing,buildah)

test-load: needs-test build
	$(CARGO_AS_ROOT) test --locked --workspace --test load -- --nocapture --test-threads=1 $(ONLY)

test-mcp-sdks: needs-sdks build
	$(CARGO_AS_ROOT) test --locked --workspace --test sdks -- $(ONLY)

test-mcp: needs-mcp needs-sdks needs-python wheel build
	$(WITH_SDK) $(PYTEST) tests/mcp -k '$(ONLY)' $(if $(filter node,$(MISSING)),--ignore-glob='*conformance*')
	@$(call report_missing,node)

test-sdk: needs-python wheel build
	sdk/python/tests/run $(if $(ONLY),-k '$(ONLY)')

test-harbor: needs-harbor needs-python wheel build
	$(if $(filter harbor,$(MISSING)),,$(WITH_SDK) $(PYTEST) -p conftest tests/harbor -k '$(ONLY)')
	@$(call report_missing,harbor)

test-e2b: needs-e2b wheel build
	$(E2B_PYTHON) -m pytest -c sdk/python/pyproject.toml tests/e2b -k '$(ONLY)' \
		$(if $(filter node,$(MISSING)),--ignore=tests/e2b/test_javascript.py)
	@$(call report_missing,node)

test-deploy: needs-deploy needs-python wheel build
	$(WITH_SDK) $(PYTEST) -p conftest tests/deploy -k '$(ONLY)' \
		$(if $(filter nomad,$(MISSING)),--ignore=tests/deploy/test_fleet.py --ignore=tests/deploy/test_fleet_networks.py)
	@$(call report_missing,nomad)

test-compat: needs-compat build
	tests/compat/run $(if $(QUICK),--quick)

measure-filters: needs-python build
	tests/filters/run

test-package: needs-test-host build
	tests/deploy/run
	scripts/as-root tests/host/run-udev-test target/debug/sandboxd

test-host: needs-test-host
	ONLY=$(ONLY) SKIP='$(NO_GRPCURL) $(HOST_SKIP)' SHARE='$(HOST_SHARE)' tests/host/run-suites jail contract corpus

test-arm64: needs-test-host
	ONLY=$(ONLY) tests/host/run-arm64

test-microvm: needs-firecracker needs-test needs-sdks needs-test-host
	ONLY=$(ONLY) SKIP=$(NO_GRPCURL) tests/host/run-suites microvm contract corpus microvm

test-sdk-microvm: needs-firecracker needs-test-host needs-python wheel
	ONLY=$(ONLY) tests/host/run-suites microvm python

soak: needs-build
	cargo build --locked --release --package sandboxd
	SANDBOXD_BIN=$(CURDIR)/target/release/sandboxd SANDBOXD_SOAK_SECONDS=$${SANDBOXD_SOAK_SECONDS:-7200} \
		SANDBOXD_SOAK_KILLS=$${SANDBOXD_SOAK_KILLS:-1000} $(MAKE) test-load ONLY=soak

bench: needs-bench needs-sdks needs-e2b needs-python wheel
	cargo build --locked --release --workspace --bins --benches
	$(CARGO_AS_ROOT) bench --locked --workspace --bench runs --bench transfer --bench relay --bench keys --bench images
	$(WITH_SDK) SANDBOXD_BIN=$(CURDIR)/target/release/sandboxd target/python/venv/bin/python -B tests/benches/python_sdk.py
	$(E2B_PYTHON) tests/benches/e2b_sdk.py target/release/sandboxd
	$(WITH_SDK) SANDBOXD_BIN=$(CURDIR)/target/release/sandboxd target/python/venv/bin/python -B tests/benches/inspect_samples.py

bench-microvm: needs-firecracker needs-test-host
	tests/host/run-suites microvm restore

fuzz: needs-fuzz
	tests/fuzz/run

lint: needs-lint needs-python needs-harbor wheel
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cd proto && buf lint && buf format --diff --exit-code
	cd proto && buf breaking --against released.binpb
	ruff check --quiet . deploy/fleet/key-homes && ruff format --check --quiet . deploy/fleet/key-homes
	cd sdk/python && ../../target/python/venv/bin/mypy --exclude src/sandboxd/harbor src generate.py ../../examples
	$(if $(filter harbor,$(MISSING)),,cd sdk/python && ../../target/python/venv/bin/mypy --python-version 3.12 \
		--python-executable ../../target/python/harbor/bin/python src/sandboxd/harbor)
	@$(call report_missing,harbor)
	shellcheck .ci/run scripts/* images/bootstrap images/make-* images/use-host-mirrors sdk/python/tests/run \
		deploy/check-portable deploy/make-* deploy/fleet/start-daemon deploy/debian/p* tests/deploy/run tests/deploy/service \
		$(filter-out %.service,$(wildcard tests/host/*)) tests/fuzz/run tests/contract/images/layers.sh \
		tests/contract/release_state/make-state tests/compat/make-image tests/compat/run tests/filters/run tests/dockerfiles/buildah

$(NEEDS):
	@scripts/install-needs $(@:needs-%=%)
