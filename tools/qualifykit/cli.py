"""The command line of tools/qualify."""

from __future__ import annotations

import argparse
import datetime
import ipaddress
import os
import shlex
import subprocess
import time
from contextlib import ExitStack

from benchkit.hosts import Host, SshHost
from benchkit.stacks import Build
from labkit import Native
from labkit.guest import CHECKOUT

from .report import Report
from .rig import Site
from .run import failure_as, qualify
from .steps import FULL, SHORT, link_steps
from .watch import Watch

SSH = "ssh -T -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=10"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/qualify", description="Tries rdma-nbd on this host's RDMA device, or between "
        "two hosts, on scratch files, and prints a report. See docs/devices.md.")
    add = parser.add_argument
    add("--address", type=ipaddress.ip_address,
        help="the server's, on the fabric (default on one host: that of the first active port)")
    add("--server", metavar="HOST", help="as ssh knows it; the login must be root")
    add("--client", metavar="HOST")
    add("--ssh", type=shlex.split, default=SSH, metavar="COMMAND", help=f"default: {SSH}")
    add("--binaries", metavar="DIRECTORY",
        help="of our two programs (default: build/bin; on two hosts, the PATH)")
    add("--short", action="store_true", help="move only a little data in each step")
    add("--only", default="", metavar="TEXT", help="take only the steps with this in their name")
    add("--limit", type=float, default=120, metavar="SECONDS",
        help="after which a wait counts as a hang (default: 120)")
    return parser


def parse() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()
    options.effort = SHORT if options.short else FULL
    names = [options.server, options.client]
    if any(names) and not all([*names, options.address]):
        parser.error("two hosts need all of SERVER, CLIENT and ADDRESS; give the missing ones")
    if any(name and name.startswith("-") for name in names):
        parser.error("ssh would take a host that begins with '-' for an option; give its name")
    if options.address and options.address.is_unspecified:
        parser.error(f"{options.address} is no one's address; give that of the server's card")
    if not 0 < options.limit < float("inf"):
        parser.error("--limit is out of range; give a number of seconds above 0")
    if not any(options.only in name for name in link_steps(options.effort)):
        parser.error(f"no step has '{options.only}' in its name; choose from: "
                     + "; ".join(link_steps(options.effort)))
    if not options.server:
        options.binaries = os.path.abspath(options.binaries or CHECKOUT / "build/bin")
    return options


def take_card_environment() -> dict[str, str]:
    """A stand-in for a card is meant for our programs, on either host, and not for fio or ssh."""
    return {name: os.environ.pop(name) for name in list(os.environ)
            if name == "LD_PRELOAD" or name.startswith("STRICT_CARD")}


def open_hosts(options: argparse.Namespace, cleanup: ExitStack) -> tuple[Host, Host]:
    if not options.server:
        host = Host(cleanup.enter_context(Native()), cleanup, "qualify")
        return host, host
    hosts = {name: Host(cleanup.enter_context(SshHost(options.ssh, name)), cleanup, "qualify")
             for name in dict.fromkeys([options.server, options.client])}
    return hosts[options.server], hosts[options.client]


def checkout_commit() -> str:
    try:
        return subprocess.run(["git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD"], check=True,
                              capture_output=True, text=True, timeout=30).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def describe_run(options: argparse.Namespace, env: dict[str, str],
                 seconds: float) -> list[tuple[str, str]]:
    where = "on one host" if options.server == options.client else "between two hosts"
    return [("date", str(datetime.date.today())), ("checkout", checkout_commit()),
            ("run", f"{'short' if options.short else 'full'}, {where}, {seconds:.0f} s"),
            *([("only", f"steps with '{options.only}' in their name")] if options.only else []),
            *(("with", f"{name}={value}") for name, value in env.items())]


def main() -> int:
    options, env, start = parse(), take_card_environment(), time.monotonic()
    report, watch = Report(), Watch(options.limit)
    with failure_as(report, "clean-up"), ExitStack() as cleanup, failure_as(report, "set-up"):
        site = Site(*open_hosts(options, cleanup), Build("", options.binaries), env, watch,
                    str(options.address or ""))
        qualify(site, report, options.effort, options.only)
    report.sections = {"rdma-nbd qualify": describe_run(options, env, time.monotonic() - start),
                       **report.sections}
    print(report.text())
    return 130 if watch.is_interrupted else 0 if report.has_passed else 1
