"""A peer that speaks another version of the protocol is told both, and additions are harmless."""

import socket
import struct

import pytest
from harness import Client, MiB, assert_explains, because, wire

# See docs/dev/protocol-tcp.md and docs/dev/protocol.md.
PREAMBLE = b"rdma-nbd" + struct.pack(">I", 1)
GREETING = b"rdnb".ljust(32, b"\0")
ACCEPTANCE = PREAMBLE + struct.pack(">I128x", 1)
HELLO_OF_VERSION_7 = struct.pack(">II12x", 1, 16) + struct.pack("<IIII", 1, 0, 7, 7)


def test_the_server_names_both(native):
    server = native.start_server(native.image(MiB), no_auth=True)
    with socket.create_connection((native.address, server.port), timeout=60) as peer:
        peer.sendall(PREAMBLE + GREETING)
        with peer.makefile("rb") as answers:
            assert answers.read(len(ACCEPTANCE)) == ACCEPTANCE
            peer.sendall(HELLO_OF_VERSION_7)
            _, length = struct.unpack(">II12x", answers.read(20))
            refusal = answers.read(length)[16:].rstrip(b"\0").decode()
    assert_explains(refusal, because("version-mismatch"), "version 7", "version 1")
    assert native.start_client(server).connect().get_size() == MiB


def test_the_client_names_both(native):
    with socket.create_server((native.address, 0)) as listener:
        listener.settimeout(60)
        target = f"tcp://{native.address}:{listener.getsockname()[1]}"
        client = Client(native, target, no_auth=True).spawn()
        with listener.accept()[0] as peer:
            assert peer.recv(44, socket.MSG_WAITALL) == PREAMBLE + GREETING
            peer.sendall(ACCEPTANCE)
            assert peer.recv(len(HELLO_OF_VERSION_7), socket.MSG_WAITALL)
            peer.sendall(HELLO_OF_VERSION_7)
            assert client.wait() == 1
    assert_explains(client.log, because("version-mismatch"), "version 7", "version 1")


def ping_and_hang_up(server, flags):
    with socket.create_connection((server.node.address, server.port)) as connection:
        link = wire.TcpLink(connection)
        assert link.call() == ""
        for message, answer in ((wire.hello(), wire.HELLO),
                                (wire.name(wire.LOOKUP, b""), wire.EXPORT),
                                (wire.open_(0), wire.OPENED),
                                (wire.number(wire.PING, 0, flags), wire.PONG)):
            link.send(message)
            assert wire.kind_of(link.receive()) == answer


@pytest.mark.parametrize("flags", [0, wire.PING_RESTARTING])
def test_an_announced_restart_is_no_warning(native, flags):
    server = native.start_server("memory:1M", no_auth=True)
    ping_and_hang_up(server, flags)
    server.wait_for_log("is restarting" if flags else "lost rogue")
    assert (server.status()["last_error"] is None) == bool(flags)
