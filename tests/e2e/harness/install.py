"""`make install`, into a directory of the test's own."""

import subprocess

from .node import CHECKOUT


def make(target, root):
    """One at a time, since tests that run side by side would build the same files."""
    subprocess.run(["flock", "Makefile", "make", "-s", target, "VARIANT=asan", f"DESTDIR={root}",
                    "PREFIX=/opt/x"], cwd=CHECKOUT, check=True)


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
