"""A recent libvirt that runs the host's qemu, with nothing installed and no daemon."""

import os

from labkit.apt import open_apt
from labkit.cache import cached

DOMAIN = """
<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>vm</name>
  <memory unit='MiB'>64</memory>{memory}
  <os><type arch='x86_64'>hvm</type></os>
  <devices>{devices}</devices>
  <qemu:commandline><qemu:arg value='-monitor'/><qemu:arg value='{monitor}'/></qemu:commandline>
</domain>
"""


def fetch(directory):
    """Debian 13's, with every library that it needs, down to libc."""
    packages, found = set(), {"libvirt-clients", "libvirt-daemon-driver-qemu"}
    with open_apt(["trixie"]) as apt:
        while found:
            packages |= found
            needed = apt.dependencies(f"^({'|'.join(found)})$")
            found = {name for name in needed if name.startswith("lib")} - packages
        apt.unpack(sorted(packages), directory)


def start_domain(node, devices, monitor, memory=""):
    """Starts it paused. Killing the returned process ends qemu too, with its PID namespace."""
    root, home = cached("libvirt", fetch), node.path("libvirt")
    libraries = f"{root}/usr/lib/x86_64-linux-gnu"
    os.makedirs(f"{home}/etc")
    node.write(f"{home}/etc/qemu.conf", 'stdio_handler = "file"\n')
    node.write(f"{home}/vm.xml", DOMAIN.format(devices=devices, monitor=monitor, memory=memory))
    # It looks for its CPU models in /usr/share, and as root it would want a user for qemu.
    script = (f"mount -t overlay -o lowerdir={root}/usr/share:/usr/share overlay /usr/share\n"
              f"unshare --map-user=1000 --map-group=1000 {libraries}/ld-linux-x86-64.so.2 "
              f"--library-path {libraries} {root}/usr/bin/virsh -c qemu:///embed?root={home} "
              f"create --paused --validate {home}/vm.xml\n"
              "echo started; exec sleep infinity")
    process = node.spawn(
        ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc",
         "sh", "-ec", script],
        env={"HOME": home, "LIBVIRT_DRIVER_DIR": f"{libraries}/libvirt/connection-driver"})
    node.wait_for(lambda: "started" in process.stdout or not process.running, "libvirt")
    return process
