"""Today's programs work with those of 0.2.0 and later, and either side upgrades under load."""

import json

import pytest

from harness import Client, KiB, MiB, assert_explains, because, nbd_error, pattern, run_mix
from harness.churn import Churn
from harness.outage import state_files
from harness.programs import flags
from harness.release import COMPATIBLE_RELEASES, FIRST_RELEASE, release_binaries

SIZE = 4 * MiB
# Encryption rules out the one-sided path.
MODES = {"staged": {"data_path": "staged", "encrypt": "off"},
         "one-sided": {"data_path": "one-sided", "encrypt": "off"},
         "encrypted": {"data_path": "staged", "encrypt": "on"}}
# From data that travels in the message to data that takes several transfers, at both ends of the
# export and across the edge of a huge page.
STRETCHES = [(0, 1), (513, 512), (8 * KiB, 4 * KiB), (20 * KiB + 1, 16 * KiB),
             (64 * KiB, 256 * KiB), (MiB + 7, 2 * MiB), (SIZE - 64 * KiB, 64 * KiB)]


@pytest.fixture(params=COMPATIBLE_RELEASES)
def release(request):
    return release_binaries(request.param)


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


def assert_in_use(client, mode, are_both_new=False):
    """Release 0.2.0 has no grants."""
    status, data_path = client.status(), mode["data_path"] if are_both_new else "staged"
    assert [(path["state"], path["data_path"], path["encrypted"]) for path in status["paths"]] == [
        ("up", data_path, mode["encrypt"] == "on")]
    assert data_path == "staged" or status["counters"]["one_sided_transfers"] > 0


def assert_reads(disk, contents):
    for offset, length in STRETCHES:
        assert disk.pread(length, offset) == contents[offset:offset + length], (offset, length)


def write_stretches(disk, contents):
    """Returns what the export must now hold."""
    contents = bytearray(contents)
    for offset, length in STRETCHES:
        data = contents[offset:offset + length] = pattern(length, seed=offset + 1)
        disk.pwrite(data, offset)
    return bytes(contents)


def lease_of(client):
    """What a writer has on record. A lease that is granted afresh has another epoch."""
    path, = (path for path in state_files(client) if path.endswith(".json"))
    record = json.loads(client.node.read_text(path))
    return record["token"], record["epoch"]


def assert_are_the_writers(server, clients):
    sessions = [session for export in server.status()["exports"] for session in export["sessions"]]
    assert {(each["id"], each["writer"], each["state"]) for each in sessions} == {
        (client.status()["session"], True, "connected") for client in clients}


@pytest.mark.parametrize("old_side", ["client", "server"])
def test_a_release_works_with_todays_other_side(node, release, old_side, mode):
    binaries = {"client": node.binaries, "server": node.binaries, old_side: release}
    contents = pattern(SIZE)
    image = node.pinnable_image(data=contents, name="shelf")
    server = node.start_server(image, binaries=binaries["server"], **mode)

    writer = node.start_client(server, binaries=binaries["client"], queues=2)
    disk = writer.connect()
    assert_reads(disk, contents)
    contents = write_stretches(disk, contents)
    assert node.read(image) == contents
    contents = run_mix(writer, contents, seed=1, batches=3)
    assert node.read(image) == contents
    assert_in_use(writer, mode)

    # An old reader always shares, and an old server lets any reader in.
    reader = node.start_client(server, binaries=binaries["client"], read_only=True)
    disk = reader.connect(strict=False)
    assert_reads(disk, contents)
    with nbd_error("EPERM"):
        disk.pwrite(b"x" * 512, 0)
    assert_in_use(reader, mode)

    listing = node.run([reader.binary, "list", server.address,
                        *flags({"key": node.key, **server.client_options()})])
    assert "shelf" in listing.stdout and "4 MiB" in listing.stdout


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_old_and_new_writers_resume_across_an_upgrade_of_the_server(node, release, mode, end):
    ages = {"old": release, "new": node.binaries}
    images = {name: node.pinnable_image(2 * MiB, name=name) for name in ages}
    server = node.start_server(*images.values(), binaries=release, **mode)
    clients = {name: node.start_client(server, export=name, binaries=binaries)
               for name, binaries in ages.items()}
    loads = {name: Churn(client) for name, client in clients.items()}
    leases = {name: lease_of(client) for name, client in clients.items()}
    readers = [node.start_client(server, export=name, binaries=binaries, read_only=True)
               for name, binaries in ages.items()]

    {"stop": server.stop, "kill": server.kill}[end]()
    server.binary = node.server_binary
    server.start()
    for name, load in loads.items():
        load.wait_for_progress()
        assert load.stop() == node.read(images[name])
        assert_in_use(clients[name], mode, are_both_new=name == "new")
        assert lease_of(clients[name]) == leases[name]
    for reader, image in zip(readers, images.values()):
        assert reader.connect().pread(4 * KiB, 0) == node.read(image, 0, 4 * KiB)
        reader.stop()
    server.wait_for(lambda: all(len(export["sessions"]) == 1
                                for export in server.status()["exports"]), "the readers to leave")
    assert_are_the_writers(server, clients.values())


