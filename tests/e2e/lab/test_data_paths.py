"""What each data path does over RDMA, and what it costs."""

import time

import nbd
import pytest

from harness import (UBLK, KiB, MiB, Server, TiB, assert_explains, data_extents, finish, pattern,
                     run_mix)
from harness.model import run_device_mix


def test_a_random_mix_of_commands_agrees_with_a_model(guest, data_path):
    contents = pattern(4 * MiB + 777)
    image = guest.pinnable_image(data=contents)
    client = guest.start_client(guest.start_server(image, data_path=data_path), queues=3)
    assert run_mix(client, contents, seed=3, batches=30) == guest.read(image)


def test_the_same_through_ublk(guest, data_path):
    contents = pattern(4 * MiB)
    image = guest.pinnable_image(data=contents)
    client = guest.serve(image, UBLK, data_path=data_path)
    assert run_device_mix(guest, client.device, contents, seed=3, batches=30) == guest.read(image)


@pytest.mark.soak
def test_programs_that_always_or_never_spin_move_the_same_data(guest):
    server = guest.start_server(guest.pinnable_image(4 * MiB), data_path="staged", poll=True,
                                workers=1)
    for poll, spins in ("on", True), ("off", False):
        client = guest.start_client(server, poll=poll, queues=1)
        guest.load(client, size=MiB)
        # With no I/O, the server's spinning is the clock for the client's.
        server_before, client_before = server.cpu_seconds(), client.cpu_seconds()
        server.wait_for(lambda: server.cpu_seconds() > server_before + 1, "the server to spin")
        assert (client.cpu_seconds() - client_before > 0.2) == spins
        client.stop()


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_one_sided_reads_of_a_disk_file_agree_with_its_staged_writes(guest, kind):
    contents = pattern(2 * MiB + 777)
    image = guest.image(data=contents, directory=guest.filesystem(kind))
    client = guest.serve(image, data_path="one-sided")
    contents = run_mix(client, contents, seed=4, batches=8)
    guest.drop_caches()
    contents = run_mix(client, contents, seed=5, batches=8)
    client.stop()
    client.server.stop()
    guest.drop_caches()
    assert guest.read(image) == contents


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_one_sided_reads_complete_while_the_server_is_stopped(guest, kind):
    directory = guest.tmpfs if kind == "tmpfs" else guest.filesystem(kind)
    image = guest.image(data=pattern(MiB), directory=directory)
    client = guest.serve(image, data_path="one-sided")
    disk = client.connect()
    client.server.pause()
    assert disk.pread(100 * KiB, 3) == pattern(MiB)[3:][:100 * KiB]
    if kind == "tmpfs":
        disk.pwrite(b"written", 5)
        assert guest.read(image, 5, 7) == b"written"
    client.server.resume()


def test_staged_reads_wait_for_a_stopped_server(guest):
    client = guest.serve(guest.pinnable_image(data=pattern(MiB)), data_path="staged")
    disk, buffer = client.connect(), nbd.Buffer(512)
    client.server.pause()
    cookie = disk.aio_pread(buffer, 0)
    assert disk.poll(500) == 0
    client.server.resume()
    finish((disk, cookie))
    assert buffer.to_bytearray() == pattern(MiB)[:512]


def test_auto_is_staged_where_a_pin_would_allocate_memory_or_the_cache_is_bypassed(guest):
    sources = {"memory:8M": True, guest.pinnable_image(8 * MiB, "full"): True,
               guest.image(8 * MiB, "sparse", guest.tmpfs): False,
               guest.image(8 * MiB, directory=guest.filesystem()): True,
               guest.loop(guest.image(8 * MiB, "looped")): False}
    server = guest.start_server(*(f"export{n}={source}" for n, source in enumerate(sources)))
    for number, pinned in enumerate(sources.values()):
        line = next(line for line in server.log.splitlines() if f"export{number}" in line)
        assert ("staged" not in line) == pinned, line


