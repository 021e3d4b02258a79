"""What end-to-end tests are written with. See docs/dev/testing.md."""

from labkit import CommandFailed, MachineDied, TimedOut, wait_for

from .block_disk import UBLK
from .checks import (assert_explains, data_extents, finish, nbd_error, start_write,
                     wait_for_explanation)
from .model import run_mix
from .node import CHECKOUT
from .programs import Client, Server
from .reasons import because
from .units import GiB, KiB, MiB, TiB, pattern

__all__ = ["CHECKOUT", "Client", "CommandFailed", "GiB", "KiB", "MachineDied", "MiB",
           "Server", "TiB", "TimedOut", "UBLK", "assert_explains", "because", "data_extents",
           "finish", "nbd_error", "pattern", "run_mix", "start_write", "wait_for",
           "wait_for_explanation"]
