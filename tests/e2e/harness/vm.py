"""A Linux guest on a vhost-user-blk disk. A lab guest cannot migrate, as it mounts the host."""

import re
import shlex
from pathlib import Path

from labkit import wait_for
from labkit.initramfs import cpio_entry
from labkit.kernel import DEFAULT_VERSION, Kernel
from labkit.programs import find_program, output_of
from labkit.qemu import Qemu, accelerator

INIT = """#!/busybox sh
/busybox mkdir -p /bin /proc /sys /dev /mnt /lib64
/busybox mount -t proc proc /proc
/busybox --install -s /bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /ld-linux-x86-64.so.2 /lib64/
export PATH=/:/bin LD_LIBRARY_PATH=/
for module in {modules}; do insmod /$module; done
until port=$(ls /dev/vport*); do sleep 0.1; done
exec 3<>$port
while true; do
    read -r line <&3 || {{ sleep 0.1; continue; }}
    sh -ec "$line" >/output 2>&1 3>&-
    echo "@status $?" >>/output
    cat /output >&3
done
"""


def initramfs(kernel):
    programs = [find_program(name) for name in ("fio", "mkfs.ext4", "e2fsck")]
    libraries = re.findall(r"(/\S+) \(0x", output_of("ldd", *programs))
    modules = kernel.boot_modules([])
    files = {"init": INIT.format(modules=" ".join(modules)).encode(), **modules,
             **{Path(path).name: Path(path).read_bytes()
                for path in (find_program("busybox"), *programs, *libraries)}, "TRAILER!!!": b""}
    return b"".join(cpio_entry(name, data) for name, data in files.items())


class Vm:
    """`command` is a qemu command line with 1G of memory and the disk."""

    def __init__(self, node, command, incoming=None):
        kernel, image = Kernel(DEFAULT_VERSION), Path(node.path("initramfs"))
        if not image.exists():
            image.write_bytes(initramfs(kernel))
        self.log = Path(node.path(node.unique("console")))
        # In a migration, the emulator loses some of its own CPUs' writes if the memory is a
        # multiple of 256 KiB: that path of cpu_physical_memory_sync_dirty_bitmap() skips the TLBs.
        command = command.replace("1G", f"{512 * 1024 + 8}K").replace("\\\n", "")
        self.qemu = Qemu([
            *shlex.split(command)[1:], *accelerator(False, False), "-smp", "2",
            "-kernel", str(kernel.image), "-initrd", str(image), "-append",
            "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests",
            *(["-incoming", incoming] if incoming else [])], [], self.log, False)
        self.qemu.agent_socket.settimeout(300)
        self.lines = self.qemu.agent_socket.makefile("r")

    def run(self, command):
        self.qemu.agent_socket.sendall(f"{command}\n".encode())
        output = ""
        while "@status" not in output:
            line = self.lines.readline()
            assert line, f"qemu has ended: {self.log.read_text()}"
            output += line
        output, status = output.split("@status ")
        assert status == "0\n", f"{command}: {output}{self.log.read_text()}"
        return output.strip()

    def migrate(self, address):
        self.qemu.command("migrate-set-parameters", **{"max-bandwidth": 4 << 30})
        self.qemu.command("migrate", uri=address)
        wait_for(lambda: self.qemu.command("query-migrate")["status"] in ("completed", "failed"),
                 "the migration", 300)
        assert self.qemu.command("query-migrate")["status"] == "completed", self.log.read_text()

    def end(self):
        self.qemu.kill()
        print(self.log.read_text())
        self.lines.close()
        self.qemu.agent_socket.close()
