"""A network cable between two guests, which stays in place while they are off."""

from __future__ import annotations

import select
import socket
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .guest import Guest

# The networks reserved for documentation, one for each of a guest's cables.
NETWORKS = ("192.0.2", "198.51.100", "203.0.113")


class Port:
    """One end of a cable: a datagram socket that the guest's QEMU borrows."""

    def __init__(self, cable: Cable, end: socket.socket) -> None:
        self.cable = cable
        self.socket = end
        self._discarder: threading.Thread | None = None
        self._listening = threading.Event()

    def go_deaf(self) -> None:
        """Discards frames, so that none waits for a guest that is off."""
        if not self._discarder:
            self._listening.clear()
            self._discarder = threading.Thread(target=self._discard, daemon=True)
            self._discarder.start()

    def listen(self) -> None:
        if self._discarder:
            self._listening.set()
            self._discarder.join()
            self._discarder = None

    def _discard(self) -> None:
        while not self._listening.is_set():
            if select.select([self.socket], [], [], 0.05)[0]:
                with suppress(BlockingIOError):
                    self.socket.recv(1, socket.MSG_DONTWAIT)


class Cable:
    """Joins two guests that are off. Their Nth cable is interface labN, device rxeN or siwN."""

    def __init__(self, first: Guest, second: Guest) -> None:
        assert len(first.ports) == len(second.ports) and first.number != second.number
        self.index = len(first.ports)
        self.guests = (first, second)
        self.plugged = True
        for guest, end in zip(self.guests, socket.socketpair(type=socket.SOCK_DGRAM)):
            port = Port(self, end)
            port.go_deaf()
            guest.ports.append(port)

    def pull(self) -> None:
        """Both ends lose their carrier, and no frame passes."""
        self._set(plugged=False)

    def plug(self) -> None:
        self._set(plugged=True)

    def _set(self, plugged: bool) -> None:
        self.plugged = plugged
        for guest in self.guests:
            if guest.alive:
                guest.update_carriers()
