"""The command line of tools/bench."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import ipaddress
import os
import re
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, Iterable

from labkit import LabError
from labkit.guest import CHECKOUT, FABRICS
from labkit.kernel import DEFAULT_VERSION, VERSIONS

from . import testbeds
from .chart import chart
from .cost_tables import breakdown
from .hosts import Testbed
from .jobs import Job, job_names
from .results import Result, Results, load, save
from .runner import Plan, Runner
from .stacks import Build, Ours, Stack, StorageDaemon
from .suites import SUITES
from .tables import markdown

BEGIN, END = "<!-- figures: begin -->\n", "<!-- figures: end -->\n"


def names_from(known: Iterable[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"there is no '{name}'; choose from "
                                                 f"{', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))
    return names


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def counts(text: str) -> list[int]:
    return sorted(set(map(count, text.split(","))))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/bench", description="Measures rdma-nbd beside its peers, in the lab or on two "
        "hosts. Lists take commas. See docs/dev/benchmark.md.")
    stacks = list(dict.fromkeys(each.name for suite in SUITES.values() for each in suite.stacks))
    add = parser.add_argument_group("what to measure").add_argument
    add("--suites", type=names_from(SUITES), help=", ".join(SUITES))
    add("--stacks", type=names_from(stacks), help=", ".join(stacks))
    add("--jobs", type=names_from(job_names()), help=", ".join(job_names()))
    add("--rounds", type=count, help="default: 5, or 1 in a cost suite")
    add("--seconds", type=float, help="for each job (default: 1, or 0.25 in a cost suite)")
    add("--size", type=count, metavar="MIB",
        help="of the file (default: 256, or 32 in most cost suites)")
    add("--kernel", default=DEFAULT_VERSION, help=f"the lab's: {', '.join(VERSIONS)}, which is the "
        f"newest, or a directory (default: {DEFAULT_VERSION})")
    add("--fabric", choices=FABRICS, default="rxe",
        help="the lab's: Soft-RoCE or Soft-iWARP (default: rxe)")
    add("--clients", type=counts, default=[1, 4, 16, 64], help="default: 1,4,16,64")
    add("--build", action="append", default=[], metavar="LABEL=DIRECTORY",
        help="a directory with our two programs; repeat it to compare builds")
    add("--server-flags", type=shlex.split, default=[], help="as in --server-flags=--poll")
    add("--client-flags", type=shlex.split, default=[])
    add = parser.add_argument_group("on two hosts").add_argument
    add("--server", metavar="HOST", help="as ssh knows it; the login must be root")
    add("--client", metavar="HOST")
    add("--address", type=ipaddress.ip_address, help="the server's, on the fabric")
    add("--ssh", type=shlex.split, default=["ssh", "-T", "-o", "BatchMode=yes"], metavar="COMMAND")
    add("--port", type=count, default=10820, help="the first of six to use (default: 10820)")
    add("--directory", default="/var/tmp", help="for the disk suite's file (default: /var/tmp)")
    add("--overwrite", metavar="PATH", help="a file or device that the disk suite may destroy, "
        "in place of a new file")
    add = parser.add_argument_group("output").add_argument
    add("--output", type=Path, default=CHECKOUT / "build/bench", metavar="DIRECTORY",
        help="for results.json, results.md, breakdown.md and chart.svg (default: build/bench)")
    add("--report", type=Path, nargs="+", metavar="JSON",
        help="measure nothing, and report these results; a later file's suite wins")
    add("--docs", type=Path, nargs="?", const=CHECKOUT / "docs/dev/figures.md", metavar="PAGE",
        help="write these suites' figures into docs/dev/figures.md, and the chart beside it")
    return parser


def can_run(suite: str, options: argparse.Namespace) -> bool:
    """Instructions and doorbells are told from the fabric's own work only for Soft-RoCE."""
    kind = SUITES[suite].kind
    if kind == "cost" and options.server:
        return False
    return options.fabric == "rxe" or kind not in ("cost", "counts")


