"""Debian's kernels, fetched into the cache without being installed."""

from __future__ import annotations

import lzma
import re
import sys
from pathlib import Path
from typing import Sequence

from .apt import Apt, open_apt
from .cache import cache_directory, cached
from .errors import LabError
from .programs import output_of

VERSIONS = ["6.12", "6.1", "backports"]
DEFAULT_VERSION = "6.12"

# Loaded before the guest has a root, and before its second CPU runs; see init.sh.
BOOT_MODULES = """virtio_pci virtio_blk virtio_net virtio_console 9pnet_virtio 9p overlay dummy
    rdma_ucm nbd loop ext4""".split()
# Older kernels' drivers ask for these by algorithm, which needs a root. Newer ones have none.
CHECKSUM_MODULES = ["crc32_generic", "crc32c_generic"]


class Kernel:
    def __init__(self, version: str) -> None:
        """`version` is one of VERSIONS, or a directory that holds an unpacked kernel package."""
        if version in VERSIONS:
            self.root = cached(f"linux-{version}", lambda directory: fetch(version, directory))
        elif list(Path(version).glob("boot/vmlinuz-*")):
            self.root = Path(version).resolve()
        else:
            raise LabError(f"unknown kernel '{version}'; give {', '.join(VERSIONS)}, or a "
                           "directory with boot/vmlinuz-* and lib/modules")
        self.suites = foreign_suites(version)
        self.image = next(self.root.glob("boot/vmlinuz-*"))
        self.release = self.image.name.removeprefix("vmlinuz-")
        self.modules = self.root / "lib" / "modules"
        if not (self.modules / self.release / "modules.dep").exists():
            output_of("depmod", "-b", self.root, self.release)

    def boot_modules(self, others: Sequence[str]) -> dict[str, bytes]:
        """Returns the modules by name, in loading order, unpacked here where that is fast."""
        known = (self.modules / self.release / "modules.dep").read_text()
        checksums = [name for name in CHECKSUM_MODULES if f"/{name}.ko" in known]
        plan = output_of("modprobe", "-C", "/dev/null", "-d", self.root, "-S", self.release,
                         "--show-depends", "--all", *checksums, *BOOT_MODULES, *others)
        paths = dict.fromkeys(map(Path, re.findall(r"^insmod (.*\.ko(?:\.xz)?)", plan, re.M)))
        return {path.name.removesuffix(".xz"):
                lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
                for path in paths}


def host_release() -> str:
    """Debian's code name, or "" on another distribution."""
    text = Path("/etc/os-release").read_text()
    found = re.search(r"^VERSION_CODENAME=(\w+)", text, re.M)
    return found[1] if found and "ID=debian" in text.splitlines() else ""


def foreign_suites(version: str) -> list[str]:
    """Where a kernel comes from that the host's own release of Debian does not have."""
    if version == "backports":
        return ["trixie", "trixie-backports"]
    return ["bookworm"] if version == "6.1" and host_release() != "bookworm" else []


def fetch(version: str, directory: Path) -> None:
    if not host_release():
        raise LabError("the lab can fetch its kernels only on Debian; unpack Debian's package of "
                       f"Linux {version} as {cache_directory()}/linux-{version}, or use this "
                       "host's own RDMA device, as in `make demo ON_HOST=1`")
    with open_apt(foreign_suites(version)) as apt:
        release = find_release(apt, version)
        image = f"linux-image-{release}"
        print(f"lab: downloading {image} into {directory.parent}, once; it is not installed",
              file=sys.stderr)
        # Newer kernels come in several packages.
        parts = [name for name in apt.dependencies(image) if name.endswith(release)]
        try:
            apt.unpack([image, *parts], directory)
        except LabError as error:
            raise LabError(f"{error}; run `apt-get update` as root and try again") from None
    # They also leave it to their installation to fill /boot.
    if not (link := directory / "boot" / f"vmlinuz-{release}").exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(f"../lib/modules/{release}/vmlinuz")
    output_of("depmod", "-b", directory, release)


def find_release(apt: Apt, version: str) -> str:
    wanted = "linux-image-" if version == "backports" else f"linux-image-{version}."
    # A release's own kernel has the first name, and a later one that it also offers the second.
    for package in "linux-image-amd64", f"linux-image-{version}-amd64":
        for name in apt.dependencies(package):
            if name.startswith(wanted):
                return name.removeprefix("linux-image-")
    if suites := foreign_suites(version):
        raise LabError(f"{suites[-1]} has no such kernel; give a directory with one")
    raise LabError(f"apt knows no Linux {version}; on Debian 12 or 13, enable the security updates "
                   "and run `apt-get update` as root")
