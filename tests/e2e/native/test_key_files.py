"""The default key file, `keygen`, and adding, rotating and revoking keys."""

import json
import os
import re
import shutil
import stat

import pytest

from harness import Client, MiB, Server, assert_explains, because, wait_for_explanation
from harness.keys import fingerprint, join_keys, make_key
from harness.manual import blocks

PAGE = "docs/security.md"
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
    assert_explains(Client(native, server, **user).refused(), path, "does not exist", "add-key")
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


class Operator:
    """Runs the recipes of the manual beside a server."""

    def __init__(self, node):
        self.node = node
        self.server = node.start_server("other=memory:1M", "vm1=memory:1M", allow="tester")
        node.write(node.path("rdma-nbd-server"), f'#!/bin/sh\nexec {node.server_binary} "$@" '
                   f'--control {self.server.options["control"]}\n', mode=0o755)

    def run(self, commands, **options):
        return self.node.run(f"cd {self.node.directory}; PATH=.:$PATH\n{commands}", **options)

    def keys(self):
        return [(key["identity"], key["connections"])
                for key in json.loads(self.run("rdma-nbd-server keys --json").stdout)["keys"]]


def test_a_key_is_added_rotated_and_revoked_as_the_manual_says(native):
    operator, key = Operator(native), native.path("client.psk")
    server = operator.server
    bystander = native.start_client(server, export="other")
    add, _ = blocks(PAGE, "Adding a client")
    for _ in range(2):
        operator.run(add)
    old = native.read_text(native.path("alice.psk"))
    assert re.fullmatch("alice:[0-9a-f]{64}\n", old)
    shutil.copy(native.path("alice.psk"), key)
    alice = native.start_client(server, export="vm1", key=key,
                                control=f"{native.tmpfs}/client-alice.sock")
    disk = alice.connect()
    assert_explains(operator.run("rdma-nbd-server add-key alice twin.psk", check=False).stderr,
                    "has a key already", "--rotate")

    rotate, restart, drop_old = blocks(PAGE, "Rotating a key", FINGERPRINT=fingerprint(old))
    operator.run(rotate)
    assert operator.keys() == [("tester", 1), ("alice", 1), ("alice", 0)]
    shutil.copy(native.path("alice-new.psk"), key)
    operator.run(restart.replace("rdma-nbd-client", native.client_binary),
                 env={"RDMA_NBD_RUNTIME_DIR": native.tmpfs})
    server.wait_for(lambda: operator.keys()[1:] == [("alice", 0), ("alice", 1)], "the new key")
    operator.run(drop_old)
    disk = alice.connect()
    disk.pwrite(b"still", 0)
    assert "key-rejected" not in alice.log
    assert_explains(operator.run(add, check=False).stderr, "never overwritten")

    for _ in range(2):
        operator.run(blocks(PAGE, "Revoking a key")[0])
    wait_for_explanation(alice, because("key-rejected"), "add-key")
    assert operator.keys() == [("tester", 1)]
    assert "no such key" in operator.run("rdma-nbd-server revoke-key alcie", check=False).stderr
    assert "vm1" not in server.list().stdout
    assert bystander.status()["counters"]["reconnects"] == 0
    alice.kill()


def test_a_server_starts_and_admits_nobody_once_its_last_key_is_revoked(native):
    own = shutil.copy(native.key, native.path("server.psk"))
    server = native.start_server("memory:1M", key=own, allow="tester")
    client = native.start_client(server, read_only=True)
    native.write(own, "", mode=0o600)
    server.control("reload")
    wait_for_explanation(client, because("key-rejected"))
    client.kill()
    server.stop()
    server.start()
    assert_explains(Client(native, server).refused(), because("key-rejected"))
    assert_explains(Client(native, server, key=own).refused(), "holds no key")


def test_key_commands_keep_the_rest_of_a_file_and_need_no_server(native):
    lines = [f"\ufeffa:{'1' * 32}\r\n", "# b is next\r\n", f" b : {'2' * 32} # old\r\n",
             f"c:{'3' * 32}"]
    native.write(native.path("real"), "".join(lines).encode(), mode=0o600)
    os.symlink("real", native.path("link"))
    command = f"cd {native.directory}; RDMA_NBD_RUNTIME_DIR={native.tmpfs} {native.server_binary}"
    native.run(f"{command} revoke-key b --key link; {command} add-key d --key link")
    lines[2] = f"# revoked b: fingerprint {fingerprint('b:' + '2' * 32)}\r\n"
    assert native.read(native.path("real")) == (
        "".join(lines) + "\n" + native.read_text(native.path("d.psk"))).encode()


def test_nothing_suggests_a_file_of_several_keys_for_a_client(native):
    joined = join_keys(native, native.key, make_key(native, "bob"))
    server = native.start_server("memory:1M", key=joined)
    assert f"--key {joined}" not in server.log
    for options in {"key": make_key(native, "bob")}, {"no_auth": True}:
        refusal = Client(native, server, **options).refused()
        assert "add-key" in refusal and "copy" not in refusal
