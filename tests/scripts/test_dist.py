"""Tests the packaging of a release, and the check that its binary is portable."""

import platform
import shutil

import pytest

# This stands in for sandboxd, whose debug build is only as portable as the machine that built it. It passes
# its arguments to that build.
LAUNCHER = """
#include <unistd.h>
int main(int count, char **arguments) { return execv(REAL, arguments); }
"""


@pytest.fixture
def compile(run, tmp_path):
    def compile(name, source, *flags):
        run("gcc", "-x", "c", "-", "-x", "none", "-o", tmp_path / name, *flags, input=source)
        return tmp_path / name

    return compile


def test_a_release_has_four_files_with_checksums_and_one_binary(checkout, run, compile, tmp_path):
    real, dist = checkout / "target/debug/sandboxd", tmp_path / "dist"
    command = [checkout / "deploy/make-dist", compile("program", LAUNCHER, f'-DREAL="{real}"')]
    command += [checkout / "target/python/dist", dist]
    run(*command)

    version = run(real, "--version").split()[1]
    folder = f"sandboxd-{version}-{platform.machine()}-linux"
    deb = f"sandboxd_{version}-1_{run('dpkg', '--print-architecture').strip()}.deb"
    files = [deb, f"{folder}.tar.gz", f"sandboxd-{version}-py3-none-any.whl", f"sandboxd-{version}.tar.gz"]
    assert {path.name for path in dist.iterdir()} == {*files, "SHA256SUMS"}
    checked = run("sha256sum", "--check", "SHA256SUMS", cwd=dist).splitlines()
    assert sorted(line.partition(":")[0] for line in checked) == sorted(files)

    run("dpkg-deb", "--extract", dist / deb, tmp_path / "deb")
    shutil.unpack_archive(dist / f"{folder}.tar.gz", tmp_path)
    binary = tmp_path / folder / "sandboxd"
    assert binary.read_bytes() == (tmp_path / "deb/usr/bin/sandboxd").read_bytes()
    assert run(binary, "--version").split()[1] == version
    assert (tmp_path / "deb/usr/lib/sandboxd/images/use-host-mirrors").is_file()
    # A completion script must call the installed program, and not the one that printed the script.
    scripts = list(tmp_path.glob("deb/usr/share/*/*completions*/*"))
    assert len(scripts) == 3
    for text in (script.read_text() for script in scripts):
        assert "sandboxd" in text and str(tmp_path) not in text and str(real) not in text

    assert f"'{dist}' exists already" in run(*command, fails=True)


def test_a_static_program_is_not_released(checkout, run, compile, tmp_path):
    program = compile("program", "int main() {}", "-static")
    error = run(checkout / "deploy/make-dist", program, tmp_path, tmp_path / "dist", fails=True)
    assert "look up users" in error and not (tmp_path / "dist").exists()


@pytest.mark.parametrize(
    ("library", "version", "is_portable"),
    [
        ("libm.so.6", "GLIBC_2.4", True),
        ("libm.so.6", "GLIBC_2.34", True),
        ("libm.so.6", "GLIBC_2.35", False),
        ("libm.so.6", "GLIBC_ABI_DT_RELR", False),
        ("libgcc_s.so.1", "GCC_4.2.0", True),
        ("libgcc_s.so.1", "GCC_12.0.0", False),
        ("libssl.so.3", "OPENSSL_3.0.0", False),
    ],
)
def test_a_program_may_need_only_what_rhel_9_has(
    checkout, run, compile, tmp_path, library, version, is_portable
):
    (tmp_path / "versions").write_text(f"{version} {{ global: sample; }};")
    flags = ["-shared", f"-Wl,-soname={library},--version-script={tmp_path}/versions"]
    sample = compile("sample.so", "void sample() {}", *flags)
    program = compile("program", "void sample(); int main() { sample(); }", sample)
    error = run(checkout / "deploy/check-portable", program, fails=not is_portable)
    assert is_portable or f"it needs {version}" in error or f"it needs {library}" in error
