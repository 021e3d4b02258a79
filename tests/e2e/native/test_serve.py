"""How `serve` is started: in the background, or by whoever holds its socket."""

import os
import re
import signal
import sys

import pytest

from harness import Client, MiB, Server, assert_explains, pattern
from harness.manual import blocks


def test_background_returns_once_the_socket_serves(native):
    server = Server(native, native.image(data=pattern(MiB)))
    client = Client(native, server, background=True, wait="60s", socket="relative.sock",
                    wrapper=["env", "--chdir", native.tmpfs]).spawn()
    client.wait_for_log(str(server.port))
    assert client.running
    server.start()
    assert client.wait() == 0 and "serving nbd+unix" in client.log
    pid = int(native.read_text(client.options["pidfile"]))
    try:
        client.options["socket"] = f"{native.tmpfs}/relative.sock"
        assert client.connect().pread(512, 0) == pattern(MiB)[:512]
        assert os.getsid(pid) == pid
        assert os.readlink(f"/proc/{pid}/cwd") == "/"
        assert os.readlink(f"/proc/{pid}/fd/2") == "/dev/null"
    finally:
        os.kill(pid, signal.SIGTERM)
    native.wait_for(lambda: not os.path.exists(client.options["pidfile"]), "the client to end")
    assert not os.path.exists(client.socket)


def test_background_fails_as_the_client_does(native):
    server = native.start_server(native.image(MiB))
    assert "nothing" in Client(native, server, export="nothing", background=True).refused()
    assert_explains(Client(native, server, background=True, run="true").refused(2), "--background")


def test_the_server_names_its_port_and_both_commands(native):
    server = native.start_server(native.image(MiB))
    assert f"port {server.port}" in server.log
    attach, serve = re.findall(r"rdma-nbd-client (?:attach|serve) (.*)", server.log)
    assert serve == f"{attach} --socket disk.sock"
    native.run(f"cd {native.tmpfs}; {native.client_binary} serve {serve} --state-dir state "
               "--control control --run 'nbdinfo \"$uri\"'")


def test_nbdcopy_runs_a_client_of_its_own(native):
    server = native.start_server("data=" + native.image(data=pattern(MiB)))
    private = f"--key {native.key} --state-dir state --control {native.tmpfs}/control ]"
    line = blocks("docs/client.md", "Socket activation", HOST=server.address)[0]
    line = line.replace("]", private)
    native.run(f"cd {native.directory}; PATH={native.binaries}:$PATH; {line}")
    assert native.read(native.path("data.img")) == pattern(MiB)

    native.write(native.path("data.img"), pattern(MiB, seed=2))
    native.run(f"cd {native.directory}; nbdcopy -- data.img [ {native.client_binary} serve "
               f"{server.address} {private}")
    assert native.read(native.path("disk")) == pattern(MiB, seed=2)
    assert server.status()["exports"][0]["sessions"] == []


ACTIVATE = """
import os, socket, sys
listening = {}
listening.listen()
os.dup2(listening.fileno(), 3)
os.set_inheritable(3, True)
os.execve(sys.argv[1], sys.argv[1:], dict(os.environ, LISTEN_FDS="1", LISTEN_PID=str(os.getpid())))
"""


def activated(native, server, listening, **options):
    return Client(native, server, socket=None, **options,
                  wrapper=[sys.executable, "-c", ACTIVATE.format(listening)])


def test_an_activated_socket_stays_its_owners(native):
    server, path = native.start_server(native.image(MiB)), f"{native.tmpfs}/theirs"
    client = activated(native, server, f"socket.socket(socket.AF_UNIX); listening.bind('{path}')")
    assert client.start().status()["socket"] == path
    client.options["socket"] = path
    assert client.connect().get_size() == MiB
    client.stop()
    assert os.path.exists(path)


@pytest.mark.parametrize("listening, options, advice", [
    ("socket.create_server(('127.0.0.1', 0))", {}, "ListenStream=PATH"),
    ("socket.socket(socket.AF_UNIX); listening.bind('')", {"socket_mode": "666"}, "SocketMode="),
], ids=["tcp", "mode"])
def test_activation_that_cannot_be_honoured_is_refused(native, listening, options, advice):
    server = native.start_server(native.image(MiB))
    assert_explains(activated(native, server, listening, **options).refused(2), advice)


def test_the_uri_of_a_socket_in_a_deep_directory_works_from_anywhere(native):
    deep = native.path("d" * 110)
    os.mkdir(deep)
    client = Client(native, native.start_server("memory:1M"), socket="disk.sock",
                    run='cd /; nbdinfo --size "$uri"', wrapper=["env", "--chdir", deep])
    assert client.spawn().wait() == 0 and client.process.stdout == f"{MiB}\n"
