"""Writes the binary part of the corpus into a directory: one well-formed input for each feature."""

import sys
from pathlib import Path
from struct import pack

import wire


def chunks(*parts):
    return b"".join(pack("<H", len(part)) + part for part in parts)


def tcp_framing():
    def frame(kind, length, key=0, offset=0):
        payload = b"" if kind == wire.FRAME_READ else b"x" * length
        return wire.frame(kind, payload, key, offset, length)

    first_key = 8192
    yield b"\x00" + frame(1, 8) + frame(2, 100, first_key, 3996) + frame(4, 64)
    yield b"\xff" + frame(2, 4096, first_key + 1) + frame(3, 4096, first_key + 2) + frame(1, 496)
    for key in range(first_key + 2, first_key + 6):
        yield b"\x03" + frame(2, 16, key)
    yield b"\x03" + frame(2, 2, first_key, 2**64 - 1)
    yield b"\x03" + frame(1, 497)


def nbd_handshake():
    def option(kind, data=b""):
        return b"IHAVEOPT" + pack(">II", kind, len(data)) + data

    def string(text):
        return pack(">I", len(text)) + text

    query = string(b"disk") + pack(">I", 1) + string(b"base:allocation")
    go = string(b"") + pack(">HHH", 2, 1, 3)
    for settings in b"\xfc", b"\x01", b"\x02":
        yield settings + pack(">I", 3) + b"".join(
            [option(3), option(8), option(9, query), option(10, query), option(6, go),
             option(7, go)])
    yield b"\x10" + pack(">I", 1) + option(99, b"unknown") + option(1, b"disk")
    yield b"\x10" + pack(">I", 1) + option(2)


def nbd_requests():
    def request(kind, offset=0, length=0, flags=0):
        return pack(">IHHQQI", 0x25609513, flags, kind, 1, offset, length)

    every_kind = b"".join([
        request(1, 512, 100, flags=1) + b"x" * 100, request(0, 0, 700000), request(3),
        request(4, 0, 4096), request(5, 0, 4096), request(6, 0, 4096, flags=2),
        request(7, 0, 8192, flags=8), request(0, 1, 10), request(2)])
    for settings in 0, 3, 7:
        yield bytes([settings, settings]) + every_kind
    yield b"\x03\xff" + request(0, 2**64 - 1, 2) + request(0, 2**21, 2) + request(1, 0, 2**20)


def encrypted_records():
    def record(kind, length, offset=0):
        return pack("<IIQ", kind, length, offset) + bytes(length + -length % 16)

    yield chunks(record(2, 100, 3996) + record(1, 24), record(1, 1))
    yield chunks(record(2, 100, 3997))
    yield chunks(record(1, 32)[:-1])


def step(action, link, message=b""):
    """As in puppet.h."""
    return bytes([action, link]) + chunks(message)


SEND, CONNECT, HANG_UP, WAIT, REFLECT = range(5)


def wire_server():
    def visit(link, *messages):
        return step(CONNECT, 0) + b"".join(step(SEND, link, each)
                                           for each in [wire.hello(), *messages])

    def open_(link, name, flags, **fields):
        return visit(link, wire.name(wire.LOOKUP, name), wire.open_(flags, **fields)) + step(
            CONNECT, 1)

    every_command = b"".join(step(SEND, 1, each) for each in [
        wire.request(wire.WRITE, 1, payload=b"x" * 100) + wire.request(wire.WRITE, 0, 9000, tag=1),
        wire.request(wire.READ, 0, 100, flags=wire.INLINE) + wire.request(wire.READ, 0, 9000, 1),
        wire.request(wire.FLUSH) + wire.request(wire.TRIM, 0, 4096, 1),
        wire.request(wire.ZERO, 0, 4096) + wire.request(wire.CACHE, 0, 4096, 1),
        wire.request(wire.EXTENTS, 0, 65536, extent_count=8)])
    goodbye = step(SEND, 0, wire.number(wire.PING, 5)) + step(SEND, 0, wire.header(wire.CLOSE))
    yield b"\0" + visit(0, wire.header(wire.ECHO), wire.name(wire.LIST, b""),
                        wire.name(wire.LIST, b"ro"), wire.name(wire.LOOKUP, b""))
    yield b"\0" + open_(0, b"rw", wire.OPEN_WRITE) + every_command + goodbye
    yield b"\0" + open_(0, b"rw", wire.OPEN_WRITE, queues=16, more_queues=1,
                        features=wire.REQUIRED_FEATURES | wire.MORE_QUEUES) + every_command
    for unfit in (wire.open_(0, features=0)[:232], wire.open_(0)[:232]):
        yield b"\0" + visit(0, wire.name(wire.LOOKUP, b"rw"), unfit)
    yield b"\0" + open_(0, b"rw", wire.OPEN_WRITE, serial=1) + every_command
    yield (b"\0" + open_(0, b"rw", wire.OPEN_WRITE,
                         features=wire.REQUIRED_FEATURES | wire.TAKES_GRANTS)
           + step(SEND, 0, wire.usage(wire.USAGE_ANSWER))
           + step(SEND, 0, wire.usage(reads=3, writes=1, weights=[3])) + every_command)
    yield b"\0" + visit(0, wire.test(), wire.number(wire.TEST_WRITTEN, 0), wire.test())
    yield b"\0" + open_(0, b"ro", 0) + every_command + step(WAIT, 50)
    yield (b"\0" + open_(0, b"rw", wire.OPEN_WRITE)
           + open_(2, b"rw", wire.OPEN_WRITE, generation=2, path=1)
           + step(SEND, 2, wire.number(wire.FENCE, 1))
           + open_(4, b"rw", wire.OPEN_WRITE | wire.OPEN_TAKEOVER, session=b"other"))
    yield (b"\1" + step(CONNECT, 0) + step(SEND, 0, wire.hello(authenticate=True))
           + step(SEND, 0, wire.header(wire.TLS) + b"\x16\3\1\0\4\1\0\0\0"))


