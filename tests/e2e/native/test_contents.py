"""A client resumes only on the contents that it has seen, and always on those."""

import random
import shutil

import pytest

from harness import KiB, MiB, because, finish, nbd_error, pattern, start_write
from harness.churn import Churn
from harness.outage import SEED, assert_fails_for_good, short_and_long

OLD, NEW = pattern(64 * KiB, 1), pattern(64 * KiB, 2)


def assert_refuses(client, disk):
    with nbd_error("EIO"):
        disk.pread(512, 0)
    assert because("contents-changed") in client.status()["reason"]
    client.stop(status=1)


@pytest.mark.parametrize("end, options", [
    ("stop", {}), ("kill", {}), ("stop", {"id": "chosen"}), ("kill", {"encrypt": "off"})])
def test_no_writer_resumes_without_its_last_write(native, end, options):
    image = native.image(MiB)
    client = native.serve(image, **options)
    server, disk = client.server, client.connect()
    for offset in range(0, MiB, 4 * KiB):
        disk.pwrite(OLD[:4 * KiB], offset)
    disk.flush()
    snapshot = native.read(image)
    disk.pwrite(NEW[:100], 300 * KiB + 7)
    disk.flush()
    getattr(server, end)()
    native.write(image, snapshot)
    server.start()
    assert_fails_for_good(client, disk, because("contents-changed"), str(300 * KiB + 7))
    assert native.read(image) == snapshot


def test_a_snapshot_of_the_whole_host_lacks_the_last_zeroes(native):
    image = native.image(data=OLD)
    client = native.serve(image)
    server, disk = client.server, client.connect()
    state = server.options["state_dir"]
    shutil.copytree(state, native.path("state"))
    disk.zero(4 * KiB, 0)
    disk.flush()
    server.kill()
    native.write(image, OLD)
    shutil.copytree(native.path("state"), state, dirs_exist_ok=True)
    server.start()
    assert_fails_for_good(client, disk, "rolled back")


@pytest.mark.parametrize("server_options, client_options", [
    ({"read_only": True}, {}), ({}, {"read_only": True}), ({}, {})],
    ids=["read-only export", "reader", "writer"])
def test_what_was_only_read_counts_too(native, server_options, client_options):
    image = native.image(data=OLD)
    server = native.start_server(image, **server_options)
    client = native.start_client(server, **client_options)
    disk = client.connect()
    disk.pread(len(OLD), 0)
    server.kill()
    native.write(image, NEW * 2)
    server.start()
    assert_refuses(client, disk)


def test_a_write_that_waits_in_the_outage_hides_nothing(native):
    image = native.image(MiB)
    client = native.serve(image)
    server, disk = client.server, client.connect()
    disk.pwrite(OLD, 0)
    server.stop()
    client.wait_for_log("reconnecting")
    write = start_write(disk, NEW, 0)
    native.write(image, bytes(MiB))
    server.start()
    with nbd_error("EIO"):
        finish((disk, write))
    assert_refuses(client, disk)
    assert native.read(image) == bytes(MiB)


@pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])
def test_the_samples_outlive_a_restart_of_the_client(native, read_only):
    image = native.image(data=OLD)
    server = native.start_server(image)
    client = native.start_client(server, read_only=read_only)
    disk = client.connect()
    disk.pread(len(OLD), 0)
    client.control("restart")
    server.stop()
    native.write(image, NEW)
    server.start()
    assert_refuses(client, disk)


def test_new_times_and_growth_are_no_change(native):
    image = native.image(MiB)
    client = native.serve(image)
    disk = client.connect()
    disk.pwrite(OLD, 0)
    client.server.stop()
    native.run(["touch", "--date=2001-01-01", image])
    client.server.start()
    assert disk.pread(len(OLD), 0) == OLD
    client.server.stop()
    native.os("truncate", image, 2 * MiB)
    client.server.start()
    assert disk.pread(len(OLD), 0) == OLD


@pytest.mark.parametrize("options", [{}, {"read_only": True, "shared": True}],
                         ids=["writer", "reader"])
def test_what_another_writer_has_changed_is_no_reason_to_refuse(native, options):
    server = native.start_server(native.image(data=OLD), writers=2)
    client = native.start_client(server, **options)
    disk = client.connect()
    disk.pread(len(OLD), 0)
    client.pause()
    server.kill()
    other = native.start_client(server.start())
    other.connect().pwrite(NEW, 0)
    other.stop()
    client.resume()
    assert disk.pread(len(NEW), 0) == NEW

    server.stop()
    native.write(server.arguments[0], OLD)
    server.start()
    assert_refuses(client, disk)


def scribble(disks, chance):
    """Starts changes that overlap each other, on several queues."""
    started = []
    for disk in disks * 16:
        offset, length = chance.randrange(48 * KiB), chance.choice([1, 512, 4 * KiB, 9000])
        start = chance.choice([disk.aio_trim, disk.aio_zero, None, None, None])
        started.append((disk, start(length, offset) if start else
                        start_write(disk, chance.randbytes(length), offset)))
    return started


@short_and_long("count", 6, 1000)
def test_no_good_resume_is_refused(native, count):
    chance = random.Random(SEED)
    server = native.start_server(native.image(MiB, "a"), native.image(4 * MiB, "b"))
    scribbler, other = (native.start_client(server, export=name, queues=4) for name in "ab")
    disks, load = [scribbler.connect() for _ in range(4)], Churn(other)
    for _ in range(count):
        finish(*scribble(disks, chance))
        in_flight = scribble(disks, chance)
        chance.choice([server.kill, server.kill, server.stop])()
        server.start()
        finish(*in_flight)
        disks[0].pread(64 * KiB, 0)
        load.wait_for_progress()
    assert load.stop() == native.read(native.path("b"))
