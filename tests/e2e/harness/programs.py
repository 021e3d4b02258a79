"""The two programs, started with private files, and watched until the test ends."""

import json
import signal
import socket
from contextlib import suppress

import nbd

from labkit import wait_for

from .block_disk import BlockDisk


def flags(options):
    """{"read_only": True, "allow": ["a", "b"], "key": None} is --read-only --allow=a --allow=b."""
    result = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if value is True:
                result.append(flag)
            elif value is not None and value is not False:
                result.append(f"{flag}={value}")
    return result


class Program:
    """Not running until `start`. Change `arguments` or `options` between starts as you like."""

    role = None

    def __init__(self, node, command, arguments, options, binaries=None, wrapper=(), env=None):
        self.node = node
        self.name = node.unique(self.role)
        self.command = command
        self.arguments = list(arguments)
        self.binary = f"{binaries or node.binaries}/rdma-nbd-{self.role}"
        self.wrapper = list(wrapper)
        self.env = env or {}
        self.options = {
            "key": None if options.get("no_auth") else node.key,
            "state_dir": node.path(f"{self.name}.state"),
            "control": f"{node.tmpfs}/{self.name}.control",
            "pidfile": f"{node.tmpfs}/{self.name}.pid",
            **options}
        self.process = None
        self._end_was_seen = True
        node.defer(self._finish)

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        self.process.catch_up()
        return self.process.log

    @property
    def running(self):
        return self.process is not None and self.process.running

    def spawn(self):
        """Starts it without waiting for it to be ready."""
        assert self._end_was_seen or self.process.lost, f"not stopped first: {self.process!r}"
        with suppress(FileNotFoundError):
            self.node.os("unlink", self.options["pidfile"])
        self.process = self.node.launch(
            [*self.wrapper, self.binary, self.command, *self.arguments, *flags(self.options)],
            env=self.env)
        self._end_was_seen = False
        return self

    def start(self):
        return self.spawn().wait_until_ready()

    def wait_until_ready(self):
        self.wait_for(self._ready, f"{self.name} to be ready")
        return self

    def refused(self, status=1):
        """Starts it, expects it to give up with that status, and returns what it said."""
        self.spawn()
        wait_for(lambda: not self.running or self._ready(), f"{self.name} to give up")
        assert not self.running, f"started, but should have refused: {self.process!r}"
        assert self.wait() == status, repr(self.process)
        return self.log

    def wait_for(self, condition, what, **options):
        """Like `wait_for`, but fails at once if the program ends."""
        def met():
            was_running = self.running
            result = condition()
            assert result or was_running, f"ended while waiting for {what}: {self.process!r}"
            return result
        return wait_for(met, what, **options)

    def wait_for_log(self, text, count=1, **options):
        self.wait_for(lambda: self.log.count(text) >= count, f"'{text}' from {self.name}",
                      **options)

    def signal(self, number):
        self.process.signal(number)

    def pause(self):
        """SIGSTOP; returns once every thread has stopped."""
        self.signal(signal.SIGSTOP)
        self.wait_for(lambda: all(self._stat(f"task/{thread}/stat")[0] == "T" for thread in
                                  self.node.os("listdir", f"/proc/{self.pid}/task")), "SIGSTOP")

    def resume(self):
        self.signal(signal.SIGCONT)

    def wait(self, **options):
        """Expects it to end by itself, and returns its exit status."""
        status = self.process.wait(**options)
        self._end_was_seen = True
        return status

    def stop(self, status=0):
        assert self.running, f"ended unexpectedly: {self.process!r}"
        # SIGCONT goes first: later, it would cancel the stop that LeakSanitizer waits for.
        self.resume()
        self.signal(signal.SIGTERM)
        assert self.wait() == status, repr(self.process)

    def kill(self):
        assert self.running, f"ended unexpectedly: {self.process!r}"
        self.signal(signal.SIGKILL)
        self.wait()

    def control(self, command, *arguments, check=True, **options):
        """Runs one of the commands that talk to a running program, and returns its process."""
        options = {"control": self.options["control"], **options}
        return self.node.run([self.binary, command, *arguments, *flags(options)], check=check)

    def refusal(self, command, *arguments, **options):
        """Like `control`, for a command that must fail. Returns its message."""
        process = self.control(command, *arguments, check=False, **options)
        assert process.status == 1, repr(process)
        return process.stderr

    def status(self):
        """The parsed `status --json`, healthy or not."""
        process = self.control("status", json=True, check=False)
        assert process.stdout.strip(), repr(process)
        return json.loads(process.stdout)

    def memory(self):
        """The sizes in /proc/PID/status, in bytes: "VmRSS", "VmHWM", "VmPin" and so on."""
        lines = self.node.read_text(f"/proc/{self.pid}/status").splitlines()
        return {line.split(":")[0]: int(line.split()[1]) * 1024
                for line in lines if line.endswith(" kB")}

    def cpu_seconds(self):
        """Time on a CPU so far, over the threads that it has now."""
        tasks = f"/proc/{self.pid}/task"
        nanoseconds = 0
        for thread in self.node.os("listdir", tasks):
            with suppress(FileNotFoundError, ProcessLookupError):
                nanoseconds += int(self.node.read(f"{tasks}/{thread}/schedstat").split()[0])
        return nanoseconds / 1e9

    def descriptor_count(self):
        return len(self.node.os("listdir", f"/proc/{self.pid}/fd"))

    def _stat(self, name):
        return self.node.read_text(f"/proc/{self.pid}/{name}").rpartition(")")[2].split()

    def _ready(self):
        return self.node.exists(self.options["pidfile"])

    def _finish(self):
        if not self._end_was_seen and not self.process.lost:
            self.stop()


