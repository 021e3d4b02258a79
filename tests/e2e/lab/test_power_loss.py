"""A host loses its power. Boots are slow, so each test tries all that one can show."""

import nbd
import pytest

from harness import Client, KiB, MiB, assert_explains, because, finish, pattern, start_write
from harness.outage import DATA_PATHS, assert_fails_for_good, build_mutant, ublk_in_soak

DATA = pattern(64 * KiB)


def serve_files(pair, *names, front_end=(), **server_options):
    """A client for each name on each data path, whose file is on the disk and in no journal."""
    clients = {}
    for data_path in DATA_PATHS:
        images = [pair.server.image(name=f"{name}-{data_path}", data=bytes(MiB)) for name in names]
        server = pair.server.start_server(*images, data_path=data_path, **server_options)
        for name in names:
            clients[name, data_path] = pair.client.start_client(
                server, export=f"{name}-{data_path}", **dict(front_end))
    pair.server.os("sync")
    return clients


def write_and_cut_the_power(pair, disks):
    """Quickly, so that no client has been idle for long enough to flush by itself."""
    finish(*[(disk, start_write(disk, DATA, 0, nbd.CMD_FLAG_FUA if name == "fua" else 0))
             for (name, _), disk in disks.items()])
    finish(*[(disk, disk.aio_flush()) for (name, _), disk in disks.items() if name == "flushed"])
    pair.server.power_off()


def start_servers(clients):
    for server in {client.server for client in clients}:
        server.start()


def assert_durable_writes_are_there(disks):
    lost = [key for key, disk in disks.items()
            if key[0] in ("flushed", "fua") and disk.pread(len(DATA), 0) != DATA]
    assert not lost, f"{len(lost)} durable writes were lost: {lost}"


@ublk_in_soak
def test_the_server_loses_only_unflushed_writes_and_never_silently(pair, front_end):
    clients = serve_files(pair, "flushed", "fua", "unflushed", front_end=front_end)
    disks = {key: client.connect() for key, client in clients.items()}
    server = pair.server.start_server("ram=memory:1M", pair.server.pinnable_image(MiB, "tmpfs"))
    volatile = [pair.client.start_client(server, export=name, **front_end)
                for name in ("ram", "tmpfs")]
    write_and_cut_the_power(pair, disks)
    for client in volatile:
        client.wait_for_log("reconnecting")
        client.wait_for(lambda: client.memory()["VmPin"] < MiB, "its buffers to be unpinned")

    pair.server.boot()
    pair.server.pinnable_image(MiB, "tmpfs")
    start_servers([*clients.values(), *volatile])

    assert_durable_writes_are_there(disks)
    for client in volatile:
        assert_fails_for_good(client, client.connect(), because("different-export"))
    for data_path in DATA_PATHS:
        client, disk = clients["unflushed", data_path], disks["unflushed", data_path]
        try:
            disk.flush()
        except nbd.Error:
            assert_fails_for_good(client, disk, because("writes-lost"), "restart")
        else:
            assert disk.pread(len(DATA), 0) == DATA


@pytest.mark.soak
def test_the_power_loss_test_fails_without_the_servers_sync(pair, front_end, tmp_path):
    # A client that checked the contents would notice the loss, and refuse the reads.
    mutant = build_mutant(
        tmp_path, ("server/backend/disk.c", "fdatasync(source->fd) == 0", "true"),
        ("client/session/resume.c", "reads->different_count > 0", "false"))
    clients = serve_files(pair, "flushed", "fua", front_end=front_end | {"binaries": mutant},
                          binaries=mutant)
    disks = {key: client.connect() for key, client in clients.items()}
    write_and_cut_the_power(pair, disks)
    pair.server.boot()
    start_servers(clients.values())
    with pytest.raises(AssertionError, match="4 durable writes were lost"):
        assert_durable_writes_are_there(disks)


@pytest.mark.soak
def test_a_writer_without_power_keeps_its_lease_for_its_timeout(pair):
    server = pair.server.start_server("brief=memory:4M", "lasting=memory:4M")
    brief = pair.client.start_client(server, export="brief", reconnect_timeout="3s")
    lasting = pair.client.start_client(server, export="lasting", reconnect_timeout="forever")
    for client in brief, lasting:
        client.connect().pwrite(DATA, 0)
    rival = Client(pair.server, server, export="brief")
    assert_explains(rival.refused(), because("lease-held"), f"{pair.client.name} (pid {brief.pid})")
    assert server.memory()["VmPin"] > MiB

    pair.client.power_off()
    server.wait_for(lambda: server.memory()["VmPin"] == 0, "the server to unpin its memory")
    rival.options["wait"] = "60s"
    assert rival.start().connect().pread(len(DATA), 0) == DATA
    assert_explains(Client(pair.server, server, export="lasting").refused(), because("lease-held"),
                    f"{pair.client.name} (pid {lasting.pid})", "cut off")

    pair.client.boot()
    assert lasting.start().connect().pread(len(DATA), 0) == DATA
