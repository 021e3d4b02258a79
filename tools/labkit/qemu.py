"""One run of QEMU: its command line, its monitor, and its end."""

from __future__ import annotations

import json
import os
import platform
import re
import socket
import subprocess
from pathlib import Path
from typing import Any

from .errors import LabError, MachineDied
from .programs import find_program


def kvm_is_usable() -> bool:
    """/dev/kvm alone is not enough: some virtual hosts have one under which a guest hangs."""
    return (os.access("/dev/kvm", os.R_OK | os.W_OK)
            and re.search(r"^flags.*\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.M)
            is not None)


def escaped(path: Path) -> str:
    """A path as the value of a QEMU option."""
    return str(path).replace(",", ",,")


def accelerator(parallel: bool, counts_instructions: bool) -> list[str]:
    if counts_instructions:
        # Without `sleep`, an idle guest's clock would leap ahead, and time-outs would expire.
        return ["-accel", "tcg,thread=single", "-icount", "shift=0,sleep=on", "-cpu", "Westmere"]
    if kvm_is_usable():
        return ["-accel", "kvm", "-cpu", "host"]
    return ["-accel", f"tcg,thread={'multi' if parallel else 'single'}", "-cpu", "Westmere"]


class Qemu:
    def __init__(self, arguments: list[str], fds: list[int], log: Path, terminal: bool) -> None:
        """QEMU inherits `fds`. With `terminal`, the guest's /dev/hvc0 is our stdin and stdout."""
        if platform.machine() != "x86_64":
            raise LabError("the lab runs the host's programs in an x86-64 guest; use such a host")
        self.agent_socket, agent = socket.socketpair()
        self._monitor_socket, monitor = socket.socketpair()
        command = [
            find_program("setpriv"), "--pdeathsig", "KILL",  # no guest outlives us
            find_program("qemu-system-x86_64"), "-nodefaults", "-no-reboot",
            "-display", "none", "-device", "virtio-serial-pci",
            "-chardev", f"socket,id=agent,fd={agent.fileno()}",
            "-device", "virtserialport,chardev=agent,nr=1",
            "-chardev", f"socket,id=monitor,fd={monitor.fileno()}", "-mon", "monitor,mode=control",
            "-chardev", f"file,id=console,path={escaped(log)},append=on",
            "-serial", "chardev:console", *arguments]
        if terminal:
            command += ["-chardev", "stdio,id=terminal,signal=off",
                        "-device", "virtconsole,chardev=terminal"]
        with agent, monitor, open(log, "ab") as errors:
            self.process = subprocess.Popen(
                command, pass_fds=[agent.fileno(), monitor.fileno(), *fds], stderr=errors,
                stdin=None if terminal else subprocess.DEVNULL, stdout=None if terminal else errors)
        self._replies = self._monitor_socket.makefile("rb")
        self._greeted = False

    def command(self, name: str, /, **arguments: Any) -> Any:
        """Runs a command of the QEMU Machine Protocol."""
        if not self._greeted:
            self._greeted = True
            self.command("qmp_capabilities")
        self._monitor_socket.sendall(json.dumps({"execute": name, "arguments": arguments}).encode())
        for line in self._replies:
            reply = json.loads(line)
            if "return" in reply:
                return reply["return"]
            if "error" in reply:
                raise LabError(f"QEMU refused {name}: {reply['error']['desc']}")
        raise MachineDied(f"QEMU ended during {name}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._replies.close()
        self._monitor_socket.close()
