"""Tests what scripts/install-needs and the Makefile do on machines that lack Rust or micromamba.

The script runs in a copy of the checkout. Its PATH has a few basic tools, and mocks of the installers.
"""

import shutil

import pytest

TOOLS = ["bash", "cat", "cut", "dirname", "env", "grep", "ln", "make", "mkdir", "sed", "sh", "sort", "test"]
RECORD_ENVIRONMENTS = """
mkdir -p target/python/harbor target/e2b/node
ln -s "$PWD/node" target/e2b/node/bin
cat tests/harbor/{requirements,mirror}.txt >target/python/harbor/installed
cat tests/e2b/{package.json,requirements*.txt,constraints*.txt} >target/e2b/installed
"""


@pytest.fixture
def machine(checkout, run, tmp_path):
    class Machine:
        env = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}

        def mock(self, name, script="", folder="bin"):
            path = tmp_path / folder / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(f'#!/bin/sh\necho "{name} $*" >>"$HOME/log"\n{script}\n')
            path.chmod(0o755)

        def run(self, *command, fails=False):
            return run(*command, cwd=tmp_path, env=self.env, fails=fails)

        def install(self, target):
            """Installs what a target needs, and returns the calls of the mocks."""
            self.run("scripts/install-needs", target)
            return (tmp_path / "log").read_text()

    shutil.copytree(checkout / "scripts", tmp_path / "scripts")
    for name in ["Cargo.toml", "Makefile"]:
        shutil.copy(checkout / name, tmp_path)
    machine = Machine()
    for name in ["apt-get", "apt-cache", "dpkg-query", "docker-registry", "haproxy", "prometheus", "sshd"]:
        machine.mock(name)
    machine.mock("sudo", 'exec "$@"')
    for name in TOOLS:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    # The machine has the environments of Harbor and E2B already, because it has no pip to make them.
    for suite in ["harbor", "e2b"]:
        shutil.copytree(checkout / "tests" / suite, tmp_path / "tests" / suite)
    machine.mock("node", folder="node")
    machine.run("bash", "-ec", RECORD_ENVIRONMENTS)
    return machine


def test_a_machine_without_rust_gets_debians_if_that_is_recent(machine):
    machine.mock("apt-cache", 'echo "  Candidate: 1.999.0+dfsg1-1~deb13u1"')
    calls = machine.install("build")
    assert "cargo-web rustc-web" in calls and "rustup" not in calls


def test_otherwise_it_gets_the_package_of_rustup_and_a_default_toolchain(machine):
    machine.mock("apt-cache", 'echo "  Candidate: 1.27.1-3"')
    machine.mock("rustup", folder="package")
    machine.mock("apt-get", 'case "$*" in *rustup) ln -s ../package/rustup bin;; esac')
    calls = machine.install("build")
    assert "rustup default stable" in calls and "cargo-web" not in calls and "curl" not in calls


def test_an_old_rust_from_apt_stays_and_rustups_installer_may_change_path(machine):
    machine.mock("rustc", "echo rustc 1.63.0")
    machine.mock("apt-cache", 'echo "  Candidate: 1.999.0"')
    machine.mock("rustup", folder="package")
    installer = 'echo "installer $*" >>log; mkdir .cargo; ln -s ../package .cargo/bin'
    machine.mock("curl", f"echo '{installer}'")
    calls = machine.install("build")
    assert "installer -y" in calls and "--no-modify-path" not in calls and "rustup default stable" in calls
    assert "cargo-web" not in calls


def test_a_users_default_toolchain_is_kept(machine):
    machine.mock("rustc", "echo rustc 1.63.0")
    machine.mock("rustup", "echo '1.63.0-x86_64-unknown-linux-gnu (active, default)'")
    calls = machine.install("build")
    assert "rustup override set stable" in calls and "rustup default" not in calls


@pytest.mark.parametrize("micromamba", [None, "exit 1"])
def test_tests_whose_programs_cannot_be_installed_are_named_and_fail_ci(machine, micromamba):
    machine.mock("rustc", "echo rustc 1.999.0")
    if micromamba:
        machine.mock("micromamba", micromamba)
    machine.run("make", "needs-test", "needs-deploy")
    assert "buildah grpcurl nomad" in machine.run("make", "require-test-tools", fails=True)

    report = machine.run("make", "test", "NATIVE_SUITES=")
    assert "Not run: the test of the grpcurl example" in report and "Not run: the fleet tests" in report
    assert "Not run: the comparison with buildah" in report
    plan = machine.run("make", "--dry-run", "test")
    assert "--skip grpcurl" in plan and "--ignore=tests/deploy/test_fleet.py" in plan
    assert "--test dockerfiles" not in plan


def test_nothing_is_skipped_for_a_program_that_micromamba_installs(machine):
    machine.mock("rustc", "echo rustc 1.999.0")
    # The fifth argument is the prefix.
    machine.mock("micromamba", 'mkdir -p "$5/bin"; ln -s /bin/true "$5/bin/${5##*/}"')
    machine.run("make", "needs-test", "needs-deploy")
    plan = machine.run("make", "--dry-run", "test")
    assert "tests/deploy" in plan and "--skip grpcurl" not in plan and "--ignore=" not in plan
    assert "--test dockerfiles" in plan


def test_only_test_all_uses_the_test_host(machine):
    native, everything = (machine.run("make", "--dry-run", target) for target in ["test", "test-all"])
    for step in ["install-needs test-host", "tests/deploy/run", "tests/host/run-suites jail"]:
        assert step in everything and step not in native
