"""A stand-in for ssh, which runs its command in a guest."""

import socket
import sys
import threading
from contextlib import suppress

from labkit import MachineDied

# It hands its input and output, which are one socket, to the test, and lasts as long as that is
# in use.
PROGRAM = """#!{python} -I
import socket, sys
line = socket.socket(socket.AF_UNIX)
line.connect({path!r})
socket.send_fds(line, ["\\0".join(sys.argv[1:]).encode()], [0])
line.recv(1)
"""


def fake_ssh(native, **hosts):
    """Returns a program that takes one of these names and a command."""
    program, path = native.path("ssh"), f"{native.tmpfs}/ssh.sock"
    native.write(program, PROGRAM.format(python=sys.executable, path=path), mode=0o755)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    native.defer(listener.close)

    def log_in():
        line = listener.accept()[0]
        request, (fd,), _, _ = socket.recv_fds(line, 1 << 16, 1)
        name, command = request.decode().split("\0")
        with line, socket.socket(fileno=fd) as stream, suppress(MachineDied):
            relay(hosts[name].machine, command, stream)

    for _ in hosts:
        threading.Thread(target=log_in, daemon=True).start()
    return program


def relay(machine, command, stream):
    def pass_on(name, data):
        if name == "stdout":
            with suppress(ConnectionError):
                stream.sendall(data)

    process = machine.spawn(command, input=None, echo=pass_on)
    while data := stream.recv(1 << 16):
        process.feed(data)
    process.feed(b"", last=True)
    process.wait()