def parse() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()
    remote = [options.server, options.client, options.address]
    if any(remote) and not all(remote):
        parser.error("two hosts need all of --server, --client and --address")
    if options.overwrite and not options.server:
        parser.error("--overwrite is for two hosts; the lab has a disk of its own")
    if options.server and options.fabric != "rxe":
        parser.error("--fabric is for the lab; two hosts use the device behind --address")
    if options.server and options.kernel != DEFAULT_VERSION:
        parser.error("--kernel is for the lab; two hosts run the kernels that they have")
    possible = [name for name in SUITES if can_run(name, options)]
    if impossible := [name for name in options.suites or () if name not in possible]:
        parser.error(f"{impossible[0]} runs only in the lab, on Soft-RoCE; choose other --suites")
    if options.seconds is not None and not 0.1 <= options.seconds <= 3600:
        parser.error("--seconds is out of range; give 0.1 to 3600")
    directories: dict[str, str | None] = {}
    for text in options.build:
        label, _, directory = text.partition("=")
        if not label or not directory or label in directories:
            parser.error(f"cannot use --build {text}; give LABEL=DIRECTORY, each label once")
        directories[label] = directory if options.server else os.path.abspath(directory)
    directories = directories or {"": None if options.server else str(CHECKOUT / "build/bin")}
    options.builds = [Build(label if len(directories) > 1 else "", directory,
                            tuple(options.server_flags), tuple(options.client_flags))
                      for label, directory in directories.items()]
    options.plans = {name: plan for name in possible
                     if name in (options.suites or possible)
                     and (plan := plan_suite(name, options)).stacks}
    if not options.plans:
        parser.error("none of these --stacks is in these --suites; see docs/dev/benchmark.md")
    return options


def plan_suite(name: str, options: argparse.Namespace) -> Plan:
    suite = SUITES[name]
    mebibytes = options.size or suite.mebibytes
    budget = (("--pin-budget", f"{int(mebibytes * 1024 * suite.pinned_share)}K")
              if suite.pinned_share else ())
    builds = [dataclasses.replace(build, server_flags=(*budget, *build.server_flags))
              for build in options.builds]
    stacks: list[Stack] = []
    for stack in suite.stacks:
        if options.stacks and stack.name not in options.stacks:
            continue
        if isinstance(stack, Ours):
            stacks += [dataclasses.replace(stack, build=build, env={}, processes={})
                       for build in builds if build.directory or stack.front_end != "library"]
        elif isinstance(stack, StorageDaemon) and isinstance(stack.below, Ours):
            below = dataclasses.replace(stack.below, build=builds[0])
            stacks.append(dataclasses.replace(stack, below=below))
        else:
            stacks.append(stack)
    return Plan(stacks, list(map(Job, options.jobs or suite.jobs)),
                1 if suite.kind == "counts" else options.rounds or suite.rounds,
                options.seconds or suite.seconds, mebibytes, options.clients, suite.rivals(stacks),
                suite.cache)


def testbed_of(suite: str) -> str:
    return "native" if suite == "native" else "counting" if SUITES[suite].kind == "cost" else "lab"


def open_testbed(kind: str, options: argparse.Namespace, cleanup: ExitStack) -> Testbed:
    if options.server:
        bed = testbeds.two_hosts(cleanup, options.ssh, (options.server, options.client),
                                 str(options.address), options.port)
    elif kind == "lab":
        bed = testbeds.lab(cleanup, options.port, options.kernel, options.fabric)
    elif kind == "counting":
        bed = testbeds.counting_lab(cleanup, options.port, options.kernel)
    else:
        bed = testbeds.this_host(cleanup, options.port)
    bed.share_key(options.builds[0].program("server"))
    return bed


def open_directory(medium: str, mebibytes: int, bed: Testbed, options: argparse.Namespace,
                   cleanup: ExitStack) -> str:
    if medium == "tmpfs":
        return "/dev/shm"
    if not bed.is_lab:
        return str(options.directory)
    guest, device, room = bed.server.machine, "/dev/vda", max(1024, 3 * mebibytes)
    if medium == "fast disk":
        device = testbeds.create_lab_device(guest, cleanup, room, keeps_data=True)
    return testbeds.mount_lab_disk(guest, cleanup, device, "xfs" if medium == "xfs" else "ext4",
                                   room)


