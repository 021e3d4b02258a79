"""Builds modules that Debian leaves out of a lab kernel, from Debian's source of that kernel."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from .apt import open_apt
from .cache import cached
from .errors import LabError
from .kernel import Kernel
from .machine import SYSTEM_PATH
from .programs import output_of

# Another release's kernel names its own compiler, and ours may lack one of that one's options.
OUR_COMPILER = ["CC=gcc", "CONFIG_CC_HAS_MIN_FUNCTION_ALIGNMENT="]


class Module(NamedTuple):
    name: str
    source: str  # in the kernel's tree: a directory with its own Makefile, or one C file
    setting: str


SIW = Module("siw", "drivers/infiniband/sw/siw", "CONFIG_RDMA_SIW=m")


def built_module(kernel: Kernel, module: Module) -> Path:
    version = package_version(kernel)
    directory = cached(f"{module.name}-{kernel.release}-{version}",
                       lambda into: build(kernel, version, module, into))
    return directory / f"{module.name}.ko"


def needed_modules(module: Path) -> list[str]:
    return re.findall(r"[\w-]+", output_of("modinfo", "--field=depends", module))


def package_version(kernel: Kernel) -> str:
    found = re.search(rb" Debian (\d[\w.+~-]+) \(", kernel.image.read_bytes())
    if not found:
        raise LabError(f"{kernel.image} is not Debian's, so the lab has no source to build its "
                       "modules from; use one of Debian's kernels, or the fabric rxe")
    return found[1].decode()


def build(kernel: Kernel, version: str, module: Module, directory: Path) -> None:
    print(f"lab: building {module.name} for Linux {kernel.release} into {directory.parent}, once",
          file=sys.stderr)
    # Not in the cache, whose path may hold a space: the kernel's makefiles cannot take one.
    with tempfile.TemporaryDirectory(prefix="rdma-nbd-module-") as scratch:
        root = Path(scratch)
        download(kernel, version, root)
        if kernel.suites:
            run_tools_on_own_libc(root)
        source = unpack_source(root, module)
        compile_module(kernel, root, module, source)
        shutil.copy(source / f"{module.name}.ko", directory)


def download(kernel: Kernel, version: str, root: Path) -> None:
    headers = f"linux-headers-{kernel.release}"
    source = "linux-source-" + ".".join(version.split(".")[:2])
    with open_apt(kernel.suites) as apt:
        parts = [name for name in apt.dependencies(f"{headers}={version}")
                 if re.match("linux-(headers|kbuild)-", name)]
        packages = [f"{name}={version}" for name in (headers, source, *parts)]
        try:
            apt.unpack(packages + (["libc6"] if kernel.suites else []), root)
        except LabError as error:
            raise LabError(f"cannot get the source of Linux {version}: {error}; run `apt-get "
                           f"update` as root, and remove {kernel.root} to get the kernel that "
                           "Debian has now") from None


def run_tools_on_own_libc(root: Path) -> None:
    """objtool and modpost need the C library of their own Debian release."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    for tool in list(root.glob("usr/lib/linux-kbuild-*/**/*")):
        if tool.is_file() and not tool.is_symlink() and tool.read_bytes().startswith(b"\x7fELF"):
            program = tool.rename(f"{tool}.elf")
            tool.write_text(f"#!/bin/sh\nexec {libraries}/ld-linux-x86-64.so.2 --library-path "
                            f'{libraries} --argv0 "$0" {program} "$@"\n')
            tool.chmod(0o755)


def unpack_source(root: Path, module: Module) -> Path:
    """Returns the directory to build in. tar stops reading once it has the module's files."""
    archive = next(root.glob("usr/src/linux-source-*.tar.xz"))
    member = f"{archive.name.removesuffix('.tar.xz')}/{module.source}"
    output_of("tar", "--extract", "--use-compress-program=xz -T0", "--occurrence", "--file",
              archive, member, cwd=root)
    source = root / member
    if source.is_dir():
        return source
    (source.parent / "Makefile").write_text(f"obj-m := {source.stem}.o\n")
    return source.parent


def compile_module(kernel: Kernel, root: Path, module: Module, source: Path) -> None:
    headers = root / "usr" / "src" / f"linux-headers-{kernel.release}"
    makefile = headers / "Makefile"
    makefile.write_text(makefile.read_text().replace("/usr/src/", f"{root}/usr/src/"))
    settings = [f"M={source}", module.setting, "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0",
                *(OUR_COMPILER if kernel.suites else [])]
    try:
        # The environment of an outer make, with its flags, must not reach this one.
        output_of("make", f"-j{os.cpu_count()}", "-C", headers, *settings, "modules",
                  environment={"PATH": SYSTEM_PATH})
    except LabError as error:
        raise LabError(f"{error}\nthis host cannot build {module.name} for Linux {kernel.release}; "
                       "run `tools/setup lab`, or use another kernel or fabric") from None
