"""An export moves with its id, and no client resumes on the copy that is left behind."""

import fcntl
import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import pytest

from harness import (KiB, MiB, Server, assert_explains, because, finish, nbd_error, pattern,
                     start_write)
from harness.release import FIRST_RELEASE, release_binaries

OLD, NEW = pattern(4 * KiB, 1), pattern(4 * KiB, 2)


def id_of(server):
    return server.status()["exports"][0]["id"]


def state_file_of(server, export_id):
    return Path(server.options["state_dir"]) / f"export-{export_id}.json"


@pytest.mark.parametrize("with_id", [False, True])
def test_a_writer_follows_a_move_and_the_old_copy_is_refused(native, with_id):
    old, new = native.image(MiB), native.path("moved")
    client = native.serve(old)
    server, disk = client.server, client.connect()
    disk.pwrite(OLD, 0)
    export_id = id_of(server)
    assert export_id in server.control("status").stdout

    server.control("remove", "disk", force=True)
    waiting = start_write(disk, NEW, len(OLD))
    shutil.copy(old, new)
    server.control("add", f"disk={new}", id=export_id)
    finish((disk, waiting))
    assert id_of(server) == export_id and native.read(new, 0, 8 * KiB) == OLD + NEW

    # After a kill no time stamp gives the old copy away, and the history is the right one.
    server.kill()
    server.options["id"] = export_id if with_id else None
    assert_explains(server.refused(), old, "left behind")
    server.arguments, server.options["id"] = [f"disk={new}"], export_id
    server.start()
    assert disk.pread(8 * KiB, 0) == OLD + NEW


def test_a_copy_in_memory_cannot_take_over_an_id(native):
    old, new = native.image(MiB), f"{native.tmpfs}/copy"
    server = native.serve(old).server
    export_id = id_of(server)
    server.control("remove", "disk", force=True)
    shutil.copy(old, new)
    assert_explains(server.refusal("add", f"disk={new}", id=export_id), "in memory", "on a disk")
    server.control("add", f"disk={old}")


def settings_of(server):
    return server.status()["exports"][0]["settings"]


def start_configured(native, settings):
    server = Server(native, command="run", config=native.path("server.conf"))
    native.write(server.options["config"],
                 f"[server]\nlisten = {server.address}\n[export disk]\n{settings}\n")
    return server.start()


@pytest.mark.parametrize("start", [
    lambda native: native.start_server(native.image(16 * MiB), allow="tester", cache="none"),
    lambda native: native.start_server("disk=memory:16M", allow="tester", encrypt="off"),
    lambda native: start_configured(native, "source = disk\nsize = 16M\nid = x\nallow = tester"),
], ids=["command line", "memory", "config"])
def test_a_live_move_keeps_every_write_the_id_and_the_settings(native, start):
    server = start(native)
    export_id, settings = id_of(server), settings_of(server)
    client = native.start_client(server)
    load = native.start_load(client)
    for name in "second", "third":
        load.wait_for_progress()
        assert "Moved 'disk'" in server.control("move", "disk", native.path(name)).stdout
    load.wait_for_progress()
    assert client.status()["counters"]["reconnects"] == 0
    server.control("status", safe_to_restart=True)

    server.kill()
    Path(native.path("disk")).unlink(missing_ok=True)
    server.start()
    load.wait_for_progress()
    load.stop()
    assert id_of(server) == export_id and not native.exists(native.path("disk"))
    assert {**settings_of(server), "id": None} == {
        **settings, "id": None, "source": native.path("third")}
    server.control("remove", "disk", force=True)
    assert_explains(server.refusal("add", native.path("second"), id=export_id), "left behind")
    server.control("add", f"disk={native.path('third')}", id=export_id)


@pytest.mark.parametrize("read_only", [False, True])
def test_a_live_move_leaves_holes_and_takes_an_odd_size(native, read_only):
    size, image = 64 * 1024 * MiB + 5, native.image(64 * 1024 * MiB + 5)
    places = 0, 40 * 1024 * MiB + 1, size - len(OLD)
    for offset in places:
        native.write(image, OLD, offset=offset)
    native.write(image, bytes(2 * MiB), offset=MiB)
    server, new = native.start_server(image, read_only=read_only), native.path("new")
    server.control("move", "disk", new)
    assert os.stat(new).st_size == size and os.stat(new).st_blocks * 512 < MiB
    assert [native.read(new, offset, len(OLD)) for offset in places] == [OLD] * 3
    assert server.status()["exports"][0]["read_only"] == read_only


