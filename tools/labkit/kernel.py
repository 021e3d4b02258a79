"""Debian's kernels, fetched into the cache without being installed."""

from __future__ import annotations

import lzma
import re
import shutil
import sys
from pathlib import Path
from typing import Sequence

from .apt import BACKPORTS, Apt, open_apt
from .cache import cache_directory, cached
from .errors import LabError
from .programs import output_of

PACKAGES = {"6.12": "linux-image-6.12-amd64", "6.1": "linux-image-amd64",
            "backports": "linux-image-amd64"}
DEFAULT_VERSION = "6.12"

# Loaded before the guest has a root, and before its second CPU runs; see init.sh.
BOOT_MODULES = """virtio_pci virtio_blk virtio_net virtio_console 9pnet_virtio 9p overlay dummy
    rdma_ucm nbd loop ext4""".split()
# Older kernels' drivers ask for these by algorithm, which needs a root. Newer ones have none.
CHECKSUM_MODULES = ["crc32_generic", "crc32c_generic"]


class Kernel:
    def __init__(self, version: str) -> None:
        """`version` is a key of PACKAGES, or a directory that holds an unpacked kernel package."""
        if version in PACKAGES:
            self.root = cached(f"linux-{version}", lambda directory: fetch(version, directory))
        elif list(Path(version).glob("boot/vmlinuz-*")):
            self.root = Path(version).resolve()
        else:
            raise LabError(f"unknown kernel '{version}'; give {', '.join(PACKAGES)}, or a "
                           "directory with boot/vmlinuz-* and lib/modules")
        self.is_backport = version == "backports"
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


def fetch(version: str, directory: Path) -> None:
    if not shutil.which("apt-cache"):
        raise LabError(f"the lab fetches its kernel with apt, which is missing; unpack Debian's "
                       f"package of that kernel as {cache_directory()}/linux-{version}")
    with open_apt(backports=version == "backports") as apt:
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
    for name in apt.dependencies(PACKAGES[version]):
        if name.startswith(wanted):
            return name.removeprefix("linux-image-")
    if version == "backports":
        raise LabError(f"{BACKPORTS} has no {PACKAGES[version]}; give a directory with a kernel")
    raise LabError(f"apt knows no Linux {version} ({PACKAGES[version]}); enable Debian 12's "
                   "security updates and run `apt-get update` as root")
