"""Where a suite runs: in the lab, on this host, or on two hosts through ssh."""

from __future__ import annotations

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from labkit import Guest, Machine, Native
from labkit.kernel import Kernel
from labkit.qemu import kvm_is_usable

from .hosts import Host, SshHost, Testbed

LAB_DISK = "/run/disk"
MODULES = ["ublk_drv", "nvmet-rdma", "nvme-rdma"]
FABRIC_TITLES = {"rxe": "Soft-RoCE", "siw": "Soft-iWARP"}


def describe(host: Host) -> str:
    release = host.machine.read_text("/proc/sys/kernel/osrelease")
    version = re.findall(r"\d+\.\d+", release)[0]
    return f"Linux {version}, {host.cpu_count} CPU{'s' * (host.cpu_count > 1)}"


def cpu_model(cpuinfo: str) -> str:
    return str([*re.findall(r"^model name\s*: (.*)", cpuinfo, re.M), "an unnamed CPU"][0])


def describe_hardware(host: Host) -> str:
    return f"{describe(host)}, {cpu_model(host.machine.read_text('/proc/cpuinfo'))}"


def boot(cleanup: ExitStack, guest: Guest) -> Host:
    cleanup.enter_context(guest).boot()
    return Host(guest, cleanup)


def lab(cleanup: ExitStack, port: int, kernel: str, fabric: str) -> Testbed:
    host = boot(cleanup, Guest(kernel=kernel, fabric=fabric, modules=MODULES))
    kind = "a KVM" if kvm_is_usable() else "an emulated"
    return Testbed(host, host, host.machine.address, port,
                   f"{FABRIC_TITLES[fabric]}, not RDMA hardware, in {kind} guest "
                   f"({describe(host)}) on {cpu_model(Path('/proc/cpuinfo').read_text())}",
                   is_lab=True)


def counting_lab(cleanup: ExitStack, port: int, kernel: str) -> Testbed:
    """Has every module from the start, since the kernel's symbols are read once."""
    share = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rdma-nbd-bench.")))
    modules = [*MODULES, "nbd", "ext4", "xfs", "null_blk"]
    if any(Kernel(kernel).modules.glob("*/kernel/arch/x86/crypto/crc32-pclmul.ko*")):
        modules.append("crc32-pclmul")  # newer kernels have it built in
    host = boot(cleanup, Guest(kernel=kernel, cpus=1, counts_instructions=True, shares=[share],
                               modules=modules))
    return Testbed(host, host, host.machine.address, port,
                   f"Soft-RoCE in a guest whose clock counts instructions ({describe(host)})",
                   is_lab=True, share=share)


def mount_lab_disk(guest: Machine, cleanup: ExitStack, device: str, kind: str,
                   mebibytes: int) -> str:
    eager = "lazy_itable_init=0,lazy_journal_init=0"
    make = {"ext4": f"mkfs.ext4 -qF -E {eager} {device} {mebibytes}M",
            "xfs": f"mkfs.xfs -qf -d size={mebibytes}m {device}"}[kind]
    guest.run(f"{make} && mount --mkdir -t {kind} {device} {LAB_DISK}")
    cleanup.callback(guest.run, ["umount", LAB_DISK])
    return LAB_DISK


def create_lab_device(guest: Machine, cleanup: ExitStack, mebibytes: int, keeps_data: bool) -> str:
    """Like an NVMe disk, it answers by an interrupt after a while. Keeping data costs a copy."""
    guest.run(f"""
        mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
        mkdir /sys/kernel/config/nullb/bench; cd /sys/kernel/config/nullb/bench
        echo {mebibytes} >size; echo 2 >irqmode; echo 20000 >completion_nsec; echo 1 >no_sched
        echo {int(keeps_data)} >memory_backed; echo 1 >power""")
    cleanup.callback(guest.os, "rmdir", "/sys/kernel/config/nullb/bench")
    return "/dev/bench"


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
