# Each target installs what it needs, and uses sudo where it must.

export PATH := $(PATH):$(CURDIR)/target/tools/bin:$(CURDIR)/target/registry/usr/bin:$(CURDIR)/target/prometheus/usr/bin
export PATH := $(PATH):$(CURDIR)/target/haproxy/usr/sbin:$(CURDIR)/target/nomad/bin
export PATH := $(HOME)/.cargo/bin:$(PATH)

# Only the tests whose names contain this text are run.
ONLY ?=
# The jail tests whose names contain one of these are not run again in the test host.
HOST_SKIP ?=
CARGO_AS_ROOT = cargo --config 'target."cfg(all())".runner = "$(CURDIR)/scripts/as-root"'
# Tests of programs that this machine may have no way to install.
SKIPPED = $(if $(wildcard /usr/lib/chromium),,chromium) $(shell PATH="$(PATH)" command -v grpcurl >/dev/null || echo grpcurl)
HAS_FIRECRACKER = $(shell PATH="$(PATH)" command -v firecracker)
NO_GRPCURL = $(filter grpcurl,$(SKIPPED))
NEEDS = needs-build needs-images needs-test needs-sdks needs-python needs-deploy needs-test-host needs-bench needs-fuzz needs-lint needs-firecracker

.PHONY: run build microvm deb wheel test test-unit test-contract test-corpus test-load test-mcp-sdks test-sdk test-deploy test-host test-microvm test-sdk-microvm soak bench bench-microvm fuzz lint $(NEEDS)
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

wheel: needs-python
	rm -rf target/python/dist
	target/python/venv/bin/pip wheel --quiet --no-deps --wheel-dir target/python/dist ./sdk/python

test: test-unit test-contract test-corpus test-load test-mcp-sdks test-sdk test-deploy test-host $(if $(HAS_FIRECRACKER),test-microvm)
	@$(foreach name,$(SKIPPED),echo "Not run: the test that needs $(name), which is not installed.";) true
	@$(if $(HOST_SKIP),echo "Not run again in the test host: $(HOST_SKIP)",true)
	@$(if $(HAS_FIRECRACKER),true,echo "Not run: the microVM suite, because Firecracker is not installed. \`make microvm\` installs it.")

test-unit: needs-test
	cargo test --locked --workspace --lib --bins --test offline -- $(ONLY)

test-contract: needs-test build
	$(CARGO_AS_ROOT) test --locked --workspace --test contract -- --include-ignored --skip the_base_image $(SKIPPED:%=--skip %) $(ONLY)

test-corpus: needs-test build
	$(CARGO_AS_ROOT) test --locked --workspace --test corpus -- $(ONLY)

test-load: needs-test build
	$(CARGO_AS_ROOT) test --locked --workspace --test load -- --nocapture --test-threads=1 $(ONLY)

test-mcp-sdks: needs-sdks build
	$(CARGO_AS_ROOT) test --locked --workspace --test sdks -- $(ONLY)

test-sdk: wheel build
	sdk/python/tests/run $(if $(ONLY),-k '$(ONLY)')

test-deploy: needs-deploy needs-test-host wheel build
	scripts/as-root env PYTHONPATH=sdk/python/tests:sdk/python/src target/python/venv/bin/python -B -m pytest \
		-c sdk/python/pyproject.toml -p conftest tests/deploy -k '$(ONLY)'
	tests/deploy/run

test-host: needs-test-host
	ONLY=$(ONLY) SKIP='$(NO_GRPCURL) $(HOST_SKIP)' tests/host/run-suites jail contract corpus

test-microvm: needs-firecracker needs-test needs-sdks needs-test-host
	ONLY=$(ONLY) SKIP=$(NO_GRPCURL) tests/host/run-suites microvm contract corpus microvm

test-sdk-microvm: needs-firecracker needs-test-host wheel
	ONLY=$(ONLY) tests/host/run-suites microvm python

soak:
	SANDBOXD_SOAK_SECONDS=1200 $(MAKE) test-load ONLY=soak

bench: needs-bench needs-sdks
	cargo build --locked --release --workspace --bins --benches
	$(CARGO_AS_ROOT) bench --locked --workspace --bench runs --bench transfer --bench relay --bench keys --bench images

bench-microvm: needs-firecracker needs-test-host
	tests/host/run-suites microvm restore

fuzz: needs-fuzz
	tests/fuzz/run

lint: needs-lint wheel
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cd proto && buf lint && buf format --diff --exit-code
	cd proto && buf breaking --against released.binpb
	ruff check --quiet . deploy/fleet/key-homes && ruff format --check --quiet . deploy/fleet/key-homes
	cd sdk/python && ../../target/python/venv/bin/mypy src generate.py ../../examples
	shellcheck deploy/make-deb deploy/fleet/start-daemon deploy/debian/p* tests/deploy/run tests/deploy/service sdk/python/tests/run .ci/run scripts/* images/bootstrap images/make-* tests/host/make-parts tests/host/run* tests/fuzz/run tests/contract/images/layers.sh tests/contract/release_state/make-state

$(NEEDS):
	@scripts/install-needs $(@:needs-%=%)