def test_linux_6_1_pins_nothing_read_only_and_the_server_says_so(old_guest):
    image = old_guest.image(data=pattern(MiB), directory=old_guest.filesystem())
    assert_explains(Server(old_guest, image, data_path="one-sided").refused(), "staged")
    for source in image, old_guest.pinnable_image(data=pattern(MiB)):
        client = old_guest.serve(source, read_only=source != image)
        export = client.server.status()["exports"][0]
        assert export["data_path"] == "staged"
        assert_explains(export["staged_reason"], "upgrade the kernel")
        assert client.connect().pread(MiB, 0) == pattern(MiB)


@pytest.mark.parametrize("kind", ["ext4", "xfs", "tmpfs"])
def test_fresh_data_is_never_reported_as_a_hole(guest, kind):
    directory = guest.tmpfs if kind == "tmpfs" else guest.filesystem(kind)
    server = guest.start_server(guest.image(8 * MiB, "sparse", directory),
                                guest.image(8 * MiB, "allocated", directory, allocate=True))
    for export in "sparse", "allocated":
        disk = guest.start_client(server, export=export).connect()
        for offset in range(100, 8 * MiB, MiB):
            data_extents(disk)
            disk.pwrite(b"fresh", offset)
            assert data_extents(disk, offset, 5) == [(offset, offset + 5)]


def test_zeroing_and_trimming_move_no_payload(guest, data_path):
    image = guest.pinnable_image(32 * MiB, data=pattern(MiB))
    disk = guest.serve(image, data_path=data_path).connect()
    before = guest.rdma_counters()["sent_pkts"]
    disk.zero(32 * MiB, 0, nbd.CMD_FLAG_NO_HOLE)
    disk.zero(32 * MiB, 0)
    disk.trim(32 * MiB, 0)
    # As payload, each of the three would take 8192 packets.
    assert guest.rdma_counters()["sent_pkts"] - before < 1000
    assert guest.read(image, 0, MiB) == bytes(MiB)


def test_each_queue_is_a_queue_pair_and_all_is_given_back(guest, data_path):
    server = guest.start_server(guest.pinnable_image(MiB), data_path=data_path)
    baseline = guest.rdma_resources()
    client = guest.start_client(server, queues=3)
    client.wait_for(lambda: guest.rdma_resources()["qp"] >= baseline["qp"] + 2 * 3, "both ends")
    client.stop()
    server.wait_for(lambda: all(guest.rdma_resources()[kind] == baseline[kind]
                                for kind in ("qp", "cm_id", "mr")), "the session's release")


def test_memory_stays_within_32_mib_beyond_what_is_registered(guest, data_path):
    image = guest.pinnable_image(128 * MiB) if data_path == "one-sided" else guest.image(64 * TiB)
    client = guest.serve(image, data_path=data_path)
    guest.run(["qemu-io", "-fraw", "-c", "aio_write -P 7 1 32M", "-c", "aio_write -P 7 33M 32M",
               "-c", "aio_flush", client.uri])
    disk = client.connect()
    assert disk.pread(64 * MiB, 1) == b"\7" * 32 * MiB + bytes(MiB - 1) + b"\7" * (31 * MiB + 1)
    guest.load(client, size=4 * MiB, offset=disk.get_size() - 4 * MiB)
    for program in client, client.server:
        memory = program.memory()
        assert 0 < memory["VmPin"] <= (192 if program is client.server else 64) * MiB
        assert memory["VmHWM"] < 32 * MiB + memory["VmPin"], program.name


@pytest.mark.soak
def test_an_idle_disk_takes_few_instructions(counting_guest):
    """A server takes about 125,000 a second, and a client 35,000."""
    guest, programs = counting_guest, []
    for data_path in "staged", "one-sided":
        client = guest.serve(guest.pinnable_image(MiB, data_path), data_path=data_path)
        assert guest.read(guest.attach(client)) == bytes(MiB)
        programs += [client, client.server]
    seconds = 6
    before = [program.cpu_seconds() for program in programs]
    time.sleep(seconds)
    rates = {program.name: round((program.cpu_seconds() - start) * 1e9 / seconds)
             for program, start in zip(programs, before)}
    assert max(rates.values()) < 300_000, f"instructions a second: {rates}"
