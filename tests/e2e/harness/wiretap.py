"""A relay that records what passes, and can flip a bit."""

import threading
from collections import defaultdict

from .relay import Relay

TO_SERVER, TO_CLIENT = DIRECTIONS = "to the server", "to the client"


class Wiretap(Relay):
    def __init__(self, server):
        # By direction, then by connection, counted from 0.
        self.streams = {direction: defaultdict(bytearray) for direction in DIRECTIONS}
        self._flip = None
        self._recording = threading.Lock()
        super().__init__(server)

    def has_seen(self, data, direction):
        with self._recording:
            return any(data in stream for stream in self.streams[direction].values())

    def flip_a_bit(self, direction, connection, distance):
        """Damages the byte that comes this far ahead in a connection."""
        with self._recording:
            stream = self.streams[direction][connection]
            self._flip = (stream, len(stream) + distance)

    def pass_on(self, sender, data):
        with self._recording:
            stream = self.streams[DIRECTIONS[sender % 2]][sender // 2]
            stream += data
            if self._flip and self._flip[0] is stream and self._flip[1] < len(stream):
                stream[self._flip[1]] ^= 1
                self._flip = None
            return stream[-len(data):]
