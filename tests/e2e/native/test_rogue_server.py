"""A server that breaks the rules costs the client its connection, and nothing more."""

import json
import socket
from struct import pack

import nbd
import pytest

from harness import Client, KiB, assert_explains, finish, pattern, wire

NASTY = b"x\nforged\x1b[2J\"\xff"
ESCAPED = r'x\x0aforged\x1b[2J"\xff'


class RogueServer:
    """Runs with --no-auth, one step at a time, in the test's own thread."""

    def __init__(self, native):
        self.native = native
        self.listener = socket.create_server((native.address, 0))
        self.listener.settimeout(60)
        native.defer(self.listener.close)
        self.address = "tcp://{}:{}".format(*self.listener.getsockname())
        self.control = None

    def client(self):
        return Client(self.native, self.address, no_auth=True, read_only=True, queues=1,
                      queue_depth=wire.DEPTH).spawn()

    def accept(self):
        link = wire.TcpLink(self.listener.accept()[0])
        self.native.defer(link.socket.close)
        link.answer()
        return link

    def expect(self, kind):
        while wire.kind_of(message := self.control.receive()) == wire.PING:
            self.control.send(wire.number(wire.PONG, 0))
        assert wire.kind_of(message) == kind
        return message

    def greet(self):
        self.control = self.accept()
        self.expect(wire.HELLO)
        self.control.send(wire.server_hello())
        self.control.send(self.expect(wire.ECHO))

    def grant(self, opened=wire.opened()):
        self.greet()
        self.expect(wire.LOOKUP)
        self.control.send(wire.export())
        self.expect(wire.OPEN)
        self.control.send(opened)


@pytest.fixture
def server(native):
    return RogueServer(native)


@pytest.mark.parametrize("answer", [
    wire.export(block_bytes=0), wire.export(NASTY), wire.export()[:-1], wire.opened(),
    wire.header(99), wire.export()[:296], wire.export(logical=256), wire.export(logical=1536),
    wire.export(physical=3000)],
    ids=["no block size", "name", "short", "out of turn", "unknown", "no limits",
         "small sector", "odd sector", "odd physical block"])
def test_a_bad_answer_to_a_lookup_is_refused(server, answer):
    client = server.client()
    server.greet()
    server.expect(wire.LOOKUP)
    server.control.send(answer)
    assert client.wait() == 1
    assert_explains(client.log, "broke the protocol")


@pytest.mark.parametrize("fields", [
    {"queues": 0}, {"queues": 2}, {"queues": 17}, {"queues": 65},
    {"depth": 2**16}, {"staging_bytes": 0}, {"size": 2**63},
    {"message_bytes": 2**31}, {"message_count": 1}, {"flags": wire.OPENED_ENCRYPTED},
    {"features": wire.ADDRESSES}, {"features": wire.CHECKPOINTS}], ids=str)
def test_a_grant_that_could_not_work_is_refused(server, fields):
    client = server.client()
    server.grant(wire.opened(**fields))
    assert client.wait() == 1
    assert_explains(client.log, "broke the protocol")


def message(records):
    return wire.frame(wire.FRAME_MESSAGE, records)


def test_a_read_outlasts_bad_replies(server):
    data = pattern(4 * KiB)
    faults = [
        lambda tag: message(wire.reply(0xffff, payload=data)),
        lambda tag: message(wire.reply(tag, payload=data + data)),
        lambda tag: message(wire.reply(tag, claimed_bytes=2**32 - 1)),
        lambda tag: wire.frame(wire.FRAME_WRITE, data, key=256, offset=2**64 - 1),
        lambda tag: wire.frame(wire.FRAME_READ, key=256, length=len(data)),
    ]
    client = server.client()
    server.grant()
    lane = server.accept()
    disk = client.wait_until_ready().connect()
    buffer = nbd.Buffer(len(data))
    cookie = disk.aio_pread(buffer, 0)

    for fault in faults:
        lane.socket.sendall(fault(wire.request_of(lane.receive()).tag))
        assert lane.rest() == b""
        server.grant()
        lane = server.accept()
        server.control.send(wire.header(wire.FENCED) + server.expect(wire.FENCE)[8:])

    lane.send(wire.reply(wire.request_of(lane.receive()).tag, payload=data))
    finish((disk, cookie))
    assert buffer.to_bytearray() == data

    disk.aio_block_status(len(data), 0, lambda *extents: None)
    lane.send(wire.reply(wire.request_of(lane.receive()).tag, payload=pack("<II", 1, 0) * 1024))
    client.wait_for_log("payload does not fit its request", count=2)
    client.kill()


def test_a_servers_text_is_escaped(native, server):
    client = server.client()
    server.accept().send(wire.refusal(NASTY))
    assert client.wait() == 1
    assert ESCAPED in client.log and len(client.log.splitlines()) == 1

    listing = native.spawn([native.client_binary, "list", server.address, "--no-auth", "--json"])
    server.greet()
    for name in NASTY, b"":
        server.expect(wire.LIST)
        server.control.send(wire.export(name))
    assert listing.wait() == 0
    assert json.loads(listing.stdout)["exports"][0]["name"] == ESCAPED
