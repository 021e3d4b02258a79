"""A client that sends whatever a test likes, over either link: tests/rogue/rogue_client.c."""

import secrets
import struct
from pathlib import Path

from labkit import wait_for

from . import wire

CONTROL, LANE, JOIN, WRITE, READ, READY, CONTROL_FAILED, LANE_FAILED = range(8)
NOTE = struct.Struct("=IIQQ")


class CutOff(Exception):
    """The link that was to bring an answer has failed instead."""


class Rogue:
    """Authenticated when created. It has one lane, unencrypted, and never hangs up by itself."""

    def __init__(self, server, key=None):
        node = server.node
        path = f"{node.tmpfs}/{node.unique('rogue')}"
        program = str(Path(node.binaries).parent / "tests/rogue_client")
        self.process = node.spawn([program, path, server.address, key or node.key])
        wait_for(lambda: "listening" in self.process.stderr or not self.process.running,
                 "the rogue client")
        self._socket = node.connect(path)
        self._socket.settimeout(60)
        self._events = self._socket.makefile("rb")
        node.defer(self._socket.close)
        node.defer(self._events.close)
        self._backlog = []
        self.session = secrets.token_bytes(16)
        self.grant = self.part = None
        self._await(READY, CONTROL_FAILED)

    def ask(self, message):
        """Sends a control message, and returns the answer."""
        self.tell(message)
        return self.listen()

    def tell(self, message):
        self._order(CONTROL, message)

    def listen(self):
        return self._await(CONTROL, CONTROL_FAILED)

    def open(self, export, flags=wire.OPEN_WRITE,
             features=wire.REQUIRED_FEATURES | wire.TAKES_GRANTS, **fields):
        """`part` is then the export's first, if that is granted from the start."""
        found = self.ask(wire.name(wire.LOOKUP, export.encode()))
        opened = self.ask(wire.open_(flags | wire.OPEN_PLAIN, self.session, features=features,
                                     **fields))
        self.grant = wire.grant_of(opened)
        if found[4] & wire.EXPORT_ONE_SIDED and features & wire.TAKES_GRANTS:
            self.part = wire.parts_of(self.listen()).get(0)
            self.tell(wire.usage(wire.USAGE_ANSWER))
        return self.join(self.grant.token)

    def join(self, token):
        self._order(JOIN, token)
        self._await(JOIN, LANE_FAILED)
        return self

    def request(self, records):
        """Sends a message on the lane, and returns the first reply's status and payload."""
        self._order(LANE, records)
        return wire.reply_of(self._await(LANE, LANE_FAILED))

    def write(self, region, offset, data):
        """Writes to the server's memory, and returns once the server has taken it."""
        self._order(WRITE, data, region.key, region.address + offset)
        assert self.request(wire.request(wire.CACHE, 0, 1))[0] == wire.OK

    def read(self, region, offset, length):
        self._order(READ, bytes(length), region.key, region.address + offset)
        return self._await(READ, LANE_FAILED)

    def wait_until_cut_off(self):
        self._await(LANE_FAILED, None)
        self._await(CONTROL_FAILED, None)

    def _order(self, kind, payload, key=0, address=0):
        self._socket.sendall(NOTE.pack(kind, key, address, len(payload)) + payload)

    def _await(self, wanted, failure):
        while True:
            for event in self._backlog:
                if event[0] == wanted:
                    self._backlog.remove(event)
                    return event[1]
                if event[0] == failure:
                    raise CutOff(event[1].decode(errors="replace"))
            note = self._events.read(NOTE.size)
            assert note, f"the rogue client has ended: {self.process!r}"
            kind, _, _, size = NOTE.unpack(note)
            self._backlog.append((kind, self._events.read(size)))
