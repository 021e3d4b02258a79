"""The host's end of the conversation with an agent; agent.py describes the messages."""

from __future__ import annotations

import itertools
import queue
import socket
import threading
from typing import Any, Callable

from .agent import receive_message, send_message
from .errors import LabError, MachineDied, TimedOut

# Generous, since a guest may share its CPUs with much else. It only bounds a hang.
DEFAULT_TIMEOUT = 120.0

Listener = Callable[[str, Any], None]


class Channel:
    """Any thread may make calls. Listeners get the event "died" when the agent goes away."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.name = name
        self.alive = True
        self._connection = connection
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        self._answers: dict[int, queue.SimpleQueue[tuple[str, Any]]] = {}
        self._listeners: dict[int, Listener] = {}
        self._reader = threading.Thread(target=self._dispatch, daemon=True)
        self._reader.start()

    def call(self, operation: str, *arguments: Any, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        return self._request(next(self._numbers), operation, arguments, timeout)

    def open(self, operation: str, *arguments: Any,
             listener: Listener | None = None) -> tuple[int, Any]:
        """Makes a call that creates something. Returns its handle and the call's result."""
        number = next(self._numbers)
        if listener:
            self._listeners[number] = listener
        return number, self._request(number, operation, arguments, DEFAULT_TIMEOUT)

    def close(self) -> None:
        self._connection.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        with self._sending:
            self._connection.close()

    def _request(self, number: int, operation: str, arguments: tuple[Any, ...],
                 timeout: float | None) -> Any:
        answers = self._answers[number] = queue.SimpleQueue()
        try:
            self._send((number, operation, arguments))
            event, value = answers.get(timeout=timeout)
        except queue.Empty:
            raise TimedOut(f"{self.name} did not answer '{operation}' in {timeout} s") from None
        finally:
            del self._answers[number]
        if event == "died":
            raise MachineDied(f"{self.name} died during '{operation}'")
        if event == "error":
            raise OSError(*value) if value[0] else LabError(f"{self.name}: {value[1]}")
        return value

    def _send(self, message: tuple[int, str, Any]) -> None:
        with self._sending:
            try:
                if self.alive:
                    return send_message(self._connection.fileno(), message)
            except ConnectionError:
                pass
        raise MachineDied(f"{self.name} is not running")

    def _dispatch(self) -> None:
        try:
            while True:
                number, event, value = receive_message(self._connection.fileno())
                if event not in ("result", "error"):
                    self._listeners[number](event, value)
                elif answers := self._answers.get(number):
                    answers.put((event, value))
        except (EOFError, ConnectionError):
            pass
        finally:
            self.alive = False
            for listener in list(self._listeners.values()):
                listener("died", None)
            for answers in list(self._answers.values()):
                answers.put(("died", None))
