"""`move` with RDMA, pins and block devices."""

import pytest

from harness import KiB, MiB, assert_explains, pattern
from harness.churn import Churn


def export_of(server):
    return server.status()["exports"][0]


@pytest.mark.soak
def test_a_move_recalls_grants_and_gives_out_those_of_the_new_file(guest):
    directory, contents = guest.filesystem(), pattern(4 * MiB)
    client = guest.serve(guest.image(data=contents, directory=directory))
    server, disk = client.server, client.connect()

    def reads_one_sided():
        before = client.status()["counters"]["one_sided_transfers"]
        assert disk.pread(len(contents), 0) == contents
        return client.status()["counters"]["one_sided_transfers"] > before

    client.wait_for(reads_one_sided, "grants")
    server.control("move", "disk", f"{directory}/new")
    contents = pattern(4 * MiB, 2)
    disk.pwrite(contents, 0)
    client.wait_for(reads_one_sided, "grants of the new file")
    assert client.status()["counters"]["reconnects"] == 0


def test_one_sided_writes_reach_a_device_and_come_back_as_a_sparse_file(guest):
    client = guest.serve(guest.pinnable_image(4 * MiB))
    server, churn = client.server, Churn(client)
    assert export_of(server)["data_path"] == "one-sided"
    directory = guest.filesystem()
    small = guest.loop(guest.image(MiB, "small", directory=directory))
    used = guest.loop(guest.image(name="used", data=pattern(8 * MiB), directory=directory),
                      sector_size=4 * KiB)
    back = f"{directory}/back"
    assert_explains(server.refusal("move", "disk", small), "has only")
    assert_explains(server.refusal("move", "disk", used), "--force")

    server.control("move", "disk", used, force=True)
    churn.wait_for_progress()
    server.control("move", "disk", back)
    churn.wait_for_progress()
    assert client.status()["counters"]["reconnects"] == 0
    assert churn.stop() + bytes(4 * MiB) == guest.read(back)
    assert guest.stat(back).st_blocks * 512 < 5 * MiB
    client.stop()
    server.stop()
