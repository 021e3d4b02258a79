"""File systems and block devices behind the server: healthy, slow, full and failing."""

import signal

import nbd
import pytest

from harness import (KiB, MiB, Server, assert_explains, because, finish, nbd_error, pattern,
                     run_mix, start_write)
from harness.outage import assert_fails_for_good

SECTORS_PER_MIB = MiB // 512


@pytest.mark.parametrize("kind", ["ext4", "xfs", "tmpfs", "loop"])
def test_each_kind_of_store_works_with_and_without_io_uring(guest, kind):
    contents = pattern(MiB)
    source = guest.image(data=contents,
                         directory=guest.filesystem(kind) if kind in ("ext4", "xfs")
                         else guest.tmpfs)
    if kind == "loop":
        source = guest.loop(source)
    for disabled in 0, 2:
        guest.sysctl("kernel.io_uring_disabled", disabled)
        client = guest.serve(source)
        contents = run_mix(client, contents, seed=disabled, batches=10)
        for program in client, client.server:
            assert ("io_uring" in program.log) == bool(disabled), program.log
            program.stop()
        assert guest.read(source) == contents


def test_tiny_writes_to_a_4kn_device_spare_their_neighbours(guest):
    expected = bytearray(pattern(MiB))
    image = guest.image(data=expected)
    client = guest.serve(guest.loop(image, sector_size=4096), cache="none")
    disks = [client.connect() for _ in range(3)]
    # Every other sector, and then 3 bytes in every 7 across the edge of two blocks.
    places = [(offset, 512) for offset in range(0, 64 * KiB, 1024)]
    places += [(offset, 3) for offset in range(128 * KiB - 700, 128 * KiB + 700, 7)]
    requests = []
    for number, (offset, length) in enumerate(places):
        expected[offset:offset + length] = data = pattern(length, offset + 1)
        disk = disks[number % len(disks)]
        requests.append((disk, start_write(disk, data, offset)))
    finish(*requests)
    disks[0].flush()
    assert disks[1].pread(MiB, 0) == guest.read(image) == expected

    guest.load(guest.attach(client), size=256 * KiB, bssplit="512/100")


def flush_count(guest, loop):
    return int(guest.read_text(f"/sys/block/{loop[5:]}/stat").split()[15])


def test_a_device_gets_flushes_and_fua_from_when_it_has_a_write_cache(guest):
    loop = guest.loop(guest.image(MiB))
    setting = f"/sys/block/{loop[5:]}/queue/write_cache"
    guest.run(f"echo write through >{setting}")
    guest.hold("no cache", f"echo write back >{setting}")
    disk = guest.serve(loop).connect()

    def flushes_for(request):
        before = flush_count(guest, loop)
        request()
        return flush_count(guest, loop) - before

    assert flushes_for(disk.flush) == 0
    guest.undo("no cache")
    assert flushes_for(disk.flush) > 0
    # The kernel makes FUA a flush for this device.
    assert flushes_for(lambda: disk.pwrite(pattern(4096), 0, nbd.CMD_FLAG_FUA)) > 0


def test_a_mounted_device_is_refused_and_an_exported_one_cannot_be_mounted(guest):
    directory = guest.filesystem()
    server = Server(guest, guest.disk)
    assert_explains(server.refused(), guest.disk, "mount")
    guest.unmount(directory)
    server.start()
    assert guest.run(["mount", guest.disk, directory], check=False).status != 0
    assert_explains(Server(guest, guest.disk).refused(), guest.disk)


