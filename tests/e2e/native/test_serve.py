"""How `serve` is started: in the background, or by whoever holds its socket."""

import os
import re
import signal

from harness import Client, MiB, Server, assert_explains, pattern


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
        assert [os.readlink(f"/proc/{pid}/{name}") for name in ("cwd", "fd/2")] == ["/", "/dev/null"]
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
