"""The tools/lab command."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import termios
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from .agent import CHUNK_BYTES, write_all
from .errors import LabError
from .guest import FABRICS, Guest
from .kernel import DEFAULT_VERSION, VERSIONS
from .process import Process

LAB_FAILED = 125
NOT_FOUND = 127
INTERRUPTED = 130


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/lab",
        description="Run a command, or a shell, as root in a throw-away Linux guest with "
                    "RDMA (at $ADDR), nbd and ublk. The guest sees this host's files; its "
                    "changes to them are forgotten.",
        epilog=f"Exits with the command's status, or {LAB_FAILED} if the lab itself failed.")
    parser.add_argument("--kernel", default=DEFAULT_VERSION, metavar="VERSION",
                        help=f"{', '.join(VERSIONS)} or a directory (default: %(default)s)")
    parser.add_argument("--fabric", choices=FABRICS, default="rxe",
                        help="Soft-RoCE or Soft-iWARP (default: %(default)s)")
    parser.add_argument("--cpus", type=int, default=2, metavar="N", help="default: %(default)s")
    parser.add_argument("--memory", default="4G", metavar="SIZE", help="default: %(default)s")
    parser.add_argument("--disk", type=Path, action="append", metavar="FILE",
                        help="an image for /dev/vda, /dev/vdb...; created if missing "
                             "(default: one blank disk)")
    parser.add_argument("--share", type=Path, action="append", default=[], metavar="DIRECTORY",
                        help="let the guest really write to this directory")
    parser.add_argument("--systemd", action="store_true", help="boot with systemd and udev")
    parser.add_argument("--timeout", type=float, metavar="SECONDS",
                        help="give up on the command after this long")
    parser.add_argument("--console", action="store_true",
                        help="print the kernel's messages at the end")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    for share in options.share:
        if not share.is_dir():
            parser.error(f"--share {share}: no such directory; create it first")
    return options


def echo(stream: str, data: bytes) -> None:
    with suppress(BrokenPipeError):
        write_all((sys.stdout if stream == "stdout" else sys.stderr).fileno(), data)


def forward_input(process: Process) -> None:
    with suppress(LabError):
        with suppress(OSError):
            while not os.isatty(0) and (data := os.read(0, CHUNK_BYTES)):
                process.feed(data)
        process.feed(b"", last=True)


def run_command(guest: Guest, command: list[str], timeout: float | None) -> int:
    try:
        process = guest.spawn(command, input=None, echo=echo)
    except OSError as error:
        print(f"lab: cannot run {command[0]}: {error.strerror}; for a line of shell, "
              "use sh -c", file=sys.stderr)
        return NOT_FOUND
    threading.Thread(target=forward_input, args=(process,), daemon=True).start()
    return process.wait(timeout)


def run_shell(guest: Guest, timeout: float | None) -> int:
    columns, rows = shutil.get_terminal_size()
    # A session leader that opens a terminal makes it its own, which gives the shell job control.
    script = f"exec <>/dev/hvc0 >&0 2>&0; stty rows {rows} cols {columns}; exec bash -i"
    return guest.spawn(script, env={"TERM": os.environ.get("TERM", "vt100")}).wait(timeout)


def run(options: argparse.Namespace) -> int:
    interactive = not options.command and os.isatty(0)
    with ExitStack() as stack:
        if interactive:
            # QEMU is killed, so it cannot put the terminal back itself.
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            print("lab: booting; leave the shell to end the guest", file=sys.stderr)
        guest = stack.enter_context(Guest(
            kernel=options.kernel, fabric=options.fabric, cpus=options.cpus, memory=options.memory,
            disks=options.disk or [None], shares=options.share, systemd=options.systemd,
            terminal=interactive))
        guest.boot()
        try:
            status = (run_shell(guest, options.timeout) if interactive else
                      run_command(guest, options.command or ["bash"], options.timeout))
        finally:
            if options.console or not guest.alive:
                print(guest.console, file=sys.stderr)
        if options.disk:
            guest.run(["sync"])
    return status if status >= 0 else 128 - status


def main() -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return run(parse_arguments())
    except (LabError, OSError) as error:
        print(f"lab: {error}", file=sys.stderr)
        return LAB_FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
