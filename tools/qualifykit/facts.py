"""What a host is and has: its system, its cards and their addresses."""

from __future__ import annotations

import json
import re
from pathlib import PurePath

from benchkit.hosts import Host
from labkit import LabError

DEVICES = "/sys/class/infiniband"


def read_line(host: Host, path: str) -> str:
    """Empty if there is no such file, since drivers differ in what they offer."""
    try:
        return host.machine.read(path).decode(errors="replace").strip()
    except OSError:
        return ""


def names_in(host: Host, directory: str) -> list[str]:
    return sorted(host.machine.os("listdir", directory)) if host.machine.exists(directory) else []


def link_name(host: Host, path: str) -> str:
    return PurePath(host.machine.os("readlink", path)).name if host.machine.exists(path) else ""


def has_program(host: Host, program: str) -> bool:
    return any(host.machine.exists(str(PurePath(directory, program)))
               for directory in host.machine.os("get_exec_path"))


def kernel_release(host: Host) -> str:
    return read_line(host, "/proc/sys/kernel/osrelease")


def kernel_version(host: Host) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", kernel_release(host))[:2]))


def describe_system(host: Host) -> str:
    names = re.findall(r'^PRETTY_NAME="?([^"\n]*)', read_line(host, "/etc/os-release"), re.M)
    return ", ".join([*names, host.run("uname", "-m").strip(), f"{host.cpu_count} CPUs"])


def describe_model(host: Host, directory: str) -> str:
    vendor, part = (read_line(host, f"{directory}/device/{name}") for name in ("vendor", "device"))
    if not vendor or "virtual" in host.machine.os("readlink", directory):
        return f"not a PCI card ({read_line(host, f'{directory}/node_desc')})"
    words = [f"PCI {vendor[2:]}:{part[2:]}", read_line(host, f"{directory}/hca_type"),
             read_line(host, f"{directory}/board_id"),
             "a virtual function" * host.machine.exists(f"{directory}/device/physfn")]
    if has_program(host, "lspci"):
        line = host.spawn(["lspci", "-s", link_name(host, f"{directory}/device")])
        line.wait()
        words.insert(0, line.stdout.partition(": ")[2].strip())
    return ", ".join(filter(None, words))


def describe_driver(host: Host, device: str) -> str:
    """A software device has no link to its driver, and is known by its description."""
    directory = f"{DEVICES}/{device}"
    software = {"rxe": "rdma_rxe", "Software iWARP stack": "siw"}
    module = (software.get(read_line(host, f"{directory}/node_desc"))
              or link_name(host, f"{directory}/device/driver/module")
              or link_name(host, f"{directory}/device/driver"))
    if not module:
        return "unknown"
    is_foreign = "O" in read_line(host, f"/sys/module/{module}/taint")
    return " ".join(filter(None, [module, read_line(host, f"/sys/module/{module}/version"),
                                  "(built outside the kernel's tree)" * is_foreign]))


def describe_card(host: Host, device: str) -> list[tuple[str, str]]:
    directory = f"{DEVICES}/{device}"
    ports = [(f"port {port}", ", ".join(
        read_line(host, f"{directory}/ports/{port}/{name}").split(": ")[-1]
        for name in ("state", "link_layer", "rate")))
        for port in names_in(host, f"{directory}/ports")]
    return [("card", f"{device}: {describe_model(host, directory)}"),
            ("firmware", read_line(host, f"{directory}/fw_ver") or "none"),
            ("driver", describe_driver(host, device)), *ports]


def describe_cards(host: Host, used: set[str]) -> list[tuple[str, str]]:
    """Those that carried I/O, or else all."""
    devices = sorted(used) or names_in(host, DEVICES)
    return [row for device in devices for row in describe_card(host, device)] or [("card", "none")]


def find_address(host: Host) -> str:
    """The first that belongs to an active RDMA port, and IPv4 before IPv6."""
    links = json.loads(host.run("rdma", "-j", "link")) if names_in(host, DEVICES) else []
    active = {link.get("netdev") for link in links if link.get("state") == "ACTIVE"}
    addresses = [each for interface in json.loads(host.run("ip", "-j", "address", "show", "up"))
                 if interface.get("ifname") in active or (
                     interface.get("link_type") == "infiniband" and interface["operstate"] == "UP")
                 for each in interface["addr_info"] if each.get("scope") == "global"]
    if not addresses:
        raise LabError("no active RDMA port has an IP address; mend what doctor reports, or name "
                       "an address with ADDRESS=")
    ipv4 = [each for each in addresses if each["family"] == "inet"]
    return str((ipv4 or addresses)[0]["local"])
