"""`evict` matches a client's names whole, as fields."""

import socket

import pytest

from harness import Client, MiB, assert_explains, because
from harness.release import FIRST_RELEASE, release_binaries

IDENTITY = "web 1 at home"


def start(native, binaries=None):
    key = native.path("web.key")
    native.run([native.server_binary, "keygen", key, "--identity", IDENTITY])
    server = native.start_server(native.image(MiB), key=key, binaries=binaries)
    return server, native.start_client(server, key=key, binaries=binaries)


def evict(server, name):
    return server.node.run([server.node.server_binary, "evict", "disk", name, "--control",
                            server.options["control"]], check=False)


def assert_only_the_whole_identity_evicts(server, client):
    for word in "web", "1", "home", "(pid", f"{client.pid})", "":
        assert_explains(evict(server, word).stderr, "names 0 clients")
    evict(server, IDENTITY).check()
    assert server.status()["exports"][0]["sessions"] == []


def test_a_connected_client_is_evicted_by_its_whole_identity(native):
    server, client = start(native)
    assert_only_the_whole_identity_evicts(server, client)
    client.wait_for_log(because("evicted"))
    client.stop(status=1)


@pytest.mark.parametrize("age", ["new", "0.1.0"])
def test_the_names_of_a_writer_that_is_away_outlast_a_restart(native, age):
    server, client = start(native, release_binaries(FIRST_RELEASE) if age == "0.1.0" else None)
    client.kill()
    server.stop()
    server.binary = native.server_binary
    session, = server.start().status()["exports"][0]["sessions"]
    assert (session["host"], session["address"], session["identity"]) == (
        socket.gethostname(), native.address, IDENTITY)
    assert_only_the_whole_identity_evicts(server, client)


def test_a_client_with_several_paths_counts_once(native):
    server = native.start_server(native.image(MiB), max_clients=2)
    first, second = (native.start_client(server, server, read_only=True) for _ in range(2))

    def path_counts():
        return [len(each["paths"]) for each in server.status()["exports"][0]["sessions"]]
    server.wait_for(lambda: path_counts() == [2, 2], "every path")
    assert_explains(Client(native, server).refused(), because("too-many-clients"), "2 clients")
    first.stop()
    evict(server, socket.gethostname()).check()
    second.wait_for_log(because("evicted"))
    second.stop(status=1)
