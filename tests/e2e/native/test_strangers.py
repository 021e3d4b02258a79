"""What a peer without a key can do to a server, and what limits a peer with one."""

import socket

import pytest

from harness import Client, MiB, assert_explains, because, wait_for_explanation, wire
from harness.rogue import CutOff, Rogue
from harness.wiretap import TO_SERVER, Wiretap

HANDSHAKES_OF_HOST_MAX = 128


def connect(server, source="127.0.0.1"):
    connection = socket.create_connection((server.node.address, server.port),
                                          source_address=(source, 0))
    server.node.defer(connection.close)
    return wire.TcpLink(connection)


def test_a_replayed_handshake_is_refused(native):
    server = native.start_server("memory:1M")
    tap = Wiretap(server)
    native.start_client(tap.target).stop()

    replay = connect(server)
    replay.socket.sendall(tap.streams[TO_SERVER][0])
    assert replay.verdict() == ""
    while wire.kind_of(answer := replay.receive()) != wire.REFUSAL:
        assert wire.kind_of(answer) in (wire.HELLO, wire.TLS)
    replay.socket.close()
    wait_for_explanation(server, because("key-rejected"), "replayed")
    assert b"authentication failed" in answer and native.key.encode() not in answer
    assert server.log.count("has connected") == 1


@pytest.mark.parametrize("question", [wire.name(wire.LIST, b""), wire.name(wire.LOOKUP, b""),
                                      wire.open_(0), wire.test()],
                         ids=["list", "lookup", "open", "test"])
def test_nothing_is_answered_before_authentication(native, question):
    server = native.start_server("memory:1M")
    for greeting in [], [wire.hello(authenticate=True)]:
        link = connect(server)
        assert link.call() == ""
        for message in greeting:
            link.send(message)
            link.receive()
        link.send(question)
        answer = link.receive()
        assert wire.kind_of(answer) == wire.REFUSAL and b"out of turn" in answer
        link.socket.close()


def test_unfinished_handshakes_are_limited_in_number_and_time(native):
    client = native.serve("memory:1M")
    server, disk = client.server, client.connect()
    silent = connect(server, "127.0.0.2")
    assert silent.call() == ""
    for _ in range(HANDSHAKES_OF_HOST_MAX - 1):
        assert connect(server, "127.0.0.2").call() == ""
    assert_explains(connect(server, "127.0.0.2").call(), because("server-busy"), 128, "one host")
    assert "memory" in server.list().stdout

    for _ in range(HANDSHAKES_OF_HOST_MAX):
        connect(server, "127.0.0.3").call()
    assert_explains(server.list(check=False).stderr, because("server-busy"), 256)
    disk.pwrite(b"still served", 0)

    assert silent.rest() == b""
    server.wait_for_log("did not finish connecting within 5")
    assert "memory" in server.list(wait="30s").stdout
    assert "reconnect" not in client.log


def test_an_oversized_message_ends_the_connection(native):
    server = native.start_server("memory:1M")
    link = connect(server)
    link.call()
    link.socket.sendall(wire.frame(wire.FRAME_MESSAGE, length=2**32 - 1))
    assert link.rest() == b""
    server.wait_for_log("a message of 4294967295 bytes")


@pytest.mark.parametrize("limit, code, flag", [
    ({"max_clients": 1}, "too-many-clients", "--max-clients"),
    ({"max_buffers": "900K"}, "no-server-memory", "--max-buffers")])
def test_the_client_too_many_is_refused(native, limit, code, flag):
    server = native.start_server("memory:1M", **limit)
    first = native.start_client(server, queues=1)
    reader = Client(native, server, read_only=True, shared=True)
    assert_explains(reader.refused(), because(code), flag)
    wait_for_explanation(server, because(code), flag)
    assert first.connect().pread(MiB, 0) == bytes(MiB)
    assert "reconnect" not in first.log


def test_a_clients_text_is_escaped(native):
    server = native.start_server("memory:1M")
    text = b"x\nforged\x1b[2J\xff"
    Rogue(server).open("memory", holder=text)
    with pytest.raises(CutOff):
        Rogue(server).ask(wire.name(wire.LOOKUP, text))
    server.wait_for_log(r"x\x0aforged\x1b[2J\xff", count=2)
    assert "\nforged" not in server.log and "\x1b" not in server.log
