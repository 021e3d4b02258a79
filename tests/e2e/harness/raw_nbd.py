"""An NBD client on a plain socket, for saying what libnbd would not."""

import struct
from collections import namedtuple
from contextlib import suppress

OPTION_MAGIC = b"IHAVEOPT"
EXPORT_NAME, ABORT, LIST, STARTTLS, INFO, GO, STRUCTURED_REPLY = 1, 2, 3, 5, 6, 7, 8
LIST_META_CONTEXT, SET_META_CONTEXT, EXTENDED_HEADERS = 9, 10, 11
ACK, REP_SERVER, REP_INFO, REP_META_CONTEXT = 1, 2, 3, 4
ERR_UNSUP, ERR_POLICY, ERR_INVALID, ERR_UNKNOWN, ERR_TOO_BIG = (
    (1 << 31) + number for number in (1, 2, 3, 6, 9))
READ, WRITE, DISC, FLUSH, TRIM, CACHE, WRITE_ZEROES, BLOCK_STATUS = range(8)
FUA, NO_HOLE, DF, REQ_ONE, FAST_ZERO = 1, 2, 4, 8, 16

Reply = namedtuple("Reply", "cookie error data chunk_count")


def string(text):
    return struct.pack(">I", len(text)) + text


def go_data(name=b"", *infos):
    return string(name) + struct.pack(f">{1 + len(infos)}H", len(infos), *infos)


def context_data(*queries, name=b""):
    return string(name) + struct.pack(">I", len(queries)) + b"".join(map(string, queries))


class RawNbd:
    def __init__(self, client, flags=3):
        self.socket = client.raw_connection()
        self.socket.settimeout(60)
        self.pending = {}
        self.next_cookie = 1
        assert self.receive(18) == b"NBDMAGIC" + OPTION_MAGIC + b"\0\3"
        self.send(struct.pack(">I", flags))

    def send(self, data):
        self.socket.sendall(data)

    def receive(self, length):
        data = bytearray()
        while len(data) < length:
            part = self.socket.recv(min(length - len(data), 1 << 20))
            assert part, "the server closed the connection"
            data += part
        return bytes(data)

    def is_closed(self):
        """Waits for the next byte, or for the end."""
        with suppress(ConnectionResetError):
            return self.socket.recv(1) == b""
        return True

    def send_option(self, option, data=b""):
        self.send(OPTION_MAGIC + struct.pack(">II", option, len(data)) + data)

    def option(self, option, data=b""):
        """The replies as (type, data), up to the acknowledgement or error."""
        self.send_option(option, data)
        replies = []
        while not replies or ACK < replies[-1][0] < ERR_UNSUP:
            magic, echo, kind, length = struct.unpack(">QIII", self.receive(20))
            assert (magic, echo) == (0x3E889045565A9, option)
            replies.append((kind, self.receive(length)))
        return replies

    def outcome(self, option, data=b""):
        return self.option(option, data)[-1][0]

    def go(self, structured=False):
        if structured:
            assert self.outcome(STRUCTURED_REPLY) == ACK
            assert self.outcome(SET_META_CONTEXT, context_data(b"base:allocation")) == ACK
        assert self.outcome(GO, go_data()) == ACK
        return self

    def header(self, command, offset=0, length=0, flags=0):
        """The bytes of a request, whose reply is expected from now on."""
        cookie, self.next_cookie = self.next_cookie, self.next_cookie + 1
        self.pending[cookie] = (command, offset, length, [])
        return struct.pack(">IHHQQI", 0x25609513, flags, command, cookie, offset, length)

    def call(self, command, offset=0, length=0, flags=0, payload=None):
        if payload is None:
            payload = b"\xee" * length if command == WRITE else b""
        self.send(self.header(command, offset, length, flags) + payload)
        return self.reply()

    def reply(self):
        """The next request to be answered in full."""
        while True:
            magic, word, cookie = struct.unpack(">IIQ", self.receive(16))
            command, offset, length, chunks = self.pending[cookie]
            if magic == 0x67446698:
                del self.pending[cookie]
                has_data = command == READ and word == 0
                return Reply(cookie, word, self.receive(length if has_data else 0), 0)
            assert magic == 0x668E33EF
            payload = self.receive(*struct.unpack(">I", self.receive(4)))
            is_done, kind, error = word >> 16, word & 0xFFFF, 0
            if kind == 1:
                assert struct.unpack(">Q", payload[:8])[0] == offset + sum(map(len, chunks))
                chunks.append(payload[8:])
            elif kind == 5:
                chunks.append(payload[4:])
            else:
                assert kind == 0x8001 and is_done
                error, message_length = struct.unpack(">IH", payload[:6])
                assert error != 0 and len(payload) == 6 + message_length
            if is_done:
                del self.pending[cookie]
                return Reply(cookie, error, b"".join(chunks), len(chunks))

    def replies(self):
        """All that are due, in the order of their requests."""
        return sorted(self.reply() for _ in range(len(self.pending)))
