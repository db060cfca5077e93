# Each target installs what it needs, and uses sudo where it must.

export PATH := $(PATH):$(CURDIR)/target/tools/bin
export PATH := $(HOME)/.cargo/bin:$(PATH)

# Only the tests whose names hold this.
ONLY ?=
CARGO_AS_ROOT = cargo --config 'target."cfg(all())".runner = "$(CURDIR)/scripts/as-root"'
# Tests of programs that this machine may have no way to install.
SKIPPED = $(if $(wildcard /usr/lib/chromium),,chromium) $(shell PATH="$(PATH)" command -v grpcurl >/dev/null || echo grpcurl)
NEEDS = needs-build needs-test needs-test-host needs-bench needs-lint

.PHONY: run test test-unit test-contract test-corpus test-host bench lint $(NEEDS)
.NOTPARALLEL:

run: needs-build
	cargo build --locked --release --package sandboxd
	scripts/as-root target/release/sandboxd run -- sh -c 'echo "Hello from $$(whoami) in Run $$(hostname)"'

test: test-unit test-contract test-corpus
	@$(foreach name,$(SKIPPED),echo "Not run: the test that needs $(name), which is not installed.";) true

test-unit: needs-test
	cargo test --locked --workspace --lib --bins --test offline -- $(ONLY)

test-contract: needs-test
	cargo build --locked --workspace --bins --tests
	$(CARGO_AS_ROOT) test --locked --workspace --test contract -- --include-ignored $(SKIPPED:%=--skip %) $(ONLY)

test-corpus: needs-test
	cargo build --locked --workspace --bins --tests
	$(CARGO_AS_ROOT) test --locked --workspace --test corpus -- $(ONLY)

test-host: needs-test-host
	tests/host/run-suites $(ONLY)

bench: needs-bench
	cargo build --locked --release --workspace --bins --benches
	$(CARGO_AS_ROOT) bench --locked --workspace --bench startup

lint: needs-lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cd proto && buf lint && buf format --diff --exit-code
	ruff check --quiet && ruff format --check --quiet
	shellcheck .ci/run scripts/* tests/host/make-image tests/host/run tests/host/run-suites

$(NEEDS):
	@scripts/install-needs $(@:needs-%=%)
