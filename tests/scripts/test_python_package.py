"""Tests that the Python package builds from its folder alone, and from its sdist without a code generator."""

import importlib.util
import shutil
import sys
import zipfile


def contents(wheel):
    """Returns the files of a wheel, except for those that record which tool built it."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith(("/WHEEL", "/RECORD"))]
        return {name: archive.read(name) for name in names if not name.endswith("/METADATA")}


def test_the_folder_alone_and_the_sdist_alone_give_the_same_working_wheel(checkout, run, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(checkout / "sdk/python", source, symlinks=True)
    shutil.rmtree(source / "src/sandboxd/v1", ignore_errors=True)
    run("/usr/bin/python3", "-m", "build", "--wheel", "--sdist", "--outdir", tmp_path / "direct", source)
    shutil.rmtree(source)
    [direct], [sdist] = tmp_path.glob("direct/*.whl"), tmp_path.glob("direct/*.tar.gz")

    # This environment has hatchling and no generator, and pip fails if the sdist asks for anything more.
    assert importlib.util.find_spec("grpc_tools") is None
    flags = [
        "--no-index",
        "--no-deps",
        "--no-cache-dir",
        "--no-build-isolation",
        "--check-build-dependencies",
    ]
    run(sys.executable, "-m", "pip", "wheel", *flags, "--wheel-dir", tmp_path / "again", sdist)
    [again] = tmp_path.glob("again/*.whl")
    assert contents(again) == contents(direct)
    assert any(name.endswith("/licenses/LICENSE") for name in contents(again))

    script = "import sys; sys.path.insert(0, sys.argv[1]); import sandboxd.v1; print(sandboxd.v1.__file__)"
    assert run(sys.executable, "-I", "-c", script, again).startswith(f"{again}/")
