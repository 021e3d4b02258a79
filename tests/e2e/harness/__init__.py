"""What end-to-end tests are written with. See docs/testing.md."""

import pytest

pytest.register_assert_rewrite("harness.load", "harness.model", "harness.node", "harness.programs")

from labkit import CommandFailed, MachineDied, TimedOut, wait_for  # noqa: E402

from .load import Load  # noqa: E402
from .programs import Client, Server  # noqa: E402
from .units import GiB, KiB, MiB, TiB, pattern  # noqa: E402

__all__ = ["Client", "CommandFailed", "GiB", "KiB", "Load", "MachineDied", "MiB", "Server", "TiB",
           "TimedOut", "pattern", "wait_for"]
