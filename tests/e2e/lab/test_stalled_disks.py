"""A disk that stalls stops only its own exports, even with one worker."""

import time

import nbd
import pytest

from harness import KiB, MiB, Server, finish, pattern, start_write

DATA = pattern(4 * KiB)


def is_blocked_in(server, function, thread="worker"):
    def matches(task):
        try:
            name, stack = (server.node.read_text(f"/proc/{server.pid}/task/{task}/{file}")
                           for file in ("comm", "stack"))
        except (FileNotFoundError, ProcessLookupError):  # io_uring's threads come and go
            return False
        return name.startswith(thread) and function in stack

    return any(map(matches, server.node.os("listdir", f"/proc/{server.pid}/task")))


def request_ages(server):
    return {each["name"]: each.get("oldest_request_seconds") for each in server.status()["exports"]}


def assert_works(disk):
    finish((disk, start_write(disk, DATA, 0)))
    finish((disk, disk.aio_flush()))
    assert disk.pread(len(DATA), 0) == DATA


def freeze(guest, directory):
    guest.run(["fsfreeze", "--freeze", directory])
    return guest.hold("frozen", ["fsfreeze", "--unfreeze", directory])


def test_a_blocked_worker_holds_up_no_other_export_and_shows_in_the_status(guest):
    directory = guest.filesystem("ext4")
    stalled = guest.image(MiB, "stalled", directory=directory)
    others = [f"{name}={guest.loop(guest.image(MiB, name))}" for name in ("early", "late")]
    server = guest.start_server(stalled, *others, "ram=memory:1M", workers=1)
    early = guest.start_client(server, export="early", queues=1).connect()
    client = guest.start_client(server, export="stalled", queues=1)
    disk = client.connect()
    freeze(guest, directory)
    write = start_write(disk, DATA, 0)
    server.wait_for(lambda: is_blocked_in(server, "vfs_write"), "the worker's own write")

    assert_works(early)
    for name in "late", "ram":
        assert_works(guest.start_client(server, export=name, queues=1).connect())
    ages = request_ages(server)
    assert ages["stalled"] and not ages["early"]

    before = server.status()["buffer_bytes"]
    guest.start_client(server, export="stalled", read_only=True, shared=True, queues=1).stop()
    server.wait_for(lambda: server.status()["buffer_bytes"] == before, "a visitor's buffers to go")

    guest.undo("frozen")
    finish((disk, write))
    assert guest.read(stalled, 0, len(DATA)) == DATA
    assert "reconnecting" not in client.log


def test_exports_that_cannot_close_hold_up_no_command_for_another(guest):
    directory = guest.filesystem("ext4")
    server = Server(guest, command="run", config=guest.path("server.conf"))
    head = f"[server]\nlisten = {server.address}\n[export late]\nsource = late\n"
    guest.write(server.options["config"], head + "[export other]\nsource = memory:1M\n")
    server.start().control("add", guest.image(MiB, "stalled", directory=directory))
    client = guest.start_client(server, export="stalled", queues=1)
    disk = client.connect()
    freeze(guest, directory)
    write = start_write(disk, DATA, 0)
    server.wait_for(lambda: request_ages(server)["stalled"], "the write")
    for _ in range(17):  # more than may wait at once
        assert "not answered" in server.refusal("remove", "stalled", force=True, timeout="100ms")

    guest.image(MiB, "late")
    server.control("set", "other", max_iops=100, save=True)
    server.control("reload")
    server.wait_for(lambda: server.control("status", "late", check=False).status == 0, "late")
    guest.undo("frozen")
    finish((disk, write))
    server.control("remove", "stalled")


def test_a_read_that_waits_for_a_stalled_trim_holds_up_no_other_export(guest):
    device = guest.dm(f"0 {1 << 20} linear {guest.disk} 0")
    stalled = guest.image(name="stalled", directory=guest.filesystem("ext4", device),
                          data=bytes(4 * MiB))
    server = guest.start_server(stalled, guest.image(MiB, "good"), workers=1)
    disk, good = (guest.start_client(server, export=name, queues=1).connect()
                  for name in ("stalled", "good"))
    guest.run(f"sync {stalled}; dd if={stalled} iflag=nocache count=0")
    guest.run(["dmsetup", "suspend", "--nolockfs", "--noflush", device])
    guest.hold("stall", ["dmsetup", "resume", device])
    # The trim waits for the first read, and the second read for the trim.
    first = disk.aio_pread(nbd.Buffer(4096), 0)
    server.wait_for(lambda: request_ages(server)["stalled"], "the first read")
    trim = disk.aio_trim(MiB, 0)
    server.wait_for(lambda: is_blocked_in(server, "vfs_fallocate", "rdma-nbd"), "the trim")
    second = disk.aio_pread(nbd.Buffer(4096), 3 * MiB)
    server.wait_for(lambda: is_blocked_in(server, "filemap_"), "the second read")

    assert_works(good)
    guest.undo("stall")
    finish((disk, first), (disk, trim), (disk, second))


@pytest.mark.soak
def test_a_tcp_link_outlasts_a_worker_that_takes_no_bytes(guest):
    directory = guest.filesystem("ext4")
    server = guest.start_server(guest.image(16 * MiB, directory=directory), link="tcp")
    client = guest.start_client(server, queues=1)
    disk = client.connect()
    freeze(guest, directory)
    first = start_write(disk, DATA, 0)
    server.wait_for(lambda: is_blocked_in(server, "vfs_write"), "the worker's own write")
    second = start_write(disk, pattern(4 * MiB), MiB)
    end = time.monotonic() + 15  # the link's limit for silence is 10 s
    while time.monotonic() < end:
        disk.poll(100)
    server.wait_for_log("the disk is slow")
    guest.undo("frozen")
    finish((disk, first), (disk, second))
    assert "reconnecting" not in client.log