@pytest.mark.parametrize("kind, cache", [("tmpfs", None), ("ext4", "writeback"), ("ext4", "none")])
def test_a_full_disk_refuses_writes_and_goes_on(guest, kind, cache):
    if kind == "tmpfs":
        directory = guest.mount("tmpfs", "-t", "tmpfs", "-o", "size=4M")
    else:
        directory = guest.filesystem(kind, guest.loop(guest.image(16 * MiB, "small")))
    image = guest.image(64 * MiB, directory=directory, data=pattern(MiB))
    disk = guest.serve(image, cache=cache).connect()
    filler = guest.run(f"cat /dev/zero >{directory}/filler", check=False)
    assert "No space left" in filler.stderr

    with nbd_error("ENOSPC"):
        disk.pwrite(pattern(2 * MiB), 32 * MiB)
    assert disk.pread(MiB, 0) == pattern(MiB)
    assert disk.pread(MiB, 60 * MiB) == bytes(MiB)

    guest.os("unlink", f"{directory}/filler")
    guest.os("sync")
    disk.pwrite(pattern(MiB, 1), 32 * MiB)
    disk.flush()
    assert guest.read(image, 32 * MiB, MiB) == pattern(MiB, 1)


def test_bad_sectors_fail_only_their_own_requests(guest):
    guest.write(guest.disk, pattern(MiB), offset=0)
    guest.os("sync")
    device = guest.dm(f"0 {SECTORS_PER_MIB} linear {guest.disk} 0\n"
                      f"{SECTORS_PER_MIB} {SECTORS_PER_MIB} error\n")
    disk = guest.serve(device).connect()
    for offset in MiB + 4096, MiB - 4096:
        with nbd_error("EIO"):
            disk.pread(8192, offset)
    with nbd_error("EIO"):
        disk.pwrite(bytes(4096), MiB)
    assert disk.pread(MiB, 0) == pattern(MiB)
    disk.pwrite(b"still writable", 0)
    assert disk.pread(14, 0) == b"still writable"


@pytest.mark.parametrize("role", ["server", "client"])
def test_sigterm_finishes_a_write_that_waits_for_the_disk(guest, role):
    image = guest.image(MiB)
    device = guest.dm(f"0 {SECTORS_PER_MIB} linear {guest.loop(image)} 0")
    client = guest.serve(device)
    program = client if role == "client" else client.server
    disk = client.connect()
    guest.run(["dmsetup", "suspend", device])
    cookie = start_write(disk, pattern(4096), 0)
    # Requests are taken in order, so the answer to this one shows that the write has arrived.
    disk.block_status(512, 8192, lambda *_: 0)

    program.signal(signal.SIGTERM)
    program.wait_for_log("stopping")
    assert program.running and not disk.aio_command_completed(cookie)
    guest.run(["dmsetup", "resume", device])
    finish((disk, cookie))
    assert program.wait() == 0
    assert guest.read(image, 0, 4096) == pattern(4096)
    if role == "server":
        client.kill()


@pytest.mark.parametrize("role", ["server", "client"])
def test_sigterm_syncs(guest, role):
    directory = guest.filesystem("xfs")
    image = guest.image(MiB, directory=directory)
    guest.os("sync")
    client = guest.serve(image)
    stopped, other = (client, client.server) if role == "client" else (client.server, client)
    client.connect().pwrite(pattern(4096), 0)
    if other is client:
        client.pause()  # before it flushes by itself
    stopped.stop()
    # As a power cut would, this drops all that is not yet on the disk.
    guest.run(["xfs_io", "-x", "-c", "shutdown", directory])
    other.kill()
    guest.unmount(directory)
    assert guest.read(guest.mount(guest.disk) + "/disk", 0, 4096) == pattern(4096)


def test_a_writer_does_not_resume_on_a_file_that_was_changed_behind_the_server(guest):
    image = guest.image(MiB, directory=guest.filesystem("ext4"))
    client = guest.serve(image)
    disk = client.connect()
    disk.pwrite(pattern(4096), 0)
    client.server.stop()
    client.server.start()
    assert disk.pread(4096, 0) == pattern(4096)

    client.server.stop()
    guest.write(image, b"restored", offset=0)
    client.server.start()
    assert_fails_for_good(client, disk, because("contents-changed"))
