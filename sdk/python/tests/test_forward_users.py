"""Tests that a forwarded port serves only the user who created it."""

import os
import socket
from contextlib import suppress

import pytest

OTHER, INVOKER = 54001, 54002
GREETER = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while True:
    with server.accept()[0] as connection:
        connection.sendall(b"hello")
"""
FAMILIES = [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")]


def socket_owned_by(uid, family=socket.AF_INET):
    made = socket.socket(family)
    os.fchown(made.fileno(), uid, -1)
    return made


def served(forward, uid):
    """Returns whether the Run's server answered an IPv4 client and an IPv6 client of this user."""
    answers = []
    for family, host in FAMILIES:
        answers.append(False)
        with socket_owned_by(uid, family) as client, suppress(ConnectionResetError):
            client.connect((host, forward.port))
            answers[-1] = client.recv(5) == b"hello"
    return answers


def test_another_user_is_refused_unless_all_users_are_asked_for(run, monkeypatch, caplog):
    monkeypatch.setenv("SUDO_UID", str(INVOKER))
    next(iter(run.start(["python3", "-c", GREETER])))
    with run.forward(7000) as forward:
        assert served(forward, OTHER) == [False, False]
        assert served(forward, 0) == served(forward, INVOKER) == [True, True]
    assert f"from uid {OTHER}" in caplog.text
    with run.forward(7000, all_users=True) as forward:
        assert served(forward, OTHER) == [True, True]


@pytest.mark.parametrize("unavailable", ["_ask_sock_diag", "_search_proc"])
@pytest.mark.parametrize(("family", "host"), FAMILIES)
def test_a_closed_connection_is_not_attributed_to_root(monkeypatch, unavailable, family, host):
    from sandboxd import _peer

    with socket.create_server(("127.0.0.1", 0)) as server, socket_owned_by(OTHER, family) as client:
        client.connect((host, server.getsockname()[1]))
        with server.accept()[0] as accepted:
            if not _peer._ask_sock_diag(accepted.getsockname(), accepted.getpeername()):
                unavailable = "_ask_sock_diag"
            monkeypatch.setattr(_peer, unavailable, lambda *_: None)
            assert _peer.peer_uid(accepted) == OTHER
            client.close()
            assert _peer.peer_uid(accepted) is None
