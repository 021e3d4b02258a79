"""The lab: throw-away Linux guests with software RDMA, nbd and ublk, driven from the host.

See docs/dev/lab.md. A guest and the host itself are driven through the same `Machine` interface.
"""

from .cable import Cable
from .errors import CommandFailed, LabError, MachineDied, TimedOut
from .guest import Guest
from .machine import Machine, Native, wait_for
from .process import Process

__all__ = ["Cable", "CommandFailed", "Guest", "LabError", "Machine", "MachineDied", "Native",
           "Process", "TimedOut", "wait_for"]
