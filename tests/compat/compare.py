"""Runs suites that others wrote in a Run and under runc, as a user and as root, and compares the verdicts.

`make test-compat` runs this as root, in a network namespace that has no route out. It fails if a verdict
differs, unless docs/compatibility.md lists that test. Some of the tests are flaky, so a part in which a
verdict differs is run again in both sandboxes, and the test counts as flaky if they then agree.
"""

import argparse
import json
import platform
import re
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import sandboxes
from sandboxes import Sandbox, Setting

# This maps "PART TEST" to the verdict and its explanation.
Verdicts = dict[str, list[str]]

HERE = Path(__file__).resolve().parent
ATTEMPTS = 4
USERS = [Setting("sandbox"), Setting("root")]
# Root's tests give files to other users, which a mount does not allow.
SETTINGS = {"cpython": USERS, "psutil": USERS, "pjdfstest": [*USERS, Setting("sandbox", has_mount=True)]}
ABSENT = ["absent", ""]
# The parts that `--quick` runs, which are those that test the system most. No parts means the whole suite.
QUICK_PARTS = {
    "cpython": (
        "test_fcntl test_grp test_ioctl test_mmap test_openpty test_os test_posix test_pty test_pwd "
        "test_resource test_shutil test_stat test_tempfile test_termios"
    ).split(),
    "psutil": ["test_contracts", "test_linux", "test_posix", "test_system"],
    "pjdfstest": [],
}


def run_suite(sandbox: Sandbox, setting: Setting, suite: str, parts: list[str]) -> Verdicts:
    output = sandbox(setting, ["python3", "-c", (HERE / "suites.py").read_text(), suite, *parts])
    # The names of some subtests contain an object's address, which changes each time.
    verdicts: Verdicts = json.loads(re.sub(rb" at 0x[0-9a-f]+", b"", output))
    if not any(word == "passed" for word, _ in verdicts.values()):
        sys.exit(f"{suite} passed no test {setting}")
    return verdicts


def reference_verdicts(image: Path, setting: Setting, suite: str, parts: list[str]) -> Verdicts:
    """Returns runc's verdicts. Those of a whole suite are kept with the image, because they take long."""
    if parts:
        return run_suite(sandboxes.runc(image), setting, suite, parts)
    kept = image / f"{suite} {setting} {platform.release()}.json"
    scripts_changed_at = max((HERE / name).stat().st_mtime for name in ["suites.py", "sandboxes.py"])
    if not kept.exists() or kept.stat().st_mtime < scripts_changed_at:
        kept.write_text(json.dumps(run_suite(sandboxes.runc(image), setting, suite, [])))
    verdicts: Verdicts = json.loads(kept.read_text())
    return verdicts


def listed_patterns() -> list[str]:
    """Returns the patterns in the first column of the manual's table of differing tests."""
    section = (HERE / "../../docs/compatibility.md").read_text().split("### Tests that differ")[1]
    cells = re.findall(r"^\|([^|]*)", section.split("\n#")[0], re.MULTILINE)
    return re.findall(r"`([^`]+)`", "".join(cells))


def is_listed(test: str) -> bool:
    return any(fnmatchcase(test, pattern) for pattern in listed_patterns())


def verdict(verdicts: Verdicts, test: str) -> str:
    return verdicts.get(test, ABSENT)[0]


def print_summary(title: str, verdicts: Verdicts) -> None:
    tests = Counter(word for test, (word, _) in verdicts.items() if not test.endswith("(report)"))
    silent_parts = sum(word.startswith("missing") for word, _ in verdicts.values())
    counts = ", ".join(f"{count} {word}" for word, count in tests.most_common())
    print(f"{title}: {counts}" + f"; {silent_parts} modules gave no report" * bool(silent_parts))


def compare(sandboxd: Sandbox, image: Path, setting: Setting, suite: str, parts: list[str]) -> bool:
    """Prints a summary and every difference. Returns whether the manual lists all the differences."""
    theirs = [reference_verdicts(image, setting, suite, parts)]
    ours = [run_suite(sandboxd, setting, suite, parts)]

    def has_agreed(test: str) -> bool:
        shared = {verdict(attempt, test) for attempt in ours} & {verdict(attempt, test) for attempt in theirs}
        return bool(shared - {ABSENT[0]})

    differing = sorted(test for test in ours[0] | theirs[0] if not has_agreed(test))
    for _ in range(ATTEMPTS - 1):
        unsettled = [test for test in differing if not is_listed(test) and not has_agreed(test)]
        if repeated := sorted({test.split()[0] for test in unsettled}):
            theirs.append(run_suite(sandboxes.runc(image), setting, suite, repeated))
            ours.append(run_suite(sandboxd, setting, suite, repeated))

    print_summary(f"{suite} {setting}", ours[0])
    for test in differing:
        label = "listed" if is_listed(test) else "flaky" if has_agreed(test) else "DIFFERS"
        print(f"  {label}: {test}")
        if label != "listed":
            # The explanation comes from inside a sandbox, so it is printed with escapes.
            print(f"    sandboxd: {ours[0].get(test, ABSENT)!r}\n    runc: {theirs[0].get(test, ABSENT)!r}")
    return all(is_listed(test) or has_agreed(test) for test in differing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the sandboxd to test")
    parser.add_argument("image", type=Path, help="the folder that make-image prints")
    parser.add_argument("suite", nargs="?", choices=QUICK_PARTS, help="run only this suite")
    parser.add_argument("parts", nargs="*", help="run only these parts of it, such as test_os")
    parser.add_argument("--quick", action="store_true", help="run only the parts that CI runs")
    arguments = parser.parse_args()
    with sandboxes.sandboxd(arguments.binary.resolve(), arguments.image) as sandboxd:
        agreed = [
            compare(sandboxd, arguments.image, setting, suite, arguments.parts or quick * arguments.quick)
            for suite, quick in QUICK_PARTS.items()
            for setting in SETTINGS[suite]
            if arguments.suite in (None, suite)
        ]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
