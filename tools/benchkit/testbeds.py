"""Where a suite runs: in the lab, on this host, or on two hosts through ssh."""

from __future__ import annotations

import re
from contextlib import ExitStack
from pathlib import Path

from labkit import Guest, Machine, Native
from labkit.qemu import kvm_is_usable

from .hosts import Host, SshHost, Testbed

LAB_DISK = "/run/disk"


def describe(host: Host) -> str:
    release = host.machine.read_text("/proc/sys/kernel/osrelease")
    version = re.findall(r"\d+\.\d+", release)[0]
    return f"Linux {version}, {host.cpu_count} CPUs"


def cpu_model(cpuinfo: str) -> str:
    return str([*re.findall(r"^model name\s*: (.*)", cpuinfo, re.M), "an unnamed CPU"][0])


def describe_hardware(host: Host) -> str:
    return f"{describe(host)}, {cpu_model(host.machine.read_text('/proc/cpuinfo'))}"


def lab(cleanup: ExitStack, port: int) -> Testbed:
    guest = cleanup.enter_context(Guest(modules=["ublk_drv", "nvmet-rdma", "nvme-rdma"]))
    guest.boot()
    host = Host(guest, cleanup)
    kind = "a KVM" if kvm_is_usable() else "an emulated"
    return Testbed(host, host, guest.address, port,
                   f"Soft-RoCE, not RDMA hardware, in {kind} guest ({describe(host)}) on "
                   f"{cpu_model(Path('/proc/cpuinfo').read_text())}", is_lab=True)


def mount_lab_disk(guest: Machine) -> str:
    guest.run("mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 /dev/vda 1G; "
              f"mount --mkdir /dev/vda {LAB_DISK}")
    return LAB_DISK


def this_host(cleanup: ExitStack, port: int) -> Testbed:
    host = Host(cleanup.enter_context(Native()), cleanup)
    return Testbed(host, host, Native.address, port,
                   f"Loopback on one host ({describe_hardware(host)})", is_lab=False)


def two_hosts(cleanup: ExitStack, ssh: list[str], names: tuple[str, str], address: str,
              port: int) -> Testbed:
    hosts = {name: Host(cleanup.enter_context(SshHost(ssh, name)), cleanup) for name in set(names)}
    server, client = hosts[names[0]], hosts[names[1]]
    return Testbed(server, client, address, port,
                   f"A server ({describe_hardware(server)}) and a client "
                   f"({describe_hardware(client)})", is_lab=False)
