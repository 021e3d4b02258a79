"""A machine as one test has it: with directories of its own, and everything undone at the end."""

import collections
import os
import re
import secrets
import shutil
import socket
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from labkit import LabError

from .load import Load, StrictLoad
from .programs import Client, Server

CHECKOUT = Path(__file__).resolve().parents[3]
SANITIZER_REPORT = re.compile(r"\w+Sanitizer|runtime error:")
SANITIZER_OPTIONS = {"UBSAN_OPTIONS": "print_stacktrace=1:halt_on_error=1",
                     "TSAN_OPTIONS": "atexit_sleep_ms=0"}


def binaries_directory(variable, default):
    return str(Path(os.environ.get(variable) or CHECKOUT / default).resolve())


class Trial:
    """What the nodes of one test share."""

    def __init__(self):
        self.key_line = f"tester:{secrets.token_hex(32)}\n"
        self.processes = []
        self.nodes = []
        self.undo = ExitStack()
        self.counts = collections.Counter()
        self.hung = False

    @contextmanager
    def watchdog(self, seconds):
        """Frees a test that hangs, even inside libnbd, by ending all that it can wait for."""
        def end_everything():
            self.hung = True
            for node in self.nodes:
                node.end_processes()
        timer = threading.Timer(seconds, end_everything)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def finish(self, passed):
        """After a pass everything must stop cleanly. After a failure it is simply ended."""
        clean = False
        try:
            if passed:
                self.undo.close()
                clean = True
        finally:
            for node in self.nodes:
                node.release(clean)
        assert not self.hung, "the test hung, so its processes were killed"
        for process in self.processes:
            assert not SANITIZER_REPORT.search(process.stderr), f"sanitizer report: {process!r}"

    def transcript(self):
        # Of a command that was polled, only the last run.
        latest = {(*process.argv, process.status): process for process in self.processes}
        lines = "\n".join(repr(process)[:20000] for process in list(latest.values())[-40:])
        return lines + "".join(node.kernel_messages() for node in self.nodes)


class Node:
    """Has all the methods of its labkit Machine too."""

    link = None  # what servers listen on by default
    binaries = None
    directory = None  # for this test's files
    tmpfs = None  # likewise, but always in memory

    def __init__(self, machine, trial):
        self.machine = machine
        self.trial = trial
        trial.nodes.append(self)

    def __getattr__(self, name):
        return getattr(self.machine, name)

    @property
    def key(self):
        """The key file, which has the same contents on all nodes of a test."""
        return self.path("key")

    @property
    def server_binary(self):
        return f"{self.binaries}/rdma-nbd-server"

    @property
    def client_binary(self):
        return f"{self.binaries}/rdma-nbd-client"

    def path(self, name):
        return f"{self.directory}/{name}"

    def unique(self, prefix):
        self.trial.counts[prefix] += 1
        return f"{prefix}{self.trial.counts[prefix]}"

    def defer(self, function, *arguments):
        """Calls the function when the test has passed; the latest one first."""
        self.trial.undo.callback(function, *arguments)

    def launch(self, command, env=None, **options):
        process = self.machine.spawn(command, env={**SANITIZER_OPTIONS, **(env or {})}, **options)
        self.trial.processes.append(process)
        return process

    def spawn(self, command, **options):
        """Starts a command, which is killed at the end of the test if it still runs."""
        process = self.launch(command, **options)
        self.defer(process.kill)
        return process

    def run(self, command, check=True, timeout=120, **options):
        process = self.spawn(command, **options)
        process.wait(timeout)
        return process.check() if check else process

    def image(self, size=0, name="disk", directory=None, data=b"", allocate=False):
        """Makes a file that begins with `data`, sparse beyond that unless `allocate`."""
        path = f"{directory or self.directory}/{name}"
        self.write(path, data)
        if size > len(data):
            self.os("truncate", path, size)
        if allocate and size:
            fd = self.os("open", path, os.O_WRONLY)
            self.os("posix_fallocate", fd, 0, size)
            self.os("close", fd)
        return path

    def pinnable_image(self, size=0, name="disk", data=b""):
        """Makes a file that either data path can export."""
        return self.image(size, name, self.tmpfs, data, allocate=True)

    def start_server(self, *sources, **options):
        return Server(self, *sources, **options).start()

    def start_client(self, *targets, **options):
        return Client(self, *targets, **options).start()

    def serve(self, source, front_end=(), **server_options):
        """Starts a server and a client of it, and returns the client."""
        return self.start_client(self.start_server(source, **server_options), **dict(front_end))

    def load(self, target, **options):
        """Runs the standard load once over the target, and returns fio's figures."""
        return Load(self, target, **options).wait()

    def start_load(self, target, **options):
        """Starts the standard load, to run until its `stop`."""
        return StrictLoad(self, target, **options)

    def kernel_messages(self):
        return ""


class NativeNode(Node):
    link = "tcp"
    binaries = binaries_directory("RDMA_NBD_BIN", "build/asan/bin")
    addresses = ["127.0.0.1"]

    def __init__(self, machine, trial):
        super().__init__(machine, trial)
        self.directory = tempfile.mkdtemp(prefix="rdma-nbd-test-", dir="/var/tmp")
        self.tmpfs = tempfile.mkdtemp(prefix="rdma-nbd-test-", dir="/dev/shm")
        self._reservations = []
        self.write(self.key, trial.key_line, mode=0o600)

    def free_port(self):
        """The port stays bound, so that nobody else is given it; a listener can still share it."""
        reservation = socket.socket()
        self._reservations.append(reservation)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((self.address, 0))
        return reservation.getsockname()[1]

    def end_processes(self):
        for process in self.trial.processes:
            with suppress(LabError):
                process.kill()

    def release(self, clean):
        self.end_processes()
        for reservation in self._reservations:
            reservation.close()
        shutil.rmtree(self.directory)
        shutil.rmtree(self.tmpfs)
