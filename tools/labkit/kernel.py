"""Fetches Debian's kernels, without installing them, into a cache that all checkouts share."""

from __future__ import annotations

import fcntl
import lzma
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Sequence

from .errors import LabError
from .machine import SYSTEM_PATH

PACKAGES = {"6.12": "linux-image-6.12-amd64", "6.1": "linux-image-amd64"}
DEFAULT_VERSION = "6.12"

# Loaded before the guest has a root, and before its second CPU runs; see init.sh.
BOOT_MODULES = """virtio_pci virtio_blk virtio_net virtio_console 9pnet_virtio 9p overlay dummy
    crc32_generic crc32c_generic rdma_rxe rdma_ucm nbd loop ext4""".split()


def find_program(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")
    if not path:
        raise LabError(f"the lab needs {name}, which is missing; run `tools/setup lab`")
    return path


def output_of(program: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run([find_program(program), *arguments], cwd=cwd, text=True,
                          capture_output=True, env={**os.environ, "LC_ALL": "C"})
    if done.returncode != 0:
        raise LabError(f"{program} failed: {done.stderr.strip()}")
    return done.stdout


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdma-nbd" / "lab"


class Kernel:
    def __init__(self, version: str) -> None:
        """`version` is a key of PACKAGES, or a folder that holds an unpacked kernel package."""
        if version in PACKAGES:
            self.root = fetch(version)
        elif list(Path(version).glob("boot/vmlinuz-*")):
            self.root = Path(version).resolve()
        else:
            raise LabError(f"unknown kernel '{version}'; give {', '.join(PACKAGES)}, or a folder "
                           "with boot/vmlinuz-* and lib/modules")
        self.image = next(self.root.glob("boot/vmlinuz-*"))
        self.release = self.image.name.removeprefix("vmlinuz-")
        self.modules = self.root / "lib" / "modules"
        if not (self.modules / self.release / "modules.dep").exists():
            output_of("depmod", "-b", self.root, self.release)

    def boot_modules(self, others: Sequence[str]) -> dict[str, bytes]:
        """Returns the modules by name, in loading order, unpacked here where that is fast."""
        plan = output_of("modprobe", "-C", "/dev/null", "-d", self.root, "-S", self.release,
                         "--show-depends", "--all", *BOOT_MODULES, *others)
        paths = dict.fromkeys(map(Path, re.findall(r"^insmod (.*\.ko(?:\.xz)?)", plan, re.M)))
        return {path.name.removesuffix(".xz"):
                lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
                for path in paths}


def fetch(version: str) -> Path:
    """Returns the kernel's folder, which appears only once it is complete."""
    folder = cache_folder() / f"linux-{version}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                unpack(version, partial)
                partial.rename(folder)
    return folder


def unpack(version: str, folder: Path) -> None:
    package = find_package(version)
    print(f"lab: downloading {package} into {folder.parent}, once; it is not installed",
          file=sys.stderr)
    try:
        output_of("apt-get", "download", package, cwd=folder)
    except LabError as error:
        raise LabError(f"{error}; run `apt-get update` as root and try again") from None
    archive = next(folder.glob("*.deb"))
    output_of("dpkg-deb", "--extract", archive, folder)
    archive.unlink()
    if not (folder / "lib").exists():
        (folder / "lib").symlink_to("usr/lib")
    output_of("depmod", "-b", folder, package.removeprefix("linux-image-"))


def find_package(version: str) -> str:
    wanted = rf"Depends: (linux-image-{re.escape(version)}\.\S+)"
    if not shutil.which("apt-cache"):
        raise LabError(f"the lab fetches its kernel with apt, which is missing; unpack Debian 12's "
                       f"Linux {version} package as {cache_folder()}/linux-{version}")
    try:
        found = re.search(wanted, output_of("apt-cache", "depends", PACKAGES[version]))
    except LabError:
        found = None
    if not found:
        raise LabError(f"apt knows no Linux {version} ({PACKAGES[version]}); enable Debian 12's "
                       "security updates and run `apt-get update` as root")
    return found[1]