def test_a_writer_resumes_after_a_move_within_tmpfs(native):
    client = native.serve(native.image(MiB, directory=native.tmpfs))
    server, disk = client.server, client.connect()
    server.control("move", "disk", f"{native.tmpfs}/new")
    disk.pwrite(NEW, 0)
    server.kill()
    server.start()
    assert disk.pread(len(NEW), 0) == NEW


def test_a_move_that_is_refused_changes_nothing(native):
    image, taken = native.image(data=OLD), native.image(name="taken", data=NEW * 2)
    server = native.start_server(image)
    for target, word in [(taken, "--force"), (f"{native.tmpfs}/new", "in memory"),
                         ("memory:1M", "in memory"), (native.path("no/new"), "directory")]:
        assert_explains(server.refusal("move", "disk", target), word)
    assert native.read(taken) == NEW * 2 and not native.exists(f"{native.tmpfs}/new")
    assert settings_of(server)["source"] == image

    server.control("move", "disk", taken, force=True)
    assert native.read(taken) == OLD + bytes(len(NEW))
    server.control("move", "disk", image, force=True)
    server.kill()
    assert settings_of(server.start())["source"] == image


def test_a_move_whose_target_hangs_can_be_cancelled_and_holds_up_nothing(native):
    client = native.serve(native.image(MiB))
    server, target = client.server, native.image(MiB, "target")
    with open(target, "rb") as held:
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        assert_explains(server.refusal("move", "disk", target, timeout="1s"), "goes on")
        assert server.status()["exports"][0]["move"]["target"] == target
        assert_explains(server.refusal("remove", "disk", force=True), "being moved")
        server.control("set", "disk", writers=2)
        client.connect().pwrite(OLD, 0)
        server.refusal("move", "disk", native.path("disk"), timeout="1s")
    server.wait_for_log("cancelled")
    assert native.read(target) == bytes(MiB) and settings_of(server)["source"] != target


@pytest.mark.parametrize("rounds", [4, pytest.param(200, marks=pytest.mark.soak)])
def test_a_server_that_is_killed_in_a_move_has_every_write_and_can_repeat_it(native, rounds):
    server = start_configured(native, f"source = {native.image(data=pattern(16 * MiB))}")
    client = native.start_client(server)
    load = native.start_load(client)
    for number in range(rounds):
        load.wait_for_progress()
        words = "move", "disk", native.path(f"copy{number}")
        moving = native.spawn([server.binary, *words, "--control", server.options["control"]])
        server.wait_for_log("moving the export")
        for _ in range(random.randrange(12)):
            server.status()
        server.kill()
        moving.wait()
        old = settings_of(server.start())["source"]
        server.control(*words)
        if old != words[2]:
            os.unlink(old)
    load.wait_for_progress()
    load.stop()


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("stays", [True, False], ids=["same server", "another server"])
def test_the_settings_follow_a_move_by_hand(native, read_only, stays):
    old = native.start_server(native.image(data=OLD), allow="tester,ro", read_only=read_only)
    old.control("set", "disk", max_iops=500)
    export_id, settings = id_of(old), settings_of(old)
    old.control("remove", "disk")
    copy = shutil.copy(native.path("disk"), native.path("moved"))
    new = old if stays else native.start_server("spare=memory:1M")
    if not stays:
        Path(new.options["state_dir"]).mkdir(mode=0o700, exist_ok=True)
        state_file_of(old, export_id).rename(state_file_of(new, export_id))
    for _ in range(2):
        added = json.loads(new.control("add", f"disk={copy}", id=export_id, json=True).stdout)
        assert added["settings"] == {**settings, "source": copy, "id": export_id}
    if not read_only and not stays:
        assert_explains(old.refusal("add", native.path("disk")), "left behind")


