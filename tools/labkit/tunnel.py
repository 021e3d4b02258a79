"""Carries a connection to a guest's Unix socket through the agent's channel."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress

from .agent import CHUNK_BYTES
from .channel import Channel
from .errors import LabError


def open_tunnel(channel: Channel, path: str) -> socket.socket:
    """Returns the near end. Closing either end closes the other."""
    handle, _ = channel.open("connect", path)
    theirs, ours = socket.socketpair()

    def carry_inwards() -> None:
        with suppress(OSError, LabError):
            while data := ours.recv(CHUNK_BYTES):
                channel.call("send", handle, data, timeout=None)
        with suppress(OSError, LabError):
            channel.call("send", handle, b"")

    def carry_outwards() -> None:
        with suppress(OSError, LabError):
            while data := channel.call("receive", handle, timeout=None):
                ours.sendall(data)
        with suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        with suppress(OSError, LabError):
            channel.call("close", handle)
        inwards.join()
        ours.close()

    inwards = threading.Thread(target=carry_inwards, daemon=True)
    inwards.start()
    threading.Thread(target=carry_outwards, daemon=True).start()
    return theirs
