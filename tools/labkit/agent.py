"""Runs on a machine and does what `Channel`, on the host, asks of it.

Starting Python takes seconds under emulation, so it is started once for each boot. This file
stands alone, because it is copied into the guest.

A request is (number, operation, arguments) and runs in a thread of its own. The answers are
(number, event, value): first "result" or "error", then, for a process or a socket, further events.
"""

from __future__ import annotations

import marshal
import os
import select
import signal
import socket
import sys
import threading
from typing import Any

CHUNK_BYTES = 256 * 1024


def send_message(fd: int, message: tuple[int, str, Any]) -> None:
    body = marshal.dumps(message)
    write_all(fd, len(body).to_bytes(4, "little") + body)


def receive_message(fd: int) -> tuple[int, str, Any]:
    """Raises EOFError once the other end is gone."""
    length = int.from_bytes(read_exactly(fd, 4), "little")
    number, name, value = marshal.loads(read_exactly(fd, length))
    return number, name, value


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest):]


def read_exactly(fd: int, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        chunk = os.read(fd, min(length - len(data), CHUNK_BYTES))
        if not chunk:
            raise EOFError
        data += chunk
    return bytes(data)


class Agent:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.sending = threading.Lock()
        self.children_lock = threading.Lock()
        self.children: dict[int, int] = {}  # by request number: pids not yet reaped
        self.inputs: dict[int, int] = {}  # by request number: pipes to a child's stdin
        self.relaying = threading.Lock()
        self.outputs: dict[int, dict[int, str]] = {}  # by request number: its open pipes
        self.sockets: dict[int, socket.socket] = {}

    def serve(self) -> None:
        """Returns when the host goes away, leaving no child behind."""
        try:
            while True:
                request = receive_message(self.fd)
                threading.Thread(target=self.perform, args=request, daemon=True).start()
        except (EOFError, ConnectionError):
            for number in list(self.children):
                self.do_signal(0, number, signal.SIGKILL, True)

    def tell(self, number: int, event: str, value: Any = None) -> None:
        try:
            with self.sending:
                send_message(self.fd, (number, event, value))
        except ConnectionError:
            pass  # serve() notices too

    def perform(self, number: int, operation: str, arguments: tuple[Any, ...]) -> None:
        try:
            self.tell(number, "result", getattr(self, "do_" + operation)(number, *arguments))
        except OSError as error:
            self.tell(number, "error", (error.errno, error.strerror, error.filename))
        except Exception as error:
            self.tell(number, "error", (None, repr(error), None))

    def do_os(self, _: int, function: str, *arguments: Any) -> Any:
        return getattr(os, function)(*arguments)

    def do_stat(self, _: int, path: str) -> dict[str, Any]:
        status = os.stat(path)
        return {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}

    def do_read(self, _: int, path: str, offset: int, length: int) -> bytes:
        with open(path, "rb") as file:
            if offset:
                file.seek(offset)
            return file.read(length)

    def do_write(self, _: int, path: str, data: bytes, offset: int | None, mode: int) -> None:
        flags = os.O_CREAT | os.O_TRUNC if offset is None else 0
        fd = os.open(path, os.O_WRONLY | flags, mode)
        try:
            if offset:
                os.lseek(fd, offset, os.SEEK_SET)
            write_all(fd, data)
        finally:
            os.close(fd)

    def do_spawn(self, number: int, argv: list[str], env: dict[str, str]) -> int:
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        theirs, ours = (stdin[0], stdout[1], stderr[1]), (stdin[1], stdout[0], stderr[0])
        try:
            pid = os.posix_spawnp(
                argv[0], argv, {**os.environ, **env}, setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP),
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(theirs)])
        except OSError:
            for fd in ours:
                os.close(fd)
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        self.children[number] = pid
        self.inputs[number] = stdin[1]
        outputs = self.outputs[number] = {stdout[0]: "stdout", stderr[0]: "stderr"}
        threading.Thread(target=self.watch, args=(number, outputs), daemon=True).start()
        return pid

    def watch(self, number: int, outputs: dict[int, str]) -> None:
        """Relays a child's output and then its exit. A daemon may keep the pipes for longer."""
        exited = os.pidfd_open(self.children[number])
        while exited not in self.relay(number, outputs, [exited]):
            pass
        os.close(exited)
        with self.children_lock:
            _, status = os.waitpid(self.children.pop(number), 0)
        self.tell(number, "exit", os.waitstatus_to_exitcode(status))
        while outputs:
            self.relay(number, outputs, [])

    def relay(self, number: int, outputs: dict[int, str], others: list[int]) -> list[int]:
        """Waits for any descriptor, empties the pipes, and returns those that were ready."""
        ready: list[int] = select.select([*others, *outputs], [], [])[0]
        with self.relaying:
            for fd in self.forward(number):
                del outputs[fd]
                os.close(fd)
        return ready

    def forward(self, number: int) -> list[int]:
        """Sends on what is in a child's pipes now, and returns those that have ended."""
        outputs, ended = self.outputs[number], []
        for fd in select.select(list(outputs), [], [], 0)[0]:
            data = os.read(fd, CHUNK_BYTES)  # more than a pipe holds
            if data:
                self.tell(number, outputs[fd], data)
            else:
                ended.append(fd)
        return ended

    def do_catch_up(self, _: int, child: int) -> None:
        with self.relaying:
            self.forward(child)

    def do_feed(self, _: int, child: int, data: bytes, last: bool) -> None:
        try:
            write_all(self.inputs[child], data)
        except BrokenPipeError:
            pass  # the child need not read its input
        if last:
            os.close(self.inputs.pop(child))

    def do_signal(self, _: int, child: int, number: int, group: bool) -> None:
        with self.children_lock:
            if child in self.children:
                (os.killpg if group else os.kill)(self.children[child], number)

    def do_connect(self, number: int, path: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        self.sockets[number] = connection

    def do_receive(self, _: int, connection: int) -> bytes:
        return self.sockets[connection].recv(CHUNK_BYTES)

    def do_send(self, _: int, connection: int, data: bytes) -> None:
        if data:
            self.sockets[connection].sendall(data)
        else:
            self.sockets[connection].shutdown(socket.SHUT_WR)

    def do_close(self, _: int, connection: int) -> None:
        with self.sockets.pop(connection) as closing:
            closing.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    Agent(sys.stdin.fileno()).serve()