@pytest.mark.parametrize("given_id", [None, "any text"])
@pytest.mark.parametrize("original", ["there", "gone"])
def test_a_copy_that_is_stale_or_short_is_refused_and_bars_nothing(native, given_id, original):
    image = native.image(data=pattern(8 * MiB))
    client = native.serve(image, id=given_id)
    server, disk, export_id = client.server, client.connect(), id_of(client.server)
    disk.pwrite(OLD, 3 * MiB + 40 * KiB)
    stale = shutil.copy(image, native.path("stale"))
    disk.pwrite(NEW, 3 * MiB + 40 * KiB)
    server.control("remove", "disk", force=True)
    whole, short, padded = (shutil.copy(image, native.path(name))
                            for name in ("whole", "short", "padded"))
    for path, sizes in (short, [7 * MiB]), (padded, [7 * MiB, 8 * MiB]):
        for size in sizes:
            os.truncate(path, size)
    if original == "gone":
        os.unlink(image)

    for path, word in (stale, "stale"), (short, "short"), (padded, "incomplete"):
        assert_explains(server.refusal("add", f"disk={path}", id=given_id or export_id), word)
    assert_explains(server.refusal("add", native.path("typo"), id=export_id, size="8M"), "stale")
    server.control("add", f"disk={whole}", id=given_id or export_id)
    assert disk.pread(len(NEW), 3 * MiB + 40 * KiB) == NEW
    assert not native.exists(native.path("typo"))


def test_a_stale_copy_is_refused_after_a_kill_too(native):
    image = native.image(8 * MiB)
    client = native.serve(image, id="any text")
    server, stale = client.server, shutil.copy(image, native.path("stale"))
    client.connect().pwrite(NEW, 3 * MiB)
    client.stop()
    server.kill()
    server.arguments = [f"disk={stale}"]
    assert_explains(server.refused(), "stale")


def test_the_message_says_how_to_use_the_old_copy_on_purpose(native):
    old = native.image(data=OLD)
    server = native.start_server(old)
    export_id = id_of(server)
    server.control("remove", "disk")
    server.control("add", shutil.copy(old, native.path("moved")), id=export_id)
    server.stop()
    Path(re.search(r"remove (\S+)$", server.refused())[1]).unlink()
    assert id_of(server.start()) == export_id


@pytest.mark.parametrize("goes_to", ["new", "old"])
def test_only_the_server_with_the_state_file_resumes_a_writer(native, goes_to):
    image = native.image(MiB)
    client = native.serve(image)
    old, disk = client.server, client.connect()
    disk.pwrite(OLD, 0)
    export_id = id_of(old)
    old.stop()

    new = Server(native, f"disk={shutil.copy(image, native.path('moved'))}", id=export_id,
                 listen=old.addresses)
    Path(new.options["state_dir"]).mkdir(mode=0o700)
    state_file_of(old, export_id).rename(state_file_of(new, export_id))
    if goes_to == "new":
        new.start()
        assert disk.pread(len(OLD), 0) == OLD
        client.stop()
    else:
        old.start()
        with nbd_error("EIO"):
            disk.pread(len(OLD), 0)
        assert because("stale-history") in client.status()["reason"]
        client.stop(status=1)


@pytest.mark.parametrize("client_binaries", [release_binaries, lambda: None], ids=["old", "new"])
def test_a_reader_resumes_on_hex_digits_across_an_upgrade(native, client_binaries):
    """A server of 0.2.0 sends such an export's id in one field, and its hash in the other."""
    server = native.start_server(native.image(data=OLD), id="AB" * 16, read_only=True,
                                 binaries=release_binaries())
    client = native.start_client(server, binaries=client_binaries(), reconnect_timeout="20s")
    disk = client.connect()
    server.stop()
    server.binary = native.server_binary
    assert id_of(server.start()) == "ab" * 16
    assert disk.pread(len(OLD), 0) == OLD


def test_a_reader_follows_the_move_of_a_read_only_export(native):
    old = native.image(data=OLD)
    client = native.serve(old, read_only=True)
    server, disk, export_id = client.server, client.connect(), id_of(client.server)
    server.control("remove", "disk", force=True)
    server.control("add", f"disk={shutil.copy(old, native.path('moved'))}", id=export_id,
                   read_only=True)
    assert disk.pread(len(OLD), 0) == OLD
    assert client.status()["export_id"] == export_id


def test_hex_digits_that_the_first_release_hashed_keep_their_identity(native):
    server = native.start_server(native.image(MiB), id="ab" * 16,
                                 binaries=release_binaries(FIRST_RELEASE))
    hashed = id_of(server)
    server.stop()
    server.binary = native.server_binary
    assert id_of(server.start()) == hashed != "ab" * 16
