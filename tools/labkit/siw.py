"""Builds Soft-iWARP, which Debian leaves out, from Debian's source of a lab kernel."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from .apt import open_apt
from .cache import cached
from .errors import LabError
from .kernel import Kernel
from .machine import SYSTEM_PATH
from .programs import output_of

SOURCE_FOLDER = "drivers/infiniband/sw/siw"


def siw_module(kernel: Kernel) -> Path:
    version = package_version(kernel)
    folder = cached(f"siw-{kernel.release}-{version}", lambda into: build(kernel, version, into))
    return folder / "siw.ko"


def needed_modules(module: Path) -> list[str]:
    return re.findall(r"[\w-]+", output_of("modinfo", "--field=depends", module))


def package_version(kernel: Kernel) -> str:
    found = re.search(rb" Debian (\d[\w.+~-]+) \(", kernel.image.read_bytes())
    if not found:
        raise LabError(f"{kernel.image} is not Debian's, so the lab has no source for its siw; "
                       "use one of Debian's kernels, or the fabric rxe")
    return found[1].decode()


def build(kernel: Kernel, version: str, folder: Path) -> None:
    print(f"lab: building siw for Linux {kernel.release} into {folder.parent}, once",
          file=sys.stderr)
    # Not in the cache, whose path may hold a space: the kernel's makefiles cannot take one.
    with tempfile.TemporaryDirectory(prefix="rdma-nbd-siw-") as scratch:
        root = Path(scratch)
        download(kernel, version, root)
        source = unpack_source(root)
        compile_module(kernel, root, source)
        shutil.copy(source / "siw.ko", folder)


def download(kernel: Kernel, version: str, root: Path) -> None:
    headers = f"linux-headers-{kernel.release}"
    source = "linux-source-" + ".".join(version.split(".")[:2])
    with open_apt(kernel.is_backport) as apt:
        parts = [name for name in apt.dependencies(f"{headers}={version}")
                 if re.match("linux-(headers|kbuild)-", name)]
        try:
            apt.unpack([f"{name}={version}" for name in (headers, source, *parts)], root)
        except LabError as error:
            raise LabError(f"cannot get the source of Linux {version} for siw: {error}; run "
                           f"`apt-get update` as root, and remove {kernel.root} to get the kernel "
                           "that Debian has now") from None


def unpack_source(root: Path) -> Path:
    """tar stops reading once it has the one folder."""
    archive = next(root.glob("usr/src/linux-source-*.tar.xz"))
    member = f"{archive.name.removesuffix('.tar.xz')}/{SOURCE_FOLDER}"
    output_of("tar", "--extract", "--use-compress-program=xz -T0", "--occurrence", "--file",
              archive, member, cwd=root)
    return root / member


def compile_module(kernel: Kernel, root: Path, source: Path) -> None:
    headers = root / "usr" / "src" / f"linux-headers-{kernel.release}"
    makefile = headers / "Makefile"
    makefile.write_text(makefile.read_text().replace("/usr/src/", f"{root}/usr/src/"))
    try:
        # The environment of an outer make, with its flags, must not reach this one.
        output_of("make", f"-j{os.cpu_count()}", "-C", headers, f"M={source}", "CONFIG_RDMA_SIW=m",
                  "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0", "modules",
                  environment={"PATH": SYSTEM_PATH})
    except LabError as error:
        raise LabError(f"cannot build siw for Linux {kernel.release}: {error}\n"
                       "run `tools/setup lab`, or use the fabric rxe") from None
