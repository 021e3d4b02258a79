"""One run: checks the hosts, takes each step whatever came of the last, and fills the report."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import Iterator

from benchkit.hosts import Host
from labkit import LabError

from . import facts
from .report import FAILED, NOT_RUN, PASSED, Report, Result
from .rig import Rig, Site
from .steps import Effort, NotRun, Step, host_steps, link_steps
from .watch import Interrupted, last_words


def explain(error: Exception) -> str:
    if isinstance(error, Interrupted):
        return "interrupted; run it again to the end"
    if isinstance(error, (LabError, OSError)):
        return str(error)
    return f"{error!r}; check that the programs and this tool are of one version"


@contextmanager
def failure_as(report: Report, name: str) -> Iterator[None]:
    """For work that is listed only if it fails."""
    try:
        yield
    except Exception as error:
        report.results.append(Result(name, FAILED, notes=[explain(error)]))


def check_host(site: Site, name: str, host: Host) -> None:
    if host.machine.os("geteuid") != 0:
        raise LabError(f"{name}: block devices need root; use sudo, or log in as root")
    for role in "server", "client":
        if not facts.has_program(host, site.build.program(role)):
            raise LabError(f"{name}: there is no {site.build.program(role)}; run 'make' (for two "
                           "hosts, 'make install' on each), or give their directory as BINARIES=")
    if host is site.client and not facts.has_program(host, "fio"):
        raise LabError(f"{name}: there is no fio; install it")


def share_key(site: Site) -> None:
    with Rig(site) as rig:
        site.watch.output(rig.spawn_ours(site.server, "server", "keygen", site.server.key))
    if site.client is not site.server:
        site.client.machine.write(site.client.key, site.server.machine.read(site.server.key),
                                  mode=0o600)


def version_on(site: Site, host: Host) -> str:
    role = "client" if host is site.client else "server"
    return host.run(site.build.program(role), "--version").split()[-1]


def describe(site: Site, host: Host) -> list[tuple[str, str]]:
    return [*facts.describe_cards(host, site.used_devices.get(host, set())),
            ("kernel", facts.kernel_release(host)), ("system", facts.describe_system(host)),
            ("rdma-core", site.libraries.get(host, "unknown, since doctor did not say")),
            ("rdma-nbd", version_on(site, host))]


def take_step(site: Site, report: Report, name: str, step: Step) -> Result:
    result = Result(name)
    report.results.append(result)
    with failure_as(report, "clean-up"), Rig(site) as rig:
        try:
            site.watch.check()
            step(rig, result)
            result.verdict = PASSED
        except NotRun as reason:
            result.notes.append(str(reason))
        except Interrupted:
            result.summary = "interrupted"
        except Exception as error:
            result.verdict = FAILED
            logs = [last_words(each, 2).strip() for each in rig.daemons if each.running]
            result.notes += [explain(error), *logs]
    if not site.watch.is_interrupted:
        print(f"qualify: {name}: {result.verdict}", file=sys.stderr)
    return result


def take_steps(site: Site, report: Report, effort: Effort, only: str) -> None:
    share_key(site)
    for name, step in host_steps(site).items():
        take_step(site, report, name, step)
    site.address = site.address or facts.find_address(site.server)
    chosen = {name: step for name, step in link_steps(effort).items() if only in name}
    results = [take_step(site, report, name, step) for name, step in chosen.items()]
    site.watch.check()
    with_data = [result for result in results if not result.name.startswith("doctor")]
    if with_data and all(result.verdict == NOT_RUN for result in with_data):
        raise LabError("no data was moved, so this shows nothing; mend what kept the steps from "
                       "running")


def qualify(site: Site, report: Report, effort: Effort, only: str) -> None:
    for name, host in site.hosts.items():
        check_host(site, name, host)
    with failure_as(report, "the run"):
        take_steps(site, report, effort, only)
    for name, host in site.hosts.items():
        with failure_as(report, f"facts, {name}"):
            report.sections[name.capitalize()] = describe(site, host)
