"""What a release stored, every later one must read. Add cases here; never change one."""

import fcntl
import hashlib
import json
import os
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from harness import Client, MiB, assert_explains, because, pattern

FS_IOC_GETVERSION = 0x80087601
TOKEN, CACHE = "1" * 32, "2" * 32
EXPORT_STATE = {
    "version": 1, "boot": "3" * 32, "clean": 1, "size": 0, "modified_ns": 0, "cache": CACHE,
    "epoch": 7, "damaged_epoch": 0,
    "leases": [{"token": TOKEN, "run": 4, "session": "4" * 32, "epoch": 7,
                "duration_ns": 600 * 10**9, "holder": "compute1 (pid 42)"}],
}
WRITER_STATE = {"version": 1, "token": TOKEN, "run": 4, "epoch": 7, "cache": CACHE}


def id_of(text):
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def export_id(server):
    return server.status()["exports"][0]["id"]


def store(program, name, text):
    directory = Path(program.options["state_dir"])
    directory.mkdir(mode=0o700, exist_ok=True)
    (directory / f"{name}.json").write_text(text)


def stopped_server(native):
    server = native.start_server(native.image(MiB))
    identity = export_id(server)
    server.stop()
    return server, identity


def test_state_files_of_format_1_keep_a_lease_for_its_holder(native):
    server, identity = stopped_server(native)
    store(server, f"export-{identity}", json.dumps(EXPORT_STATE))
    server.start()
    assert_explains(Client(native, server).refused(), because("lease-held"), "compute1 (pid 42)")

    holder = Client(native, server)
    store(holder, f"writer-{identity}-0", json.dumps(WRITER_STATE))
    holder.start().connect().pwrite(pattern(4096), 0)


@pytest.mark.parametrize("text, cause", [
    (json.dumps({**EXPORT_STATE, "version": 999}), "format 999"),
    (json.dumps({**EXPORT_STATE, "leases": None}), "damaged"),
    (json.dumps(EXPORT_STATE)[:-9], "damaged"),
], ids=["newer", "wrong-field", "cut-short"])
def test_a_state_file_that_cannot_be_read_is_named_and_kept(native, text, cause):
    server, identity = stopped_server(native)
    store(server, f"export-{identity}", text)
    assert_explains(server.refused(), f"export-{identity}.json", cause)
    assert native.read_text(f"{server.options['state_dir']}/export-{identity}.json") == text


def facts_of_file(native, path):
    generation = bytearray(8)
    with open(path, "rb") as file, suppress(OSError):
        fcntl.ioctl(file, FS_IOC_GETVERSION, generation)
    birth = native.run(["stat", "--printf=%.9W", path], env={"LC_ALL": "C"}).stdout
    return (f"inode {os.stat(path).st_ino} generation {struct.unpack('l', generation)[0]} "
            + (f"born {birth} " if float(birth) else ""))


@pytest.mark.parametrize("given", [None, "chosen"])
@pytest.mark.parametrize("place", ["directory", "tmpfs"])
def test_a_file_keeps_the_identity_by_which_waiting_clients_know_it(native, place, given):
    image = native.image(MiB, directory=getattr(native, place))
    is_volatile = native.run(["stat", "-f", "--printf=%T", image]).stdout == "tmpfs"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    facts = facts_of_file(native, image) if is_volatile or not given else ""
    facts += f"name {id_of(given)} " if given else ""
    facts += f"boot {id_of(boot) if is_volatile else '0' * 32}"
    assert export_id(native.start_server(image, id=given)) == id_of(facts)
