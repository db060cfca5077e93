"""Tests which mirrors images/bootstrap uses. Real apt reads sample sources, whose archives are mocks."""

import hashlib
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

# Each suite of the mock: its archive, its name, and the Origin and the Label in its Release file.
SUITES = [
    ("debian", "bookworm", "Debian", "Debian"),
    ("security", "bookworm-security", "Debian", "Debian-Security"),
    ("ubuntu", "noble", "Ubuntu", "Ubuntu"),
    ("ubuntu", "noble-security", "Ubuntu", "Ubuntu"),
    ("vendor", "bookworm", "Vendor", "Vendor"),
]
OPTIONS = '[signed-by="/keys.gpg"]'
DEFAULT_MAIN = f"deb {OPTIONS} http://example.com/debian trixie main"
DEFAULT_UPDATES = f"deb {OPTIONS} http://example.com/debian trixie-updates main"
DEFAULT_SECURITY = f"deb {OPTIONS} http://example.com/debian-security trixie-security main"
DEFAULTS = [DEFAULT_MAIN, DEFAULT_UPDATES, DEFAULT_SECURITY]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    packages = b"Package: sample\nVersion: 1\nArchitecture: amd64\n"
    for archive, suite, origin, label in SUITES:
        release = folder / archive / "dists" / suite
        (release / "main/binary-amd64").mkdir(parents=True)
        (release / "main/binary-amd64/Packages").write_bytes(packages)
        (release / "Release").write_text(
            f"Origin: {origin}\nLabel: {label}\nCodename: {suite}\nDate: Sat, 01 Jan 2000 00:00:00 UTC\n"
            f"SHA256:\n {hashlib.sha256(packages).hexdigest()} {len(packages)} main/binary-amd64/Packages\n"
        )
    return folder


@pytest.fixture(scope="module")
def url(archives):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archives)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def host(tmp_path, checkout, run):
    """Returns a sample machine, which has its own apt folders."""

    class Host:
        env = {"PATH": os.environ["PATH"], "APT_CONFIG": str(tmp_path / "apt.conf")}

        def write(self, name, text):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

        def use_sources(self, name, text):
            self.write(f"etc/apt/{name}", text)
            run("apt-get", "update", "--error-on=any", env=self.env)

        def select(self, fails=False, **variables):
            self.write("new.list", "\n".join(DEFAULTS) + "\n")
            script, file = checkout / "images/use-host-mirrors", tmp_path / "new.list"
            error = run(script, file, env=self.env | variables, fails=fails)
            return error if fails else file.read_text().splitlines()

    host = Host()
    (tmp_path / "var/lib/apt/lists/partial").mkdir(parents=True)
    host.write("status", "")
    host.write(
        "apt.conf",
        f'Dir "{tmp_path}"; Dir::State::status "{tmp_path}/status"; Dir::Cache ""; APT::Sandbox::User "";\n'
        'APT::Architecture "amd64"; APT::Architectures { "amd64"; };\n',
    )
    return host


def one_line(*sources):
    return "".join(f"deb [trusted=yes] {uri} {suite} main\n" for uri, suite in sources)


def deb822(*sources):
    stanza = "Types: deb\nURIs: {}\nSuites: {}\nComponents: main\nTrusted: yes\n\n"
    return "".join(stanza.format(*source) for source in sources)


def lines_for(main, security):
    return [f"deb {OPTIONS} {main} trixie main", f"deb {OPTIONS} {security} trixie-security main"]


both_formats = pytest.mark.parametrize(
    ("name", "format"), [("sources.list", one_line), ("sources.list.d/debian.sources", deb822)]
)


@both_formats
def test_each_suite_gets_its_mirror_and_never_a_vendors(host, url, name, format):
    sources = [("vendor", "bookworm"), ("security", "bookworm-security"), ("debian", "bookworm")]
    host.use_sources(name, format(*((f"{url}/{archive}", suite) for archive, suite in sources)))
    assert host.select() == lines_for(f"{url}/debian/", f"{url}/security/")


@both_formats
def test_the_mirror_lists_of_a_cloud_image_are_resolved(host, url, tmp_path, name, format):
    host.write("debian.list", f"{url}/debian\n")
    host.write("security.list", f"{url}/security\n")
    lists = f"mirror+file://{tmp_path}"
    host.use_sources(
        name, format((f"{lists}/debian.list", "bookworm"), (f"{lists}/security.list", "bookworm-security"))
    )
    assert host.select() == lines_for(f"{url}/debian", f"{url}/security")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_list_gives_its_preferred_complete_mirror(host, url, tmp_path, newline):
    host.write("mirrors", f"{url}/debian\n")
    host.use_sources("sources.list", one_line((f"mirror+file:{tmp_path}/mirrors", "bookworm")))
    mirrors = [
        "# A comment",
        "",
        "http://example.com/unranked",
        "http://example.com/partial\tpriority:1 type:index",
        "http://example.com/tenth\tpriority:10",
        "http://example.com/second\tpriority:2",
    ]
    host.write("mirrors", newline.join(mirrors) + newline)
    assert host.select()[0] == f"deb {OPTIONS} http://example.com/second trixie main"
    host.write("mirrors", "# A comment" + newline)
    assert f"'{tmp_path}/mirrors' names no complete mirror" in host.select(fails=True)


def test_a_machine_without_a_security_source_still_gets_the_security_suite(host, url):
    host.use_sources("sources.list", one_line((f"{url}/debian", "bookworm")))
    assert host.select() == [f"deb {OPTIONS} {url}/debian/ trixie main", DEFAULT_SECURITY]


def test_a_mirror_in_a_folder_is_copied_from(host, archives):
    host.use_sources("sources.list", one_line((f"file://{archives}/debian", "bookworm")))
    assert host.select()[0] == f"deb {OPTIONS} copy:{archives}/debian/ trixie main"


@both_formats
def test_ubuntu_gets_debians_defaults_unless_variables_name_mirrors(host, url, name, format):
    host.use_sources(name, format((f"{url}/ubuntu", "noble"), (f"{url}/ubuntu", "noble-security")))
    assert host.select() == DEFAULTS
    main, security = "http://example.com/a&b", "http://example.com/c"
    selected = host.select(SANDBOXD_DEBIAN_MIRROR=main, SANDBOXD_DEBIAN_SECURITY_MIRROR=security)
    assert selected == lines_for(main, security)
