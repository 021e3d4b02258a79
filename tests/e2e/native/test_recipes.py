"""The recipes that need no kernel device, as written. lab/test_manual.py has the others."""

import os
import shlex
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from harness import KiB, MiB, pattern
from harness.libvirt import start_domain
from harness.manual import blocks

RECIPES, VMS = "docs/recipes.md", "docs/vms.md"


class Site:
    """Gives the commands a private /run, key and state, and TCP on loopback."""

    def __init__(self, node):
        self.node = node
        self.address = f"tcp://{node.address}:{node.free_port()}"
        private = f"--key {node.key} --state-dir {node.path('state')}"
        os.mkdir(node.path("bin"))
        for binary, flags in ((node.server_binary, f"--listen {self.address} {private}"),
                              (node.client_binary, private)):
            node.write(node.path(f"bin/{Path(binary).name}"),
                       f'#!/bin/sh\nexec {binary} "$@" {flags}\n', mode=0o755)

    def blocks(self, heading, page=RECIPES):
        return [block.replace("/run/", f"{self.node.tmpfs}/")
                for block in blocks(page, heading, HOST1=self.address)]

    def shell(self, commands):
        return (f"export PATH={self.node.path('bin')}:$PATH "
                f"RDMA_NBD_RUNTIME_DIR={self.node.tmpfs}; cd {self.node.directory}\n{commands}")

    def run(self, commands):
        return self.node.run(self.shell(commands))

    def export(self, commands):
        """The last of the commands is the server."""
        *first, last = commands.splitlines()
        server = self.node.spawn(self.shell("\n".join([*first, f"exec {last}"])))
        self.node.wait_for(lambda: "listening on" in server.log or not server.running, "the server")
        assert server.running, repr(server)
        return server

    def signal_clients(self, number):
        for pidfile in Path(self.node.tmpfs).glob("*.pid"):
            with suppress(ProcessLookupError):
                os.kill(int(pidfile.read_text()), number)
            if number == signal.SIGKILL:
                pidfile.unlink()

    def stop(self, server):
        self.signal_clients(signal.SIGTERM)
        self.node.wait_for(lambda: not any(Path(self.node.tmpfs).glob("*.pid")), "clients to end")
        server.signal(signal.SIGTERM)
        server.check()


@pytest.fixture
def site(native):
    site = Site(native)
    yield site
    site.signal_clients(signal.SIGKILL)


def test_a_qcow2_image_is_exported_raw_or_as_it_is(native, site):
    convert, export, use = site.blocks("A qcow2 image")
    site.run("qemu-img create -f qcow2 vm.qcow2 20G; qemu-io vm.qcow2 -c 'write -P 1 0 64k'")
    server = site.export(convert)
    site.run(f"rdma-nbd-client serve {site.address}/disk --run "
             + shlex.quote("qemu-io -f raw $uri -c 'read -P 1 0 64k'"))
    site.stop(server)

    server = site.export(export)
    site.run(use)
    site.run(f"qemu-io -f qcow2 nbd+unix:///?socket={native.tmpfs}/vm.sock -c 'write -P 2 19G 1M'")
    site.stop(server)
    site.run("qemu-img check vm.qcow2; qemu-io vm.qcow2 -c 'read -P 1 0 64k' -c 'read -P 2 19G 1M'")


def test_each_node_has_its_own_overlay_on_a_golden_image(native, site):
    golden = pattern(MiB)
    image = native.image(name="golden.img", data=golden)
    server = site.export(site.blocks("Many readers of one image")[0])
    overlay, = site.blocks("An overlay for each node")
    for node in 1, 2:
        site.run(overlay.replace(f"{native.tmpfs}/", f"{native.tmpfs}/{node}-")
                 .replace("node.qcow2", f"{node}.qcow2"))
        site.run(f"qemu-io {node}.qcow2 -c 'write -P {node} 0 4k'")
    for node in 1, 2:
        site.run(f"qemu-img convert -O raw {node}.qcow2 seen")
        assert native.read(native.path("seen")) == bytes([node]) * 4 * KiB + golden[4 * KiB:]
    site.stop(server)
    assert native.read(image) == golden


def assert_outlasts_its_client(site, start_qemu, drive):
    """`start_qemu` takes the value for qemu's -monitor. `drive` is as qemu-io names it."""
    node = site.node
    image, monitor_path = node.image(MiB), f"{node.tmpfs}/monitor"
    server = site.export(f"rdma-nbd-server export {image}")
    serve = site.blocks("Through an NBD socket", VMS)[0]
    site.run(serve)
    qemu = start_qemu(f"unix:{monitor_path},server=on,wait=off")
    node.wait_for(lambda: node.exists(monitor_path) or not qemu.running, "qemu")
    assert qemu.running, repr(qemu)

    with node.connect(monitor_path) as monitor:
        monitor.sendall(f'qemu-io {drive} "write -P 1 0 4k"\n'.encode())
        node.wait_for(lambda: node.read(image, 0, 4 * KiB) == b"\1" * 4 * KiB, "the first write")
        site.signal_clients(signal.SIGKILL)
        os.unlink(f"{node.tmpfs}/vm.sock")
        # The next client starts only once qemu has tried to reconnect, in vain.
        with socket.create_server(f"{node.tmpfs}/vm.sock", family=socket.AF_UNIX) as stand_in:
            monitor.sendall(f'qemu-io {drive} "write -P 2 0 4k"\n'.encode())
            stand_in.settimeout(30)
            stand_in.accept()[0].close()
        site.run(serve)
        node.wait_for(lambda: node.read(image, 0, 4 * KiB) == b"\2" * 4 * KiB, "the held write")
    qemu.kill()
    site.stop(server)


@pytest.mark.lab  # it needs the lab's qemu, though no guest
def test_qemu_holds_a_write_until_a_killed_client_is_replaced(native, site):
    command = site.blocks("Through an NBD socket", VMS)[1].strip()
    assert_outlasts_its_client(site, lambda monitor: native.spawn(
        f"exec {command} -S -nodefaults -display none -monitor {monitor}"), "virtio0")


@pytest.mark.soak
def test_libvirt_holds_a_write_until_a_killed_client_is_replaced(native, site):
    disk = site.blocks("Through an NBD socket", VMS)[2]
    assert_outlasts_its_client(site, lambda monitor: start_domain(native, disk, monitor),
                               "-d virtio-disk0/virtio-backend")


@pytest.mark.soak
def test_libvirt_reconnects_to_a_vhost_user_socket(native, site):
    def is_connected():
        return '"vmm":"connected"' in native.run(site.shell(
            f"{native.client_binary} status --json")).stdout
    server = site.export(f"rdma-nbd-server export {native.image(MiB)}")
    serve = site.blocks("With qemu", VMS)[0]
    memory, disk = site.blocks("With libvirt", VMS)
    site.run(serve)
    qemu = start_domain(native, disk, "none", memory)
    assert is_connected(), repr(qemu)
    site.signal_clients(signal.SIGKILL)
    site.run(serve)
    assert is_connected()
    qemu.kill()
    site.stop(server)
