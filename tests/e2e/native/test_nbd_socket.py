"""The NBD socket's name: who may use it, and what it may replace."""

import os
import stat

from harness import Client, MiB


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
