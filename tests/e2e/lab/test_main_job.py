"""Export, serve, attach, mkfs, mount and fio, over RDMA."""

import pytest

from harness import CHECKOUT, UBLK, Client, MiB, Server, pattern
from harness.outage import one_sided_in_soak

LOAD_BYTES = 16 * MiB


def run_main_job(guest, image, data_path, kind, connections, front_end=()):
    client = guest.serve(image, front_end, data_path=data_path)
    assert data_path in client.server.log
    device = guest.attach(client, connections=connections)
    directory = guest.filesystem(kind, device)

    before = guest.rdma_bytes()
    figures = guest.load(f"{directory}/data", size=LOAD_BYTES)
    assert figures["write"]["io_bytes"] == figures["read"]["io_bytes"] == LOAD_BYTES
    assert guest.rdma_bytes() - before >= 2 * LOAD_BYTES

    guest.unmount(directory)
    if not front_end:
        guest.detach(device)
    client.stop()
    client.server.stop()
    guest.fsck(image, kind)
    directory = guest.mount(guest.loop(image), "-t", kind)
    figures = guest.load(f"{directory}/data", size=LOAD_BYTES, verify_only=1)
    assert figures["read"]["io_bytes"] == LOAD_BYTES


def make_image(guest, data_path):
    size = 320 * MiB  # the least for XFS is 300
    if data_path == "one-sided":
        return guest.pinnable_image(size)
    return guest.image(size, directory=guest.filesystem("ext4"))


@pytest.mark.parametrize("kind, connections", [("ext4", 1), ("xfs", 4)])
def test_a_file_system_holds_verified_data(guest, data_path, kind, connections):
    run_main_job(guest, make_image(guest, data_path), data_path, kind, connections)


@pytest.mark.parametrize("data_path, kind", [("staged", "ext4"), ("one-sided", "xfs")])
def test_the_same_through_ublk(guest, data_path, kind):
    run_main_job(guest, make_image(guest, data_path), data_path, kind, 1, UBLK)


@pytest.mark.soak
@one_sided_in_soak
def test_the_same_on_linux_6_1(old_guest, data_path):
    assert old_guest.read_text("/proc/sys/kernel/osrelease").startswith("6.1.")
    run_main_job(old_guest, make_image(old_guest, data_path), data_path, "ext4", 4)


@one_sided_in_soak
def test_the_same_on_soft_iwarp(siw_guest, data_path):
    run_main_job(siw_guest, make_image(siw_guest, data_path), data_path, "ext4", 4)


@pytest.mark.soak
@pytest.mark.lab
def test_the_same_on_the_current_kernels_soft_iwarp(lab, trial, data_path, front_end):
    guest = lab.single("backports", trial, fabric="siw")
    run_main_job(guest, make_image(guest, data_path), data_path, "ext4", 1, front_end)


def test_between_two_hosts(pair, data_path):
    image = pair.server.pinnable_image(16 * MiB)
    client = pair.client.start_client(pair.server.start_server(image, data_path=data_path))
    device = pair.client.attach(client)
    pair.client.load(device, size=4 * MiB)
    pair.client.detach(device)
    pair.server.load(image, size=4 * MiB, verify_only=1, direct=0)


def test_with_no_options_at_all(guest):
    bare = {"key": None, "state_dir": None, "control": None}
    guest.hold("defaults", "rm -rf /etc/rdma-nbd/* /var/lib/rdma-nbd/*")
    guest.start_server(guest.image(data=pattern(MiB)), listen=None, **bare)
    device = guest.attach(guest.start_client(guest.address, **bare))
    assert guest.read(device) == pattern(MiB)


def test_the_demo(guest):
    guest.hold("demo", f"test -z \"$(ls {guest.directory}/work)\"")
    guest.os("mkdir", guest.path("work"))
    output = guest.run([CHECKOUT / "tools/demo", "--host"], env={"TMPDIR": guest.path("work")},
                       timeout=300).stdout
    rows = [line.split() for line in output.splitlines()[-2:]]
    assert [(row[0], *row[3:]) for row in rows] == [("staged", "verified", "clean"),
                                                    ("one-sided", "verified", "clean")]


def test_with_no_rdma_device_the_error_shows_the_way_over_tcp(guest):
    guest.run("rdma link delete rxe0")
    guest.hold("rxe0", "rdma link add rxe0 type rxe netdev lab0; chmod 666 /dev/infiniband/*")
    for program in Server(guest, guest.image(MiB), listen=None), Client(guest, guest.address):
        message = program.refused()
        assert "RDMA" in message
        assert "rdma-nbd-server export" in message and "rdma-nbd-client serve" in message
        assert message.count("tcp://127.0.0.1") >= 2
