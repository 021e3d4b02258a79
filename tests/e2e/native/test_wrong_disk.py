"""When in doubt about which disk this is, stop and say so."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness import Client, KiB, MiB, Server, assert_explains, because, pattern
from harness.outage import assert_fails_for_good, state_files, wait_for_paths
from harness.relay import Relay

OLD, NEW = pattern(4 * KiB, 1), pattern(4 * KiB, 2)


def state_of(program):
    path, = (path for path in state_files(program) if path.endswith(".json"))
    return json.loads(Path(path).read_text())


def write_durably(disk, data):
    disk.pwrite(data, 0)
    disk.flush()


def copy_state(source, destination):
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(source, destination)


@pytest.mark.parametrize("identity, word", [(None, "different disks"), ("same", "stale copy")])
def test_targets_on_two_disks_fail_the_start_whichever_answers_first(native, identity, word):
    slow, quick = (native.start_server(native.image(MiB, name), id=identity) for name in "ab")
    relay, watched = Relay(slow), Relay(quick)
    relay.freeze()
    client = Client(native, relay.target, watched.target, takeover=True).spawn()
    client.wait_for(lambda: watched.carried > 20 * KiB, "the quick target's answers")
    client.wait_for(lambda: client.status()["export"], "its look-up")
    relay.mend()
    client.wait_for(lambda: not client.running or native.exists(client.socket), "the verdict")
    assert not client.running and client.wait() == 1
    assert_explains(client.log, because("targets-differ"), word, relay.target, watched.target)
    assert [state_of(server)["epoch"] for server in (slow, quick)] == [0, 0]


@pytest.mark.parametrize("is_one_server", [False, True])
def test_every_address_of_a_name_must_lead_to_one_server(native, is_one_server):
    native.write(native.path("hosts"), "127.0.0.2 two\n127.0.0.3 two\n")
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c",
               f'mount --bind {native.path("hosts")} /etc/hosts && exec "$@"', "sh"]
    port = native.free_port()
    addresses = [f"tcp://127.0.0.{last}:{port}" for last in (2, 3)]
    for listen in [addresses] if is_one_server else addresses:
        native.start_server("vm=memory:1M", listen=listen)
    client = Client(native, f"tcp://two:{port}/vm", wrapper=wrapper)
    if is_one_server:
        client.start().connect().pwrite(NEW, 0)
    else:
        assert_explains(client.refused(), because("targets-differ"), "127.0.0.2", "127.0.0.3")


def test_a_path_that_fails_during_the_start_is_logged(native):
    server, absent = native.start_server(native.image(MiB)), Server(native)
    client = native.start_client(absent.address, server)
    assert f"path down: {absent.address}" in client.log
    client.stop()
    server.stop()
    log = client.refused()
    assert log.count(f"{absent.address}:") == log.count(f"{server.address}:") == 1


@pytest.mark.soak
def test_a_silent_target_only_delays_the_start(native):
    server = native.start_server(native.image(MiB))
    relay = Relay(server)
    relay.freeze()
    client = native.start_client(relay.target, server)
    relay.mend()
    wait_for_paths(client, True, True)


@pytest.mark.parametrize("has_moved_on", [False, True], ids=["behind", "beside"])
def test_no_client_resumes_on_the_copy_that_was_left_behind(native, has_moved_on):
    old = native.start_server(f"disk={native.image(MiB, 'old')}", id="chosen", writers=2)
    new = Server(native, f"disk={native.path('new')}", id="chosen", listen=old.address)
    clients = [native.start_client(old), native.start_client(old, read_only=True, shared=True)]
    writer, reader = disks = [client.connect() for client in clients]
    write_durably(writer, OLD)
    old.stop()
    shutil.copy(native.path("old"), native.path("new"))
    copy_state(old.options["state_dir"], new.options["state_dir"])
    new.start()
    write_durably(writer, NEW)
    assert reader.pread(len(NEW), 0) == NEW
    new.stop()

    if has_moved_on:
        elsewhere = Server(native, *old.arguments, id="chosen", writers=2,
                           state_dir=old.options["state_dir"])
        for _ in range(3):
            other = native.start_client(elsewhere.start())
            write_durably(other.connect(), OLD)
            other.stop()
            elsewhere.stop()
        assert state_of(old)["branches"][-1]["serial"] > state_of(new)["branches"][-1]["serial"]
    old.start()
    assert_fails_for_good(clients[0], disks[0], because("stale-history"))
    clients[1].wait_for_log("I/O fails from now on")
    assert_explains(clients[1].status()["reason"], because("stale-history"))
    clients[1].stop(status=1)
    assert native.read(native.path("old"), 0, len(OLD)) == OLD


def wait_for_checkpoint(client, field):
    """Of the writes so far. The answer to a later request proves that the client has heard."""
    server = client.server
    server.wait_for(lambda: field(state_of(server)), "a checkpoint")
    size = client.status()["size_bytes"] + MiB
    server.control("resize", "disk", str(size))
    client.wait_for(lambda: client.status()["size_bytes"] == size, "a later heartbeat")


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_no_writer_resumes_on_state_that_was_copied_from_the_running_server(native, end):
    client = native.serve(native.image(MiB))
    server, disk = client.server, client.connect()
    copy_state(server.options["state_dir"], native.path("backup"))
    branches = state_of(server)["branches"]
    write_durably(disk, NEW)
    if end == "kill":
        wait_for_checkpoint(client, lambda state: state["branches"] != branches)
    getattr(server, end)()
    copy_state(native.path("backup"), server.options["state_dir"])
    server.start()
    assert_fails_for_good(client, disk, because("stale-history"))


def test_a_restart_hands_the_latest_checkpoint_to_the_successor(native):
    client = native.serve(native.image(MiB))
    branches = state_of(client.server)["branches"]
    write_durably(client.connect(), NEW)
    wait_for_checkpoint(client, lambda state: state["branches"] != branches)
    client.control("restart")
    lease, = state_files(client)
    assert json.loads(native.read_text(lease))["serial"] > branches[-1]["serial"]


def test_a_start_that_admits_no_writer_takes_no_place_in_the_history(native):
    client = native.serve(native.image(MiB))
    server, disk = client.server, client.connect()
    write_durably(disk, NEW)
    server.stop()
    branches = state_of(server)["branches"]
    Server(native, *server.arguments, state_dir=server.options["state_dir"]).start().kill()
    assert state_of(server)["branches"] == branches
    server.start()
    assert disk.pread(len(NEW), 0) == NEW


@pytest.mark.parametrize("kind, name, cache", [
    ("qcow2", "qcow2", None), ("vmdk", "VMDK", "none"), ("vhdx", "VHDX", None),
    ("vdi", "VDI", None), ("vpc", "VHD", None), ("vpc -o subformat=fixed", "VHD", "none")])
def test_another_programs_image_format_is_written_only_with_a_flag(native, kind, name, cache):
    image = native.path("image")
    native.run(f"qemu-img create -f {kind} {image} 1M")
    server = native.start_server(image, cache=cache, read_only=True)
    assert f"is a {name} image" in server.log
    server.control("remove", "image")
    for _ in range(2):
        assert_explains(server.refusal("add", image, cache=cache, read_only="off"), image, name,
                        "qemu-img convert", "--raw")
    server.control("add", image, cache=cache, read_only="off", raw=True)


def test_a_header_blocks_a_restart_only_if_no_client_has_written_it(native):
    image = native.image(MiB)
    server = native.start_server(image)
    for header in b"QFI\xfb", bytes(4):
        client = native.start_client(server)
        client.connect().pwrite(header, 0)
        client.stop()
        for end in server.kill, server.stop:
            end()
            server.start()
    server.stop()
    native.run(["qemu-img", "create", "-f", "qcow2", image, "1M"])
    assert_explains(server.refused(), "qcow2", "--raw")


def test_no_image_is_created_among_the_devices(native):
    os.symlink("/dev", native.path("link"))
    for path in "/dev/rdma-nbd-test-sdq1", native.path("link/rdma-nbd-test-sdq1"):
        assert_explains(Server(native, path, size="1M").refused(), "no such device", "lsblk")
        assert not os.path.exists(path)
