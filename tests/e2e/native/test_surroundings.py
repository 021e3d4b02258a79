"""A log that nobody reads, a journal, a name with several addresses, and too few descriptors."""

import os
import re
import socket
from contextlib import suppress

import pytest

from harness import Client, MiB, Server, assert_explains, wait_for
from harness.hosts import verify


def with_stderr(path):
    return ["sh", "-c", f'exec "$@" 2>{path}', "sh"]


class FullLog:
    """A pipe with no room, until `drain`."""

    def __init__(self, native):
        self.path = native.path(native.unique("log"))
        os.mkfifo(self.path)
        self.fd = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        native.defer(os.close, self.fd)
        self.text = b""
        with suppress(BlockingIOError):
            while True:
                os.write(self.fd, b"\n" * 4096)

    def drain(self):
        with suppress(BlockingIOError):
            while True:
                self.text += os.read(self.fd, 1 << 16)
        return self.text.decode()


def test_a_full_log_holds_up_neither_program(native):
    logs = FullLog(native), FullLog(native)
    server = native.start_server(native.image(MiB), wrapper=with_stderr(logs[0].path))
    client = native.start_client(server, wrapper=with_stderr(logs[1].path))
    server.stop()
    server.start()
    verify(client)
    assert server.status()["exports"] and client.status()["paths"]
    assert client.status()["dropped_log_lines"] == 0
    wait_for(lambda: "reconnected after" in logs[1].drain(), "the lines that were kept")
    lines = logs[1].drain().strip().splitlines()
    assert "read-write" in lines[0], "they are out of order"


def test_lines_past_the_bound_are_dropped_and_counted(native):
    log = FullLog(native)
    names = [f"{number:0200}" for number in range(700)]
    server = native.start_server(*(f"{name}=memory:4K" for name in names), data_path="staged",
                                 wrapper=with_stderr(log.path))
    line_count = 3 * len(names) + 1
    counted = server.status()["dropped_log_lines"]
    dropped = int(wait_for(lambda: re.search(r"(\d+) log lines were dropped", log.drain()),
                           "the count")[1])
    assert dropped > 0 and len(log.drain().strip().splitlines()) - 1 + dropped == line_count
    assert counted == dropped == server.status()["dropped_log_lines"]
    metrics = server.control("status", prometheus=True).stdout
    assert re.search(rf"^rdma_nbd_server_dropped_log_lines_total{{.*}} {dropped}$", metrics, re.M)


def test_the_journal_gets_priorities_and_systemd_the_state(native):
    journal = native.path("journal")
    script = f'exec 2>>{journal}; JOURNAL_STREAM=$(stat -c %d:%i {journal}) exec "$@"'
    wrapper = ["sh", "-c", script, "sh"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(native.path("notify"))
        systemd.settimeout(60)
        server = native.start_server(native.image(MiB))
        client = native.start_client(server, wrapper=wrapper,
                                     env={"NOTIFY_SOCKET": native.path("notify")})

        def expect(state):
            while not systemd.recv(4096).startswith(b"STATUS=" + state):
                pass

        expect(b"connected")
        for end in server.stop, server.kill:
            end()
            expect(b"reconnecting: ")
            server.start()
            expect(b"connected")
        client.stop()
    lines = native.read_text(journal).splitlines()
    assert all(re.match("<[346]>(?!rdma-nbd)", line) for line in lines)
    assert [line[:3] for line in lines if "reconnecting for" in line] == ["<6>", "<4>"]


def test_an_inherited_journal_stream_is_ignored(native):
    server = native.start_server("memory:1M", env={"JOURNAL_STREAM": "1:1"})
    assert server.log.startswith("rdma-nbd-server: ")


@pytest.fixture
def with_hosts(native):
    native.write(native.path("hosts"), "127.0.0.2 many\n127.0.0.3 many\n127.0.0.4 many\n")
    return ["unshare", "--map-root-user", "--mount", "sh", "-c",
            f'mount --bind {native.path("hosts")} /etc/hosts && exec "$@"', "sh"]


@pytest.mark.parametrize("address", ["127.0.0.2", "127.0.0.4"])
def test_every_address_of_a_name_is_tried(native, with_hosts, address):
    port = native.free_port()
    server = native.start_server(native.image(MiB), listen=f"tcp://{address}:{port}")
    client = native.start_client(f"tcp://many:{port}", wrapper=with_hosts)
    server.stop()
    server.options["listen"] = f"tcp://127.0.0.3:{port}"
    server.start()
    verify(client)


def test_each_address_that_failed_is_named(native, with_hosts):
    message = Client(native, f"tcp://many:{native.free_port()}", wrapper=with_hosts).refused()
    assert_explains(message, "at 127.0.0.2: ", "at 127.0.0.3: ", "at 127.0.0.4: ")


@pytest.mark.parametrize("role", ["server", "client"])
def test_too_few_descriptors_name_that_limit_alone(native, role):
    server = native.start_server(native.image(MiB, name="theirs"))
    image = native.image(MiB)
    for limit in range(4, 100):
        # The leak check needs descriptors of its own.
        options = {"wrapper": ["prlimit", f"--nofile={limit}"],
                   "env": {"ASAN_OPTIONS": "detect_leaks=0"}}
        program = Server(native, image, **options) if role == "server" else Client(
            native, server, **options)
        program.spawn()
        wait_for(lambda: not program.running or native.exists(program.options["pidfile"]), "it")
        if program.running:
            program.kill()
            break
        assert program.wait() == 1
        assert program.log.strip().endswith("; raise 'ulimit -n', or LimitNOFILE= in the unit")
    assert 8 < limit < 99


def test_a_size_in_gb_gets_its_cure(native):
    assert_explains(Server(native, native.path("new"), size="1GB").refused(2), "write 1G for 1024")


def test_no_file_of_the_server_takes_the_place_of_a_closed_stderr(native):
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    server = native.start_server(native.image(MiB), wrapper=closing)
    assert {os.readlink(f"/proc/{server.pid}/fd/{fd}") for fd in range(3)} == {"/dev/null"}
