"""Grants are recalled under load, and the client sees no error."""

import pytest

from harness import MiB, because, wire
from harness.rogue import CutOff, Rogue


def export_of(server):
    return server.status()["exports"][0]


def test_a_limit_moves_a_busy_one_sided_client_to_the_staged_path(node):
    client = node.serve("memory:16M", encrypt="off")
    server = client.server
    load = node.start_load(client)
    load.wait_for_progress()
    assert client.status()["paths"][0]["data_path"].startswith("one-sided")

    server.control("set", "memory", max_bandwidth="1G")
    client.wait_for(lambda: client.status()["paths"][0]["data_path"] == "staged", "the new path")
    load.wait_for_progress()
    assert client.status()["paths"][0]["staged_reason"] == "it has rate limits"
    assert export_of(server)["data_path"] == "staged"
    server.wait_for(lambda: export_of(server)["pinned_bytes"] == 0, "the pins to end")

    server.control("set", "memory", max_bandwidth=0)
    before = client.status()["counters"]["one_sided_transfers"]
    client.wait_for(lambda: client.status()["counters"]["one_sided_transfers"] > before, "grants")
    load.stop()
    assert client.status()["counters"]["reconnects"] == 0 and server.status()["last_error"] is None


def test_writes_are_one_sided_by_default_only_where_no_sector_can_tear(node):
    client = node.serve("memory:1M", encrypt="off")
    client.connect().pwrite(bytes(4096), 0)
    status = client.status()
    assert (status["paths"][0]["data_path"], status["counters"]["one_sided_transfers"]) == {
        "rdma": ("one-sided", 1), "tcp": ("one-sided reads", 0)}[node.link]


def test_a_client_that_does_not_answer_a_recall_is_cut_off(native):
    server = native.start_server("memory:1M", encrypt="off")
    rogue = Rogue(server).open("memory")
    server.control("set", "memory", max_iops=1000)
    assert wire.parts_of(rogue.listen()) == {0: None}
    rogue.wait_until_cut_off()
    assert because("data-path-changed") in server.log
    server.wait_for(lambda: export_of(server)["pinned_bytes"] == 0, "the pins to end")


def test_a_recalled_key_reaches_nothing(node):
    server = node.start_server("memory:1M", encrypt="off")
    rogue = Rogue(server).open("memory")
    server.control("set", "memory", max_iops=1000)
    rogue.listen()
    assert rogue.read(rogue.part, 0, 1) == b"\0"
    rogue.tell(wire.usage(wire.USAGE_ANSWER))
    server.wait_for(lambda: export_of(server)["pinned_bytes"] == 0, "the pins to end")
    with pytest.raises(CutOff):
        rogue.read(rogue.part, 0, 1)


def test_a_report_that_cannot_be_true_is_refused(native):
    server = native.start_server("memory:1M", encrypt="off")
    for message in (wire.usage(wire.USAGE_ANSWER), wire.usage(reads=4), wire.usage(0, 5, 1),
                    wire.usage(reads=5, slot_count=1), wire.usage(reads=5, weights=[1] * 4097)):
        rogue = Rogue(server).open("memory", flags=0)
        rogue.tell(wire.usage(reads=5))
        with pytest.raises(CutOff, match="out of turn|cannot be true"):
            rogue.ask(message)


def test_the_server_counts_one_sided_transfers_to_the_last(node):
    client = node.serve("memory:16M", data_path="one-sided")
    disk = client.connect()
    for number in range(30):
        disk.pread(4096, number * 4096)
    disk.pwrite(bytes(512), 0)
    disk.shutdown()
    client.stop()
    counters = export_of(client.server)["counters"]
    assert (counters["reads"], counters["read_bytes"]) == (30, 30 * 4096)
    assert (counters["writes"], counters["one_sided_transfers"]) == (1, 31)


def test_what_an_export_grows_by_is_one_sided_too(native):
    client = native.serve("memory:1M", encrypt="off")
    client.server.control("resize", "memory", "3M")
    client.wait_for(lambda: client.status()["size_bytes"] == 3 * MiB, "the new size")
    disk = client.connect()
    client.wait_for(lambda: disk.pread(1, 2 * MiB) == b"\0"
                    and client.status()["counters"]["one_sided_transfers"] > 0, "the new grant")
