"""Tests the errors in the entry of a remote server."""

import subprocess

import pytest

from harness import SANDBOXD

URL = "url = 'https://mcp.example.com/mcp'\n"
KEY = "hunter2-0123456789"


@pytest.fixture
def run(tmp_path):
    """A function that runs a `config` command on a file with one entry, which may use the secret TOKEN."""

    def run(command, entry, secret="hosts = ['mcp.example.com']"):
        (tmp_path / "token").write_text(KEY)
        config = f"[secrets.TOKEN]\nfile = '{tmp_path}/token'\n{secret}\n[mcp.a]\ncallers = ['*']\n{entry}"
        (tmp_path / "config.toml").write_text(config)
        arguments = [SANDBOXD, "config", command, "--config", tmp_path / "config.toml"]
        return subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return run


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        (URL + "command = ['a']", "mcp.a.command: a server with `url` runs elsewhere"),
        (URL + "mounts = ['/usr']", "mcp.a.mounts: a server with `url` runs elsewhere"),
        (URL + "data_dir = '/data'", "mcp.a.data_dir: a server with `url` runs elsewhere"),
        (URL + "on_timeout = 'kill'", "cannot kill a remote server"),
        ("command = ['a']\nheaders.A = 'b'", "only a remote server has this key"),
        ("url = 'mcp.example.com'", "it is not a URL"),
        ("url = 'wss://mcp.example.com'", "not an http or https URL"),
        ("url = 'http://11.0.0.1/mcp'", "use https"),
        (f"url = 'https://me:{KEY}@mcp.example.com'", "no password"),
        (URL + f"headers.authorization = 'Bearer {KEY}'", "put that in a secret"),
        (URL + "headers.Authorization = '${TOKEN}'", "not in the entry's `secrets`"),
        (URL + "secrets = ['TOKEN']\nheaders.X-Own = '${TOKEN}'", 'add "x-own" to its `headers`'),
        (URL + "headers = { X-A = 'a', x-a = 'b' }", "given twice"),
        (URL + "headers.Mcp-Session-Id = 'a'", "sets this header itself"),
        (URL + 'headers.X-A = "a\\r\\nB: c"', "line break"),
        (
            "url = 'https://other.example.com'\nsecrets = ['TOKEN']\nheaders.X-Api-Key = '${TOKEN}'",
            "may not be sent",
        ),
        (URL + f"oauth = {{ client_id = 'a', client_secret = '{KEY}' }}", "give the name of a secret"),
        (URL + "oauth.scopes = ['a b']", "is not a scope"),
        (URL + "oauth.clientid = 'a'", "did you mean `client_id`"),
    ],
)
def test_a_bad_entry_gets_an_error_that_names_the_cause_and_no_secret(run, entry, problem):
    checked = run("check", entry)
    assert (checked.returncode != 0, problem in checked.stdout, KEY in checked.stdout) == (
        True,
        True,
        False,
    ), checked.stdout


def test_config_show_hides_what_may_be_a_key_and_can_print_a_config_that_loads(run, tmp_path):
    entry = f"url = 'https://mcp.example.com/mcp?key={KEY}'\nheaders.X-Own = '{KEY}'\noauth.scopes = ['a']"
    shown = run("show", entry).stdout
    assert "https://mcp.example.com/mcp?" in shown and KEY not in shown
    command = [SANDBOXD, "config", "show", "--reveal", tmp_path / "config.toml"]
    revealed = subprocess.check_output(command, text=True)
    (tmp_path / "config.toml").write_text(revealed)
    assert subprocess.check_output(command, text=True) == revealed and revealed.count(KEY) == 2
