"""The client's NBD socket: who may use it, and what it may replace."""

import os
import socket
import stat

import pytest

from harness import Client, MiB, Server, assert_explains


@pytest.fixture
def server(native):
    return native.start_server(native.image(MiB), read_only=True)


@pytest.mark.parametrize("given, mode", [(None, 0o600), ("660", 0o660)])
def test_it_is_private_by_default_whatever_the_umask(native, server, given, mode):
    client = native.start_client(server, socket_mode=given,
                                 wrapper=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    assert stat.S_IMODE(os.stat(client.socket).st_mode) == mode


@pytest.mark.parametrize("kind", ["file", "link", "folder"])
def test_it_replaces_nothing_that_is_not_a_socket(native, server, kind):
    precious = native.image(name="precious", data=b"precious")
    os.symlink(precious, native.path("link"))
    path = {"file": precious, "link": native.path("link"), "folder": native.tmpfs}[kind]
    inode = os.lstat(path).st_ino
    assert_explains(Client(native, server, socket=path).refused(), path)
    assert os.lstat(path).st_ino == inode and native.read(precious) == b"precious"


def test_it_does_not_replace_a_running_clients(native, server):
    first = native.start_client(server)
    assert_explains(Client(native, server, socket=first.socket).refused(), first.socket)
    assert first.connect().pread(512, 0) == bytes(512)


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=str)
def test_it_does_not_replace_another_programs(native, server, kind):
    path = native.path("theirs")
    with socket.socket(socket.AF_UNIX, kind) as theirs:
        theirs.bind(path)
        if kind == socket.SOCK_STREAM:
            theirs.listen()
        inode = os.stat(path).st_ino
        assert_explains(Client(native, server, socket=path).refused(), path)
        assert os.stat(path).st_ino == inode


def test_a_killed_clients_is_taken_over_and_a_stopped_clients_removed(native, server):
    client = native.start_client(server)
    client.kill()
    assert os.path.exists(client.socket)
    assert client.start().connect().pread(512, 0) == bytes(512)
    client.stop()
    assert not os.path.exists(client.socket)


@pytest.mark.parametrize("name", ["missing/socket", "long" * 40])
def test_an_impossible_path_is_explained(native, server, name):
    assert_explains(Client(native, server, socket=native.path(name)).refused(), name[:8])


def test_it_appears_only_once_there_is_a_server(native):
    server = Server(native, native.image(MiB))
    client = Client(native, server, wait="forever").spawn()
    client.wait_for_log(str(server.port))
    assert not os.path.exists(client.socket)
    server.start()
    assert client.wait_until_ready().connect().get_size() == MiB