def open_files(name: str, bed: Testbed, options: argparse.Namespace,
               cleanup: ExitStack) -> tuple[str, str]:
    """Ours and the peers', which differ where a peer would stay attached beside us."""
    suite, plan = SUITES[name], options.plans[name]
    if suite.medium == "device":
        device = testbeds.create_lab_device(bed.server.machine, cleanup, plan.mebibytes,
                                            keeps_data=False)
        return device, device
    if suite.medium == "disk" and options.overwrite:
        if not bed.server.machine.exists(options.overwrite):
            raise LabError(f"{options.server} has no {options.overwrite}; name one that exists, "
                           "or give --directory for a new file")
        return options.overwrite, options.overwrite
    directory = open_directory(suite.medium, plan.mebibytes, bed, options, cleanup)
    has_both = len({isinstance(stack, Ours) for stack in plan.stacks}) == 2
    files = [cleanup.enter_context(bed.new_file(directory, plan.mebibytes))
             for _ in range(2 if has_both and suite.kind == "speed" else 1)]
    return files[0], files[-1]


def describe(suite: str, bed: Testbed, plan: Plan, options: argparse.Namespace) -> str:
    length = "" if suite == "clients" else f" of {plan.seconds:g} s"
    rounds = f"Medians of {plan.rounds} rounds" if plan.rounds > 1 else "One round"
    flags = "".join(f" The {role} ran with {shlex.join(extra)}." for role, extra in (
        ("server", options.server_flags), ("client", options.client_flags)) if extra)
    return (f"{bed.description}. {rounds}{length} over {plan.mebibytes} MiB, "
            f"{datetime.date.today()}.{flags}")


def measure(options: argparse.Namespace, results: Results) -> None:
    """Each guest is gone before the next testbed opens, and leaves it the CPUs."""
    for kind in ("counting", "lab", "native"):
        plans = {name: plan for name, plan in options.plans.items() if testbed_of(name) == kind}
        if not plans:
            continue
        with ExitStack() as bed_cleanup:
            bed = open_testbed(kind, options, bed_cleanup)
            for name, plan in plans.items():
                print(f"{name}: {' '.join(job.name for job in plan.jobs)}", file=sys.stderr)
                results[name] = Result(describe(name, bed, plan, options))
                with ExitStack() as cleanup:
                    runner = Runner(bed, *open_files(name, bed, options, cleanup), plan,
                                    results[name])
                    {"speed": runner.compare, "counts": runner.count, "clients": runner.crowd,
                     "cost": runner.cost}[SUITES[name].kind]()


def sections(figures: str) -> dict[str, str]:
    """By their first line, which holds the suite's title."""
    return {text.partition("\n")[0]: text.strip()
            for text in re.split(r"^(?=### )", figures, flags=re.M) if text.startswith("### ")}


def publish(page: Path, figures: str, picture: str | None) -> None:
    """Keeps the page's figures of the suites that were not measured."""
    before, _, rest = page.read_text().partition(BEGIN)
    earlier, end, after = rest.partition(END)
    if not end:
        raise LabError(f"{page} has no place for figures; add the lines {BEGIN.strip()} and "
                       f"{END.strip()}")
    if picture:
        page.with_suffix(".svg").write_text(picture)
    known = sections(earlier) | sections(figures)
    merged = "".join(f"{known[heading]}\n\n" for suite in SUITES.values()
                     if (heading := f"### {suite.title}") in known)
    page.write_text(f"{before}{BEGIN}\n{merged}{END}{after}")


def report(results: Results, options: argparse.Namespace) -> None:
    figures = markdown(results)
    picture = chart(results["cost-disk"]) if "cost-disk" in results else None
    print(figures, end="")
    (options.output / "results.md").write_text(figures)
    for name, text in ("chart.svg", picture), ("breakdown.md", breakdown(results)):
        (options.output / name).unlink(missing_ok=True)
        if text:
            (options.output / name).write_text(text)
    if failures := [f"{stack} in {name}" for name in results for stack in results[name].failures]:
        raise LabError(f"{', '.join(failures)} failed; mend that, or choose other --stacks")
    if options.docs:
        publish(options.docs, figures, picture)


def merge(results: Results, later: Results) -> None:
    """Costs repeat from run to run, so a cost suite keeps the stacks that `later` lacks."""
    for name, result in later.items():
        if name in results and SUITES[name].kind == "cost":
            result.samples += [each for each in results[name].samples
                               if not result.builds(each.stack)]
        results[name] = result


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: Results = {}
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        for path in options.report or ():
            merge(results, load(path))
        if not options.report:
            try:
                measure(options, results)
            finally:
                if results:
                    save(results, options.output / "results.json")
        report(results, options)
    except (LabError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