@pytest.mark.parametrize("frontend, mode, server_age", [
    ("nbd", "staged", "old"), ("nbd", "one-sided", "new"),
    ("ublk", "one-sided", "old"), ("ublk", "encrypted", "new"),
], indirect=["mode"])
def test_a_device_resumes_across_an_upgrade_of_its_client(guest, release, frontend, mode,
                                                          server_age):
    image = guest.pinnable_image(SIZE)
    server = guest.start_server(image, binaries=release if server_age == "old" else None, **mode)
    binary = guest.path("rdma-nbd-client")
    guest.run(["install", f"{release}/rdma-nbd-client", binary])
    client = Client(guest, server, command="attach", frontend=frontend,
                    binaries=guest.directory).start()
    load = guest.start_load(client.device, size=SIZE)
    lease = lease_of(client)

    guest.run(["install", guest.client_binary, binary])
    assert guest.os("readlink", f"/proc/{client.pid}/exe").endswith("(deleted)")
    guest.run([binary, "restart", client.device])
    assert guest.os("readlink", f"/proc/{client.pid}/exe") == binary
    load.wait_for_progress()
    load.stop()
    assert lease_of(client) == lease
    assert_are_the_writers(server, [client])
    assert_in_use(client, mode, are_both_new=server_age == "new")

    client.connect().pwrite(pattern(SIZE), 0)
    assert guest.read(image) == pattern(SIZE)


@pytest.mark.parametrize("commands, first, second", [
    ("new", "new", "new"), ("new", "new", "old"), ("new", "old", "old"), ("old", "new", "new")])
def test_commands_and_clients_of_any_age_restart_and_detach(guest, release, commands, first,
                                                            second):
    programs = {"old": f"{release}/rdma-nbd-client", "new": guest.client_binary}
    binary = guest.path("rdma-nbd-client")
    guest.run(["install", programs[first], binary])
    client = Client(guest, guest.start_server("memory:1M"), command="attach",
                    binaries=guest.directory).start()

    guest.run(["install", "/bin/false", binary])
    refused = guest.run([programs[commands], "restart", client.device], check=False)
    assert refused.status == 1 and "the old client carries on" in refused.stderr
    guest.run(["install", programs[second], binary])
    guest.run([programs[commands], "restart", client.device])
    assert guest.os("readlink", f"/proc/{client.pid}/exe") == binary
    assert client.status()["device"] == client.device

    guest.run([programs[commands], "detach", "--force", client.device])
    assert client.wait() == 0
    assert "SIGUSR" not in client.log


def test_a_client_takes_as_many_queues_as_an_old_server_has(native, release):
    server = native.start_server(native.image(MiB), binaries=release)
    client = native.start_client(server, queues=20)
    client.connect().pwrite(pattern(512), 0)
    assert ", 16 queues" in client.log


def test_a_client_of_the_first_release_is_refused_by_name(node):
    server = node.start_server(node.image(MiB))
    old = Client(node, server, binaries=release_binaries(FIRST_RELEASE))
    assert_explains(old.refused(), because("version-mismatch"), "0.1.0", "upgrade the client")
    assert_are_the_writers(server, [node.start_client(server)])


def test_a_server_of_the_first_release_is_refused_by_name_before_a_takeover(node):
    old = release_binaries(FIRST_RELEASE)
    server = node.start_server(node.image(MiB), binaries=old)
    writer = node.start_client(server, binaries=old)
    assert_explains(Client(node, server, takeover=True).refused(), because("server-too-old"),
                    "0.1.0", "upgrade the server")
    writer.connect().pwrite(pattern(512), 0)


def test_the_first_releases_set_is_refused_by_name(native):
    server = native.start_server(native.image(MiB))
    refused = native.run([f"{release_binaries(FIRST_RELEASE)}/rdma-nbd-server", "set", "disk",
                          "--writers=2", "--control", server.options["control"]], check=False)
    assert_explains(refused.stderr, "0.1.0")
