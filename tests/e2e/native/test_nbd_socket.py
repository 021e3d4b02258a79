"""The NBD socket's name: who may use it, and what it may replace."""

import os
import socket
import stat

import pytest

from harness import Client, MiB, Server, assert_explains


def test_the_socket_is_private_unless_asked(native):
    server = native.start_server(native.image(MiB), read_only=True)
    careless = ["sh", "-c", 'umask 0; exec "$@"', "-"]
    private = Client(native, server, wrapper=careless).start()
    assert os.stat(private.socket).st_mode == stat.S_IFSOCK | 0o600

    group = 1 if os.geteuid() == 0 else os.getgroups()[-1]
    shared = os.stat(native.start_client(server, socket_mode="660", socket_group=group).socket)
    assert (shared.st_mode, shared.st_gid) == (stat.S_IFSOCK | 0o660, group)


def test_only_a_dead_socket_is_replaced(native):
    server = native.start_server(native.image(MiB), read_only=True)
    owner = native.start_client(server)
    file, link = f"{native.tmpfs}/file", f"{native.tmpfs}/link"
    native.write(file, b"precious")
    os.symlink(f"{native.tmpfs}/nowhere", link)
    for path, cause in [(owner.socket, "is in use"), (file, "not a socket"), (link, "not a socket"),
                        (native.tmpfs, "not a socket"), (f"{link}/below", "No such file"),
                        ("/" + "x" * 107, "too long")]:
        assert cause in Client(native, server, socket=path).refused()
    assert native.read_text(file) == "precious" and os.path.islink(link)
    assert owner.connect().get_size() == MiB

    owner.kill()
    assert owner.start().connect().get_size() == MiB


def test_a_stop_leaves_a_successor_s_socket_alone(native):
    server = native.start_server(native.image(MiB), read_only=True)
    first = native.start_client(server)
    os.unlink(first.socket)
    second = native.start_client(server, socket=first.socket)
    first.stop()
    assert second.connect().get_size() == MiB


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=str)
def test_another_program_s_socket_is_not_replaced(native, kind):
    server = native.start_server(native.image(MiB))
    path = native.path("theirs")
    with socket.socket(socket.AF_UNIX, kind) as theirs:
        theirs.bind(path)
        if kind == socket.SOCK_STREAM:
            theirs.listen()
        inode = os.stat(path).st_ino
        assert_explains(Client(native, server, socket=path).refused(), path)
        assert os.stat(path).st_ino == inode


def test_the_socket_exists_only_while_io_can_be_served(native):
    server = Server(native, native.image(MiB))
    client = Client(native, server, wait="forever").spawn()
    client.wait_for_log(str(server.port))
    assert not os.path.exists(client.socket)
    server.start()
    assert client.wait_until_ready().connect().get_size() == MiB
    client.stop()
    assert not os.path.exists(client.socket)