class Server(Program):
    """`rdma-nbd-server export SOURCE...`, on a port of its own."""

    role = "server"

    def __init__(self, node, *sources, command="export", link=None, binaries=None, wrapper=(),
                 env=None, **options):
        self.link = link or node.link
        self.port = node.free_port()
        self.addresses = [f"{self.link}://{host}:{self.port}" for host in node.addresses]
        defaults = {"listen": list(self.addresses)} if command == "export" else {}
        if self.link == "tcp" and options.get("data_path") == "one-sided":
            defaults["encrypt"] = None if options.get("no_auth") else "off"
        super().__init__(node, command, sources, {**defaults, **options}, binaries, wrapper, env)

    @property
    def address(self):
        return self.addresses[0]

    def target(self, export=None, path=0):
        return self.addresses[path] + (f"/{export}" if export else "")

    def client_options(self):
        """What a client must say to agree with this server."""
        return {name: self.options.get(name) for name in ("no_auth", "encrypt")}

    def list(self, check=True, **options):
        """Runs `rdma-nbd-client list` on this server, and returns its process."""
        key = None if self.options.get("no_auth") else self.node.key
        options = {"key": key, **self.client_options(), **options}
        return self.node.run([self.node.client_binary, "list", self.address, *flags(options)],
                             check=check)


class Client(Program):
    """`rdma-nbd-client serve TARGET...`. A target is a string, or a Server and then `export`."""

    role = "client"

    def __init__(self, node, *targets, export=None, command="serve", binaries=None, wrapper=(),
                 env=None, **options):
        self.server = next((target for target in targets if isinstance(target, Server)), None)
        defaults = self.server.client_options() if self.server else {}
        if command == "attach":
            defaults["foreground"] = True
        arguments = [each.target(export) if isinstance(each, Server) else each for each in targets]
        super().__init__(node, command, arguments, {**defaults, **options}, binaries, wrapper, env)
        if command == "serve":
            self.options.setdefault("socket", f"{node.tmpfs}/{self.name}.nbd")

    @property
    def socket(self):
        return self.options["socket"]

    @property
    def uri(self):
        return f"nbd+unix:///?socket={self.socket}"

    @property
    def device(self):
        """The path that `attach` printed."""
        return self.wait_for(lambda: self.process.stdout.strip(), "the device's path")

    def raw_connection(self):
        """A plain socket to the NBD server, wherever that runs."""
        connection = self.node.connect(self.socket)
        self.node.defer(connection.close)
        return connection

    def connect(self, handle=None, strict=True):
        """A libnbd handle with block status, or a BlockDisk. Only `strict` checks requests."""
        if self.command == "attach":
            return BlockDisk(self.node, self.device)
        if handle is None:
            handle = nbd.NBD()
            handle.add_meta_context(nbd.CONTEXT_BASE_ALLOCATION)
        if not strict:
            handle.set_strict_mode(0)
        connection = self.node.connect(self.socket)
        self.node.defer(hang_up, connection)
        handle.connect_socket(connection.dup().detach())
        return handle


def hang_up(connection):
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
