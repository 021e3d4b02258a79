"""The wire format and its TCP framing, for test peers and fuzz seeds. Imports nothing of ours."""

import socket
from collections import namedtuple
from struct import iter_unpack, pack, unpack, unpack_from

(HELLO, REFUSAL, TLS, ECHO, PING, PONG, LIST, LOOKUP, EXPORT, OPEN, OPENED, FENCE, FENCED, CLOSE,
 CLOSED, TEST, TEST_READY, TEST_WRITTEN, CHECKPOINT, GRANTS, USAGE) = range(1, 22)
READ, WRITE, FLUSH, TRIM, ZERO, CACHE, EXTENTS = range(7)
OK, IO_ERROR, INVALID, NO_SPACE, READ_ONLY = range(5)
INLINE = 0x80
ADDRESSES, CHECKPOINTS, TAKES_GRANTS, MORE_QUEUES = 1, 2, 4, 8
REQUIRED_FEATURES = ADDRESSES | CHECKPOINTS
HELLO_SELF_TEST = 2
EXPORT_ONE_SIDED, EXPORT_COMPLETE = 8, 96
PING_RESTARTING = 1
OPEN_WRITE, OPEN_TAKEOVER, OPEN_ENCRYPT, OPEN_PLAIN = 1, 2, 4, 8
OPENED_ENCRYPTED = GRANTS_WRITABLE = USAGE_ANSWER = 1
FRAME_MESSAGE, FRAME_WRITE, FRAME_READ, FRAME_RESPONSE = range(1, 5)
DEPTH = 4
SOME_ID = b"sixteen bytes id"

Grant = namedtuple("Grant", "features staging staging_bytes token")
Region = namedtuple("Region", "key address")
Request = namedtuple(
    "Request", "command flags tag length offset staging_offset buffer_key reserved extent_count")


def header(kind, flags=0):
    return pack("<II", kind, flags)


def kind_of(message):
    return unpack_from("<I", message)[0]


def hello(authenticate=False):
    return header(HELLO, authenticate) + pack("<II", 1, 1)


def server_hello(authenticate=False):
    return header(HELLO, authenticate | HELLO_SELF_TEST) + pack("<II", 1, 1)


def refusal(text, reason=1):
    return header(REFUSAL) + pack("<I4x768s", reason, text)


def number(kind, value, flags=0):
    return header(kind, flags) + pack("<Q", value)


def name(kind, text):
    return header(kind) + pack("256s", text)


def export(text=b"disk", size=1 << 20, block_bytes=4096, logical=512, physical=4096):
    return header(EXPORT, EXPORT_COMPLETE) + pack(
        "<16sQI4x256s16s5I4x16s", SOME_ID, size, block_bytes, text, SOME_ID, logical, physical,
        0, 0, 0, SOME_ID)


def checkpoint(serial=0):
    return pack("<16sQ", SOME_ID if serial else b"", serial)


def open_(flags, session=SOME_ID, generation=1, path=0, queues=1, holder=b"rogue",
          features=REQUIRED_FEATURES, serial=0, more_queues=0):
    return header(OPEN, flags) + pack(
        "<Q16sQ16sQQQ6I128s", features, session, generation, session, 1, 0, 0, path, queues,
        DEPTH, 65536, 8, more_queues, holder) + checkpoint(serial)


def opened(flags=0, size=1 << 20, staging_bytes=1 << 20, queues=1, depth=DEPTH,
           message_bytes=65536, message_count=8, notice=b"", features=REQUIRED_FEATURES):
    return header(OPENED, flags) + pack(
        "<Q16s16sQQ12x5I384s512s8xQ120x", features, SOME_ID, SOME_ID, 1, size, staging_bytes,
        queues, depth, message_bytes, message_count, SOME_ID, notice, 1 << 41) + checkpoint()


def grant_of(message):
    """The first lane of an OPENED."""
    features, staging_bytes, token, staging_key = unpack_from("<8xQ60xI16x16sI", message)
    staging, = unpack_from("<Q", message, 1000)
    return Grant(features, Region(staging_key, staging), staging_bytes, token)


def grants(*parts, flags=0, part_shift=20, why_staged=b""):
    """Each part is an offset and a size, which is 0 to recall it."""
    return header(GRANTS, flags) + pack("<II512s", len(parts), part_shift, why_staged) + b"".join(
        pack("<QQII", offset, (1 << 40) + offset, size, 1) for offset, size in parts)


def parts_of(message):
    """What a GRANTS message says of each offset: a Region, or None for a recall."""
    assert kind_of(message) == GRANTS
    return {offset: Region(key, address) if size else None
            for offset, address, size, key in iter_unpack("<QQII", message[528:])}


def usage(flags=0, reads=0, writes=0, weights=(), slot_count=None):
    return header(USAGE, flags) + pack(f"<4QI4x{len(weights)}H", reads, writes, reads * 4096,
                                       writes * 4096, slot_count or len(weights), *weights)


def test(size=64 << 10, layout=0):
    return header(TEST) + pack("<QIII4x", 1 << 40, 1, size, layout)


def padded(payload):
    return payload + bytes(-len(payload) % 8)


def request(command, offset=0, length=0, tag=0, flags=0, staging_offset=0, extent_count=0,
            payload=None):
    if payload is not None:
        flags, length = flags | INLINE, length or len(payload)
    return pack("<BBHIQ4I", command, flags, tag, length, offset, staging_offset, 0, 0,
                extent_count) + padded(payload or b"")


def request_of(message):
    return Request(*unpack_from("<BBHIQ4I", message))


def reply(tag, status=OK, payload=b"", claimed_bytes=None):
    return pack("<HHI8x", tag, status, claimed_bytes or len(payload)) + padded(payload)


def reply_of(message):
    """The status and the payload of the first reply."""
    status, size = unpack_from("<2xHI", message)
    return status, message[16:16 + size]


def frame(kind, payload=b"", key=0, offset=0, length=None):
    return pack(">IIIQ", kind, length or len(payload), key, offset) + payload


class TcpLink:
    """One end of a TCP link, blocking. The peer's hang-up raises ConnectionError."""

    def __init__(self, connection):
        self.socket = connection
        connection.settimeout(60)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def take(self, size):
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            if not more:
                raise ConnectionError("the peer has hung up")
            data += more
        return data

    def call(self):
        """Asks for a control link, and returns the verdict."""
        self.socket.sendall(b"rdma-nbd" + pack(">I32s", 1, b"rdnb"))
        return self.verdict()

    def verdict(self):
        """Why the link was rejected; empty if it was accepted."""
        return self.take(144)[16:].rstrip(b"\0").decode()

    def answer(self):
        self.take(44)
        self.socket.sendall(b"rdma-nbd" + pack(">II128x", 1, 1))

    def send(self, message):
        self.socket.sendall(frame(FRAME_MESSAGE, message))

    def receive(self):
        kind, length = unpack(">II12x", self.take(20))
        assert kind == FRAME_MESSAGE
        return self.take(length)

    def rest(self):
        """All that comes until the peer hangs up."""
        data = b""
        try:
            while True:
                data += self.take(1)
        except ConnectionError:
            return data
