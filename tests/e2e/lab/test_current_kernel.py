"""The kernel from Debian's backports, and what only its ublk driver can do."""

import pytest

from harness import UBLK, Client, KiB, MiB, pattern
from harness.release import release_binaries

pytestmark = [pytest.mark.soak, pytest.mark.lab]

SIZE = 64 * MiB


@pytest.fixture
def current(lab, trial):
    return lab.single("backports", trial)


def attribute(guest, device, name):
    return guest.read_text(f"/sys/block/{device[5:]}/{name}").strip()


def restart(client):
    return client.node.spawn([client.node.client_binary, "restart", client.device])


def grow_export(client, image):
    """Doubles it, and expects the device to follow."""
    client.server.stop()
    client.node.run(["fallocate", "-l", 2 * SIZE, image])
    client.server.start()
    client.wait_for_log("has grown", count=2)  # of the export, then of the device
    assert attribute(client.node, client.device, "size") == str(2 * SIZE // 512)


def start_server_on_mapped_disk(guest):
    disk = guest.dm(f"0 {SIZE // 512} linear {guest.loop(guest.image(SIZE))} 0")
    return disk, guest.start_server(disk, cache="none")


def start_stuck_write(guest, client, disk):
    """Returns a writer whose request waits at the server's disk until `guest.undo("stall")`."""
    guest.write(guest.path("data"), pattern(64 * KiB))
    guest.run(["dmsetup", "suspend", "--nolockfs", disk])
    guest.hold("stall", ["dmsetup", "resume", disk])
    writer = guest.spawn(["dd", f"if={guest.path('data')}", f"of={client.device}", "bs=64K",
                          "oflag=direct"])
    guest.wait_for(lambda: attribute(guest, client.device, "inflight").split()[1] != "0", "a write")
    return writer


def test_the_main_job(current, data_path, front_end):
    image = current.pinnable_image(SIZE)
    client = current.serve(image, front_end, data_path=data_path)
    assert data_path in client.server.log
    device = current.attach(client)
    directory = current.filesystem(device=device)
    current.load(f"{directory}/data")
    current.unmount(directory)
    if not front_end:
        current.detach(device)
    client.stop()
    client.server.stop()
    current.fsck(image)
    current.load(f"{current.mount(current.loop(image))}/data", verify_only=1)


def test_a_mounted_ublk_device_follows_its_exports_growth(current, data_path):
    image = current.pinnable_image(SIZE)
    client = current.serve(image, {"command": "attach"}, data_path=data_path)
    device = client.device
    assert device.startswith("/dev/ublkb")
    directory = current.filesystem(device=device)
    load = current.start_load(f"{directory}/file", size=8 * MiB)
    grow_export(client, image)
    current.run(["resize2fs", device])
    current.run(["fallocate", "-l", SIZE + MiB, f"{directory}/large"])
    restart(client).check()
    assert attribute(current, device, "size") == str(2 * SIZE // 512)
    load.wait_for_progress()
    load.stop()
    current.unmount(directory)
    current.fsck(image)
    current.load(device, size=MiB, offset=2 * SIZE - MiB)


@pytest.mark.parametrize("options", [
    {"device": "/dev/nbd3"}, {"connections": 2},
    {"wrapper": ["unshare", "-m", "sh", "-ec",
                 'mount -t tmpfs none /mnt; cp -ax /dev/. /mnt; mount -B /dev/shm /mnt/shm; '
                 'mount --move /mnt /dev; exec "$@"', "sh"]},
], ids=["device", "connections", "container"])
def test_the_default_is_nbd_where_only_that_will_do(current, options):
    current.run("modprobe -a nbd ublk_drv")
    client = current.start_client(current.start_server("memory:1M"), command="attach", **options)
    assert client.device.startswith("/dev/nbd")


def test_an_nbd_device_stays_one_under_the_default(current):
    binary = current.path("rdma-nbd-client")
    current.run(["install", f"{release_binaries('a8e8311')}/rdma-nbd-client", binary])
    client = Client(current, current.start_server("memory:8M"), command="attach", name="chosen",
                    binaries=current.directory).start()
    device = client.device
    assert device.startswith("/dev/nbd")
    current.run(["install", current.client_binary, binary])
    restart(client).check()
    current.load(device, size=MiB)
    client.kill()
    assert client.start().device == device
    current.load(device, size=MiB)


def test_each_restart_under_load_quiesces_the_device(current, data_path):
    image = current.pinnable_image(SIZE)
    client = current.serve(image, UBLK, data_path=data_path)
    directory = current.filesystem(device=client.device)
    load = current.start_load(f"{directory}/file", size=8 * MiB)
    for count in range(1, 11):
        restart(client).check()
        # It says so only when the kernel has called off every tag.
        assert client.log.count(f"quiesced {client.device}") == count
        load.wait_for_progress()
    load.stop()
    current.unmount(directory)
    current.run([current.client_binary, "detach", client.device])
    assert client.wait() == 0
    current.fsck(image)
    assert "WARNING" not in current.kernel_messages()


def test_the_old_client_finishes_what_it_has_taken(current):
    disk, server = start_server_on_mapped_disk(current)
    binary, gate = current.path("rdma-nbd-client"), current.path("gate")
    current.run(["install", current.client_binary, binary])
    client = Client(current, server, binaries=current.directory, **UBLK).start()
    current.os("mkfifo", gate)
    current.os("unlink", binary)
    current.write(binary, f'#!/bin/sh\n[ "$2" = --check ] || read line <{gate}\n'
                          f'exec {current.client_binary} "$@"\n', mode=0o700)
    writer = start_stuck_write(current, client, disk)
    restarting = restart(client)
    client.wait_for(lambda: "quiescing" in client.log or "restarting" in client.log, "the restart")
    current.undo("stall")
    writer.check(timeout=60)  # while its successor is kept from starting
    current.run(f"echo >{gate}")
    restarting.check()
    assert current.read(disk, 0, 64 * KiB) == pattern(64 * KiB)


def test_a_restart_goes_on_if_requests_do_not_finish(current):
    disk, server = start_server_on_mapped_disk(current)
    client = current.start_client(server, **UBLK)
    writer = start_stuck_write(current, client, disk)
    restarting = restart(client)
    client.wait_for_log("still has requests in flight")
    client.wait_for_log("restarting as")
    current.undo("stall")
    restarting.check()
    writer.check()
    assert current.read(disk, 0, 64 * KiB) == pattern(64 * KiB)


def test_a_device_from_the_latest_release_restarts_grows_and_detaches(current):
    image = current.pinnable_image(SIZE)
    binary = current.path("rdma-nbd-client")
    current.run(["install", f"{release_binaries()}/rdma-nbd-client", binary])
    client = Client(current, current.start_server(image), binaries=current.directory,
                    **UBLK).start()
    load = current.start_load(client.device, size=8 * MiB)
    current.run(["install", current.client_binary, binary])
    for _ in range(2):
        restart(client).check()
        load.wait_for_progress()
    assert client.log.count("quiescing") == 2
    load.stop()
    grow_export(client, image)
    current.run([current.client_binary, "detach", client.device])
    assert client.wait() == 0
