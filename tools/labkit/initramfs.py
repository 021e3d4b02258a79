"""Packs what a guest needs before it can see the host's files."""

from __future__ import annotations

import shlex
import stat
from pathlib import Path

from .kernel import Kernel
from .programs import find_program

HERE = Path(__file__).resolve().parent


def build(kernel: Kernel, modules: dict[str, bytes], settings: dict[str, str]) -> bytes:
    """`modules` are loaded in order. `settings` become the variables that init.sh describes."""
    settings = {**settings, "modules": " ".join(modules), "module_directory": str(kernel.modules)}
    files = {
        "init": (HERE / "init.sh").read_bytes(),
        "busybox": Path(find_program("busybox")).read_bytes(),
        "agent.py": (HERE / "agent.py").read_bytes(),
        "settings": "".join(f"{name}={shlex.quote(value)}\n"
                            for name, value in settings.items()).encode(),
        **modules,
        "TRAILER!!!": b"",
    }
    return b"".join(cpio_entry(name, data) for name, data in files.items())


def cpio_entry(name: str, data: bytes) -> bytes:
    """One executable file in the kernel's "newc" archive format."""
    inode, mode, owner, group, links, time = 0, stat.S_IFREG | 0o755, 0, 0, 1, 0
    fields = (inode, mode, owner, group, links, time, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
    return padded(header.encode()) + padded(data)


def padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
