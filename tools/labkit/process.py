"""A process on a machine. Its output is kept on the host, so it outlives a power-off."""

from __future__ import annotations

import shlex
import signal
import threading
from contextlib import suppress
from typing import Any, Callable

from .channel import DEFAULT_TIMEOUT, Channel
from .errors import CommandFailed, MachineDied, TimedOut

# Gets "stdout" or "stderr", and each piece of output as it arrives.
Echo = Callable[[str, bytes], None]


class Process:
    def __init__(self, channel: Channel, argv: list[str], env: dict[str, str],
                 echo: Echo | None = None) -> None:
        self.argv = argv
        self.status: int | None = None  # once it has exited; minus the signal that killed it
        self.lost = False  # its machine died under it
        self._channel = channel
        self._echo = echo
        self._output: list[tuple[str, bytes]] = []
        self._ended = threading.Event()
        self._handle, pid = channel.open("spawn", argv, env, listener=self._on_event)
        self.pid: int = pid

    def __repr__(self) -> str:
        state = "lost" if self.lost else "running" if self.running else f"status {self.status}"
        return f"{self._channel.name}$ {shlex.join(self.argv)} ({state})\n{self.log}"

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    @property
    def stdout(self) -> str:
        return self._text("stdout")

    @property
    def stderr(self) -> str:
        return self._text("stderr")

    @property
    def log(self) -> str:
        """Both streams so far, in the order of arrival."""
        return self._text("stdout", "stderr")

    def catch_up(self) -> None:
        """Returns once all that it has written so far is here."""
        if self.running:
            with suppress(MachineDied):
                self._channel.call("catch_up", self._handle)

    def feed(self, data: bytes, last: bool = False) -> None:
        self._channel.call("feed", self._handle, data, last, timeout=None)

    def signal(self, number: int, group: bool = False) -> None:
        """Does nothing to a process that has ended."""
        if self.running:
            self._channel.call("signal", self._handle, int(number), group)

    def kill(self) -> None:
        """Kills the process with its process group, and waits for it."""
        if self.running:
            self.signal(signal.SIGKILL, group=True)
            self.wait()

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT) -> int:
        if not self._ended.wait(timeout):
            raise TimedOut(f"still running after {timeout} s: {self!r}")
        if self.status is None:
            raise MachineDied(f"the machine died under {self!r}")
        return self.status

    def check(self, timeout: float | None = DEFAULT_TIMEOUT) -> Process:
        """Waits, and raises unless the process succeeded."""
        if self.wait(timeout) != 0:
            raise CommandFailed(repr(self))
        return self

    def _text(self, *streams: str) -> str:
        pieces = [data for stream, data in list(self._output) if stream in streams]
        return b"".join(pieces).decode(errors="replace")

    def _on_event(self, event: str, value: Any) -> None:
        if event == "exit":
            self.status = value
            self._ended.set()
        elif event == "died":
            self.lost = self.status is None
            self._ended.set()
        else:
            self._output.append((event, value))
            if self._echo:
                self._echo(event, value)