def wire_client():
    def grant(link, features=wire.REQUIRED_FEATURES):
        return (step(SEND, link, wire.server_hello()) + step(REFLECT, link)
                + step(SEND, link, wire.export())
                + step(SEND, link, wire.opened(features=features)))

    def replies(link, first_tag=0):
        payloads = [b"x" * 100, b"", pack("<II", 4096, 0), b""]
        return b"".join(step(SEND, link, wire.reply(tag, payload=payload))
                        for tag, payload in enumerate(payloads) if tag >= first_tag)

    granted = grant(0, features=wire.REQUIRED_FEATURES | wire.TAKES_GRANTS) + step(
        SEND, 0, wire.grants((0, 1 << 20), flags=wire.GRANTS_WRITABLE))
    yield b"\0" + grant(0) + replies(1) + step(SEND, 0, wire.number(wire.PONG, 1 << 30))
    yield b"\0" + granted + replies(1, 2) + step(SEND, 0, wire.refusal(b"bye", reason=4))
    yield b"\0" + granted + step(SEND, 0, wire.grants((0, 0), flags=wire.GRANTS_WRITABLE))
    yield b"\0" + grant(0) + step(SEND, 0, wire.header(wire.CHECKPOINT) + wire.checkpoint(1))
    yield b"\0" + grant(0) + step(SEND, 1, wire.reply(0xffff))
    yield b"\0" + step(SEND, 0, wire.hello())
    yield (b"\0" + grant(0) + step(HANG_UP, 1) + step(WAIT, 9) + grant(2)
           + step(SEND, 2, wire.number(wire.FENCED, 1)) + replies(3))
    yield (b"\1" + step(SEND, 0, wire.server_hello(authenticate=True))
           + step(SEND, 0, wire.header(wire.TLS) + b"\x15\3\3\0\2\2\x28"))


def vhost():
    send, with_memory, with_event, store, complete, reconnect = range(6)

    def act(kind, data=b""):
        return pack("<BH", kind, len(data)) + data

    def message(kind, payload=b"", how=send):
        return act(how, pack("=III", kind, 9, len(payload)) + payload)

    def chain(*buffers):
        return b"".join(pack("<QIHH", address, size, flags | (i + 1 < len(buffers)), i + 1)
                        for i, (address, size, flags) in enumerate(buffers))

    region, inflight = pack("=4Q", 0, 1 << 16, 0, 0), pack("=QQHH4x", 4096, 1 << 16, 1, 8)
    start = (message(1) + message(16, pack("=Q", 0x922b)) + message(21, how=with_event)
             + message(2, pack("=Q", 1 << 29 | 1 << 26)) + message(24, pack("=III", 0, 60, 0))
             + message(31, inflight) + message(32, inflight, with_memory)
             + message(5, pack("=Q", 1) + region, with_memory)
             + message(6, pack("=QQ", 64, 3 << 15), with_memory) + message(8, pack("=II", 0, 8))
             + message(9, pack("=II4Q", 0, 1, 0, 512, 256, 512)) + message(10, bytes(8))
             + message(12, bytes(8), with_event))
    remap = message(38, bytes(8) + region) + message(37, bytes(8) + region, with_memory)
    for kind, data in ((0, (8192, 1024, 2)), (1, (8192, 1024, 0)), (4, (0, 0, 0)),
                       (8, (8192, 20, 2)), (11, (1040, 16, 0)), (13, (1040, 16, 0))):
        buffers = chain((1024, 16, 0), data, (4096, 1, 2))
        request = (act(store, b"\4" + pack("<IIQQII", kind, 0, 8, 8, 8, 0))
                   + act(store, b"\3" + buffers))
        indirect, restart = chain((768, 48, 4)), act(reconnect) + act(complete) + start
        for table, meanwhile in ((buffers, remap), (indirect, restart)):
            yield (start + request + act(store, b"\0" + table)
                   + act(store, b"\1" + pack("<HH", 0, 1))
                   + meanwhile + message(11, bytes(8)) + act(complete) + act(complete))


TARGETS = [tcp_framing, nbd_handshake, nbd_requests, encrypted_records, wire_server, wire_client,
           vhost]

if __name__ == "__main__":
    for target in TARGETS:
        directory = Path(sys.argv[1], target.__name__)
        directory.mkdir(parents=True)
        for number, seed in enumerate(target()):
            (directory / str(number)).write_bytes(seed)
