"""Programs that use librdma-nbd: the scenarios of tests/library, and fio with our engine."""

import re
import subprocess
from functools import cache
from pathlib import Path

from labkit import wait_for

NO_AUTH, ENCRYPT, NO_ENCRYPT = 1 << 2, 1 << 3, 1 << 4


def built(node, name):
    """A file of the same build as the node's programs."""
    return str(Path(node.binaries).parent / name)


@cache
def sanitizer_of(library):
    """What a program with no sanitizer must preload, to load that build."""
    listing = subprocess.run(["ldd", library], check=True, capture_output=True, text=True).stdout
    return "".join(re.findall(r"=> (\S*/lib[at]san\.so\S*)", listing))


def stranger_env(node):
    """For a program that was not built with us. Its own leaks are not our business."""
    return {"LD_PRELOAD": sanitizer_of(built(node, "lib/librdma-nbd.so.0")),
            "ASAN_OPTIONS": "detect_leaks=0",
            "TSAN_OPTIONS": "ignore_noninstrumented_modules=1:report_thread_leaks=0"}


class Scenario:
    """Starts at once. Its stdin stays open until `finish`."""

    def __init__(self, node, name, server, *more_arguments, target=None, env=None):
        options = server.client_options()
        flags = NO_AUTH if options["no_auth"] else {
            None: 0, True: ENCRYPT, "off": NO_ENCRYPT}[options["encrypt"]]
        self.process = node.spawn(
            [built(node, "tests/exercise_library"), name, "" if options["no_auth"] else node.key,
             node.path("library.state"), flags, target or server.target(), *more_arguments],
            input=None, env=env)

    def wait_for(self, text, **options):
        def has_said():
            was_running = self.process.running
            assert was_running or text in self.process.stdout, repr(self.process)
            return text in self.process.stdout
        wait_for(has_said, f"the scenario to say {text!r}", **options)

    def finish(self):
        """Expects it to end well, and returns the numbers on each line that it printed."""
        if self.process.running:
            self.process.feed(b"", last=True)
        return [[int(word) for word in re.findall(r"-?\d+", line)]
                for line in self.process.check().stdout.splitlines()]


class Engine:
    """A target for a Load: fio reaches the server through the library."""

    def __init__(self, node, server, *targets, **options):
        targets = targets or [server.target()]
        encrypt = {None: "default", True: "on", "off": "off"}[server.options.get("encrypt")]
        self.env = stranger_env(node)
        self.options = {
            "ioengine": built(node, "lib/rdma-nbd-fio.so"), "target": targets[0], "key": node.key,
            "state_dir": node.path("fio.state"), "encrypt": encrypt, **options}
        if targets[1:]:
            self.options["more_targets"] = " ".join(targets[1:])
