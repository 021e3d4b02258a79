"""The default key file, and `keygen`."""

import os
import re
import shutil
import stat

import pytest

from harness import Client, MiB, Server, assert_explains, wait_for_explanation
from harness.keys import fingerprint

NOBODY = 65534


@pytest.fixture
def user(native):
    """Options that run a program as an ordinary user, with an empty home and no --key."""
    options = {"key": None, "env": {"HOME": native.path("home"), "XDG_CONFIG_HOME": ""}}
    if os.geteuid() == 0:
        options["binaries"] = shutil.copytree(native.binaries, native.path("bin"))
        options["wrapper"] = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        for directory in native.directory, native.tmpfs:
            os.chown(directory, NOBODY, NOBODY)
    return options


def test_one_host_needs_no_set_up(native, user):
    path = native.path("home/.config/rdma-nbd/key.psk")
    server = Server(native, "memory:1M", **user)
    assert_explains(Client(native, server, **user).refused(), path, "does not exist", "copy")
    assert not os.path.exists(path)

    server.start()
    wait_for_explanation(server, f"created key file {path}", "ssh ")
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    assert native.start_client(server, **user).connect().get_size() == MiB


def test_servers_that_start_together_share_one_key(native, user):
    user["env"]["XDG_CONFIG_HOME"] = native.path("config")
    servers = [Server(native, "memory:1M", **user).spawn() for _ in range(3)]
    for server in servers:
        native.start_client(server.wait_until_ready(), queues=1, **user).stop()
        server.stop()
    assert sum("created key file" in server.log for server in servers) == 1
    assert os.listdir(native.path("config/rdma-nbd")) == ["key.psk"]


def test_a_key_file_that_others_can_read_is_refused(native):
    os.chmod(native.key, 0o604)
    server = Server(native, "memory:1M")
    for program in server, Client(native, server):
        assert_explains(program.refused(), f"chmod 600 {native.key}")


def test_a_named_key_file_is_never_created(native):
    assert_explains(Server(native, "memory:1M", key=native.path("typo")).refused(), "keygen")
    assert not os.path.exists(native.path("typo"))


def test_keygen_makes_a_working_key_and_never_overwrites(native):
    path = native.path("alice.psk")
    said = native.run([native.server_binary, "keygen", path]).log
    line = native.read_text(path)
    assert re.fullmatch("alice:[0-9a-f]{64}\n", line)
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    assert fingerprint(line) in said and line[6:22] not in said

    again = native.run([native.server_binary, "keygen", path], check=False)
    assert again.status == 1 and "never overwritten" in again.stderr
    assert native.read_text(path) == line
    assert "memory" in native.start_server("memory:1M", key=path).list(key=path).stdout
