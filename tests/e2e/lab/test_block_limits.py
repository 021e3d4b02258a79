"""An attached device is like the server's disk, and owes nothing to the last one of its number."""

import re
import struct
from uuid import uuid4

import pytest

from harness import CHECKOUT, UBLK, Client, KiB, MiB, assert_explains, pattern
from harness.devices import attribute, both_frontends, command

DISK_SIGNATURE = 0x1234abcd


def partitioned_image(node, sector_size=512, size=8 * MiB):
    """One partition of 4 MiB, at 1 MiB."""
    table = struct.pack("<440xI2x4xB3xII48xH", DISK_SIGNATURE, 0x83, MiB // sector_size,
                        4 * MiB // sector_size, 0xaa55)
    return node.image(size, data=table)


def queue(guest, device, *names):
    return [int(attribute(guest, device, f"queue/{name}")) for name in names]


def sector_size_of(guest, server, **options):
    client = guest.start_client(server, command="attach", **options)
    size, = queue(guest, client.device, "logical_block_size")
    client.stop()
    return size


@both_frontends
def test_a_partition_table_that_fits_both_sector_sizes_is_refused(guest, frontend):
    server = guest.start_server(guest.loop(partitioned_image(guest, 4096), sector_size=4096))
    client = Client(guest, server, command="attach", frontend=frontend)
    assert_explains(client.refused(), "--sector-size 4096", "--sector-size 512")

    client.options["sector_size"] = 4096
    device = client.start().device
    assert attribute(guest, f"{device}p1", "start") == str(MiB // 512)
    client.connect().pwrite(pattern(8 * KiB), MiB)
    assert guest.read(f"{device}p1", 0, 8 * KiB) == pattern(8 * KiB)


def test_a_device_has_the_sector_size_of_its_contents_or_else_the_servers(guest):
    disk = guest.loop(guest.image(8 * MiB), sector_size=4096)
    server = guest.start_server(disk)

    def size_with(*parts, **options):
        writer = guest.start_client(server)
        handle = writer.connect()
        handle.zero(2 * MiB, 0)
        for offset, data in parts:
            handle.pwrite(data, offset)
        writer.stop()
        return sector_size_of(guest, server, **options)

    def table(kind, start, length):
        return 446, struct.pack("<4xB3xII48xH", kind, start, length, 0xaa55)

    def ext4(offset, block_size):
        guest.run(["mkfs.ext4", "-qF", "-b", block_size, guest.path("fs"), "1M"])
        return offset, guest.read(guest.path("fs"), 0, 8 * KiB)

    assert size_with() == 4096
    for size in 512, 4096:
        assert size_with(table(0xee, 1, 2047), (size, b"EFI PART")) == size
        assert size_with(table(0x83, 256, 1024), ext4(256 * size, 4096)) == size
    assert size_with(table(0x83, 2048, 8192)) == 512
    assert [size_with(ext4(0, block_size)) for block_size in (1024, 4096)] == [512, 4096]

    state = guest.path("state")
    assert size_with((0, pattern(KiB)), sector_size=512, state_dir=state) == 512
    assert sector_size_of(guest, server, state_dir=state) == 512
    assert_explains(Client(guest, server, command="attach").refused(), "--sector-size")


def test_serve_prints_the_sector_size_and_hangs_up_on_a_device_with_another(guest):
    disk = guest.loop(partitioned_image(guest, 4096), sector_size=4096)
    client = guest.serve(disk, {"queues": 2})
    assert re.findall(r"/dev/nbd0 (-b \d+)", client.log) == ["-b 4096"] * 2
    device = guest.attach(client)
    guest.run(["dd", f"if={device}", "count=1", "of=/dev/null"], check=False)
    client.wait_for_log("'-b 4096'")
    client.wait_for_log(f"disconnected {device}")
    guest.detach(device)
    device = guest.attach(client, "-b", 4096)
    guest.read(device, 0, 4096)
    assert attribute(guest, f"{device}p1", "start") == str(MiB // 512)


@pytest.mark.soak
@both_frontends
def test_a_device_that_is_taken_back_keeps_its_sector_size(guest, frontend):
    server = guest.start_server(guest.image(MiB + 512))
    client = guest.start_client(server, command="attach", frontend=frontend, sector_size="4K")
    assert "last 512 bytes" in client.log and "--sector-size" not in client.log
    client.options.update(device=client.device, sector_size=512)
    client.kill()
    assert_explains(client.refused(), "4096-byte sectors")
    client.options["sector_size"] = None
    status = client.start().status()
    assert (status["sector_bytes"], status["device_size_bytes"]) == (4096, MiB)


@pytest.mark.soak
def test_a_ublk_device_has_the_limits_of_the_servers_disk(guest):
    guest.run("modprobe sd_mod && modprobe scsi_debug dev_size_mb=8 physblk_exp=4 lbpu=1 "
              "opt_xferlen_exp=5 opt_blks=384 unmap_granularity=128")
    guest.hold("scsi_debug", ["rmmod", "scsi_debug"])
    guest.wait_for(lambda: guest.exists("/dev/sda"), "the disk")
    names = "physical_block_size", "minimum_io_size", "optimal_io_size", "discard_granularity"
    assert queue(guest, "/dev/sda", *names) == [8 * KiB, 16 * KiB, 192 * KiB, 64 * KiB]
    client = guest.serve("/dev/sda", UBLK)
    assert queue(guest, client.device, *names) == [8 * KiB, 16 * KiB, 64 * KiB, 64 * KiB]


@pytest.mark.soak
def test_status_shows_the_size_of_a_device_that_could_not_grow(guest):
    client = guest.serve(guest.image(MiB), UBLK)
    client.server.control("resize", "disk", "2M")
    client.wait_for_log("Linux 6.16")
    status = client.status()
    assert (status["device_size_bytes"], status["size_bytes"]) == (MiB, 2 * MiB)
    assert "1 MiB of the export's 2 MiB" in client.control("status").stdout


@both_frontends
@pytest.mark.parametrize("rotational", ["0", "1"])
def test_a_device_rotates_as_the_disk_does_and_has_no_io_scheduler(guest, frontend, rotational):
    disk = guest.loop(guest.image(MiB))
    guest.write(f"/sys/block/{disk[5:]}/queue/rotational", rotational)
    guest.defer(guest.write, f"/sys/block/{disk[5:]}/queue/rotational", "0")
    client = guest.start_client(guest.start_server(disk), command="attach", frontend=frontend,
                                queues=1)
    assert "[none]" in attribute(guest, client.device, "queue/scheduler")
    assert attribute(guest, client.device, "queue/rotational") == rotational


TUNING = {"rotational": "1", "scheduler": "kyber", "nr_requests": "7", "max_sectors_kb": "64",
          "nomerges": "2", "rq_affinity": "2", "iostats": "0", "write_cache": "write through",
          "discard_max_bytes": "4096", "read_ahead_kb": "12"}


@pytest.mark.parametrize("end", ["detach", "force", pytest.param("stop", marks=pytest.mark.soak)])
def test_an_nbd_device_carries_nothing_over(guest, end):
    guest.run("modprobe kyber-iosched")
    # The kernel keeps this use's discard granularity, and checks later limits against it.
    earlier = guest.serve(guest.image(MiB, "earlier"), {"command": "attach", "sector_size": 4096})
    scheduler = f"/sys/block/{earlier.device[5:]}/queue/scheduler"
    earlier.stop()
    guest.write(scheduler, "mq-deadline")  # as at boot, whatever has used the device since
    client = guest.serve(partitioned_image(guest), {"command": "attach"})
    device = client.options["device"] = client.device

    def settings(device=device):
        values = {name: attribute(guest, device, name)
                  for name in ["ro", *(f"queue/{name}" for name in TUNING)]}
        return values | {"queue/discard_max_bytes": int(values["queue/discard_max_bytes"]) // 4096}

    fresh = settings()
    assert guest.exists(f"{device}p1")
    guest.run(["blockdev", "--setro", device])
    for name, value in TUNING.items():
        guest.write(f"/sys/block/{device[5:]}/queue/{name}", value)
    assert settings().items() & fresh.items() == set()
    if end == "force":  # while it is open, so that the next attach must do the clearing
        guest.run(f"exec 3<{device}; {guest.client_binary} detach --force {device} 3<&-")
        client.wait()
    else:
        if end == "detach":
            command(guest, "detach", "disk")  # by its name
            assert client.wait() == 0
        else:
            client.stop()
        unused = settings("/dev/nbd15")
        assert not guest.exists(f"{device}p1") and settings() == fresh | {
            name: unused[name] for name in ("queue/scheduler", "queue/nr_requests")}
    client.start()
    assert settings() == fresh and "warning" not in client.log


def link_target(guest, link):
    return guest.run(["readlink", "-e", f"/dev/disk/{link}"], check=False).stdout.strip()


@pytest.mark.soak
def test_udev_names_both_kinds_of_device_and_is_waited_for(systemd_guest):
    guest = systemd_guest
    guest.write("/etc/udev/rules.d/61-rdma-nbd.rules",
                (CHECKOUT / "tools/package/61-rdma-nbd.rules").read_text())
    guest.run("udevadm control --reload")
    server = guest.start_server(partitioned_image(guest))
    for frontend in "nbd", "ublk":
        uuid = uuid4()
        client = guest.start_client(server, command="attach", frontend=frontend)
        partition = f"{client.device}p1"
        guest.run("udevadm settle")
        guest.run(["mkfs.ext4", "-qF", "-L", frontend, "-U", uuid, partition])
        links = [f"by-uuid/{uuid}", f"by-label/{frontend}", "by-id/rdma-nbd-disk-part1",
                 f"by-partuuid/{DISK_SIGNATURE:x}-01"]
        for link in links:
            guest.wait_for(lambda: link_target(guest, link) == partition, link)
        command(guest, "detach", client.device)
        assert client.wait() == 0
        guest.run("udevadm settle")
        assert guest.run("find /dev/disk -lname '*nbd*' -o -lname '*ublkb*' | grep -v diskseq",
                         check=False).stdout == ""

    guest.write("/etc/udev/rules.d/10-slow.rules",
                'ACTION=="change", KERNEL=="nbd0", PROGRAM="/bin/sleep 4"\n')
    guest.run("udevadm control --reload")
    client = Client(guest, server, command="attach", device="/dev/nbd0")
    for _ in range(2):
        command(guest, "detach", client.start().device)
        assert client.wait() == 0


@pytest.mark.soak
def test_detach_waits_for_a_udev_event_that_began_during_its_flush(systemd_guest):
    guest, rules = systemd_guest, "/etc/udev/rules.d/10-held.rules"
    held, released = guest.path("held"), guest.path("released")
    script = guest.path("hold.sh")
    guest.write(script, f"touch {held}; until [ -e {released} ]; do sleep 0.1; done\n")
    server = guest.start_server("memory:8M")
    client = guest.start_client(server, command="attach", device="/dev/nbd0")
    guest.run("udevadm settle")
    guest.write(rules, f'ACTION=="change", KERNEL=="nbd0", PROGRAM="/bin/sh {script}"\n')
    guest.hold("rules", f"touch {released}; rm {rules}; udevadm control --reload")
    guest.run("udevadm control --reload")

    server.pause()
    detach = guest.spawn([client.binary, "detach", client.device])
    guest.wait_for(lambda: "waiting for the server to flush" in detach.log, "the flush")
    guest.run("udevadm trigger --action=change /dev/nbd0")
    guest.wait_for(lambda: guest.exists(held), "udev to open the device")
    server.resume()
    assert client.wait() == 0
    guest.wait_for(lambda: "waiting for udev" in detach.log, "detach to wait")
    guest.write(released, "")
    assert detach.wait() == 0
    assert not guest.exists("/sys/block/nbd0/pid")
