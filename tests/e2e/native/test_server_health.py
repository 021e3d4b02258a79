"""A source or a state directory that has gone is reported, and a refused takeover does no harm."""

import os
import re
import shutil
import time

import nbd
import pytest

from harness import Client, KiB, MiB, assert_explains, because, nbd_error, pattern
from harness.outage import assert_fails_for_good, state_files

DATA = pattern(4 * KiB)


def wait_for_health(server, is_healthy):
    server.wait_for(lambda: server.status()["healthy"] == is_healthy, f"health to be {is_healthy}")
    return server.status()["reason"]


def test_a_deleted_source_is_served_reported_and_can_be_rescued(native):
    image = native.image(MiB)
    client = native.serve(image)
    server, disk = client.server, client.connect()
    os.replace(native.image(MiB, "other"), image)
    assert_explains(server.refusal("remove", "disk"), "deleted or replaced", "--force")
    reason = wait_for_health(server, False)
    assert_explains(reason, image, "deleted or replaced")
    assert reason in server.log
    assert_explains(server.refusal("status", safe_to_restart=True), "deleted")

    disk.pwrite(DATA, 0)
    with nbd_error("EIO"):
        disk.flush()
    client.stop(status=1)
    native.run(re.search("'(cp .*)'", reason)[1].replace("NEW-FILE", native.path("rescued")))
    assert native.read(native.path("rescued"), 0, len(DATA)) == DATA
    assert_explains(server.refusal("remove", "disk", force=True), "removed", "data is gone")


@pytest.mark.parametrize("place, cache", [("directory", "none"), ("tmpfs", None)])
def test_a_stop_saves_a_deleted_source_and_fails(native, place, cache):
    directory = f"{getattr(native, place)}/images"
    os.mkdir(directory)
    client = native.serve(native.image(64 * MiB, directory=directory), cache=cache)
    disk = client.connect()
    disk.pwrite(DATA, MiB, nbd.CMD_FLAG_FUA)
    shutil.rmtree(directory)
    with nbd_error("EIO"):
        disk.pwrite(DATA, 0, nbd.CMD_FLAG_FUA)
    client.kill()
    client.server.stop(status=1)
    copy = re.search(r"saved as (\S+);", client.server.log)[1]
    assert native.read(copy) == DATA + bytes(MiB - len(DATA)) + DATA + bytes(63 * MiB - len(DATA))
    assert os.stat(copy).st_blocks * 512 < 8 * MiB


def test_a_source_that_was_moved_is_noticed_without_any_client(native):
    image, moved = native.image(MiB), native.path("moved")
    server = native.start_server(image, read_only=True)
    os.rename(image, moved)
    assert_explains(wait_for_health(server, False), image, moved)
    assert_explains(server.refusal("status", safe_to_restart=True), moved)
    os.rename(moved, image)
    wait_for_health(server, True)
    os.rename(image, moved)
    assert_explains(server.control("remove", "disk").stderr, moved)


def test_a_state_directory_that_has_gone_is_unhealthy_until_it_is_back(native):
    client = native.serve(native.image(MiB))
    server, disk = client.server, client.connect()
    shutil.rmtree(server.options["state_dir"])
    assert_explains(wait_for_health(server, False), server.options["state_dir"])
    assert_explains(server.refusal("status", safe_to_restart=True), "state file")
    disk.pwrite(DATA, 0)
    os.mkdir(server.options["state_dir"])
    wait_for_health(server, True)
    server.kill()
    server.start()
    assert disk.pread(len(DATA), 0) == DATA


def test_a_takeover_that_cannot_be_saved_does_not_disturb_the_holder(native):
    holder = native.serve(native.image(MiB))
    server, disk = holder.server, holder.connect()
    state, = state_files(server)
    os.mkdir(f"{state}.new")
    rival = Client(native, server, takeover=True)
    assert_explains(rival.refused(), "state file")
    disk.pwrite(DATA, 0)
    assert holder.status()["last_error"] is None

    # Its lease is on record, so it needs no save to come back.
    holder.pause()
    server.wait_for_log(because("no-heartbeat"))
    holder.resume()
    assert disk.pread(len(DATA), 0) == DATA

    os.rmdir(f"{state}.new")
    wait_for_health(server, True)
    server.kill()
    server.start()
    assert disk.pread(len(DATA), 0) == DATA
    rival.start()
    assert_fails_for_good(holder, disk, because("lease-lost"))


def test_a_takeover_that_is_refused_its_memory_gives_the_lease_back(native):
    server = native.start_server(native.pinnable_image(MiB), data_path="one-sided", encrypt=None)
    holder = native.start_client(server, encrypt="off")
    disk = holder.connect()
    assert_explains(Client(native, server, takeover=True, encrypt="on").refused(), "one-sided")
    disk.pwrite(DATA, 0)
    assert [each["id"] for each in server.status()["exports"][0]["sessions"]] == [
        holder.status()["session"]]


@pytest.mark.soak
def test_each_further_writer_on_a_host_starts_as_soon_as_the_second(native):
    server = native.start_server(native.image(MiB), writers=8)
    for _ in range(8):
        began = time.monotonic()
        native.start_client(server, state_dir=native.path("shared"), queues=1)
    assert time.monotonic() - began < 6, "it has waited a second or two for each earlier writer"
