"""The control socket: its file, and callers that make mistakes."""

import json

from harness import assert_explains
from harness.programs import Server


def connect(program):
    connection = program.node.connect(program.options["control"])
    program.node.defer(connection.close)
    return connection


def test_it_replaces_only_a_dead_programs_socket(native):
    path = native.path("precious")
    native.write(path, b"data")
    assert_explains(Server(native, "memory:1M", control=path).refused(), "not a socket")
    assert native.read_text(path) == "data"

    server = native.start_server("memory:1M")
    assert_explains(Server(native, "memory:1M", control=server.options["control"]).refused(),
                    "in use")
    assert server.status()["pid"] == server.pid
    server.kill()
    assert server.start().status()["pid"] == server.pid
    server.stop()
    assert_explains(server.control("status", check=False).stderr, "no program listens")


def test_a_directory_that_others_can_write_to_is_not_used(native):
    directory = f"{native.tmpfs}/run"
    native.run(["mkdir", "-m", "777", directory])
    server = native.start_server("memory:1M", control=None, env={"RDMA_NBD_RUNTIME_DIR": directory})
    assert "no control socket" in server.log and native.os("listdir", directory) == []


def test_a_link_in_the_directory_leads_to_a_server_while_that_runs(native):
    directory = f"{native.tmpfs}/run"
    server = native.start_server("memory:1M")
    native.run(["mkdir", "-m", "700", directory])
    native.os("symlink", server.options["control"], f"{directory}/server-system.sock")

    def status():
        return native.run([native.server_binary, "status"], check=False,
                          env={"RDMA_NBD_RUNTIME_DIR": directory})

    assert str(server.pid) in status().check().stdout
    server.stop()
    assert_explains(status().stderr, "no server is running")


def test_a_bad_request_gets_an_error(native):
    server = native.start_server("memory:1M")
    for request, word in [(b"status\n", "JSON"), (b"[1]\n", "JSON"), (b'{"request": 1}\n', "JSON"),
                          (b'{"request": "\\u001bx"}\n', "\\x1bx"), (b" " * 65536, "too long")]:
        connection = connect(server)
        connection.sendall(request)
        assert_explains(json.loads(connection.recv(4096))["error"], word)
    wrong = native.run([native.client_binary, "status", "--control", server.options["control"]],
                       check=False)
    assert_explains(wrong.stderr, "rdma-nbd-server status")


def test_silent_callers_are_dropped_and_hold_up_no_io(native):
    client = native.serve("memory:1M")
    disk = client.connect()
    silent = [connect(client.server) for _ in range(40)]
    assert disk.pread(512, 0) == bytes(512)
    assert client.server.status()["healthy"]
    assert silent[0].recv(1) == b""
    assert client.status()["counters"]["reconnects"] == 0
