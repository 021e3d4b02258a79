"""An export moves with its id, and no client resumes on the copy that is left behind."""

import re
import shutil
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
