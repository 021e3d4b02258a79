"""Rate limits on a running server. tests/unit/test_rate_limit.c checks their accuracy."""

import re

from harness import Client, KiB, MiB, Server, assert_explains, finish, pattern, start_write

DATA = pattern(4 * KiB)


def export_of(server):
    return server.status()["exports"][0]


def hold_up_writes(client):
    """At one request a second, the queue that this fills takes over 30 s to drain."""
    disk, server = client.connect(), client.server
    writes = [(disk, start_write(disk, DATA, 2 * index * len(DATA))) for index in range(120)]
    server.wait_for(lambda: export_of(server)["counters"]["delayed_requests"] >= 30, "a backlog")
    return disk, writes


def test_held_requests_are_no_slow_disk_and_go_when_the_limit_is_lifted(native):
    client = native.serve(native.image(MiB), max_client_iops=1)
    disk, writes = hold_up_writes(client)
    export = export_of(client.server)
    assert export["limits"] == {"iops": None, "bandwidth_bytes": None, "client_iops": 1,
                                "client_bandwidth_bytes": None, "burst_seconds": 0.1}
    assert export["counters"]["writes"] < len(writes)
    client.server.wait_for(lambda: export_of(client.server)["oldest_request_seconds"] is None,
                           "a moment with no request on the disk")
    assert export_of(client.server)["counters"]["writes"] < len(writes)
    assert "1 requests a second" in client.server.control("status").stdout

    client.server.control("set", "disk", max_client_iops=0)
    finish(*writes)
    assert disk.pread(len(DATA), 238 * len(DATA)) == DATA


def test_a_takeover_does_not_wait_for_held_writes_and_they_never_land(native):
    image = native.image(MiB)
    old = native.serve(image, max_client_iops=1)
    hold_up_writes(old)
    held = export_of(old.server)["counters"]["delayed_requests"]
    new = Client(native, old.server, takeover=True).start()
    landed = native.read(image, 0, MiB)
    assert landed.count(DATA) < held
    old.kill()
    old.server.control("set", "disk", max_client_iops=0)
    new.connect().flush()
    assert native.read(image, 0, MiB) == landed


def test_a_stop_does_not_wait_for_the_limit(native):
    client = native.serve(native.image(MiB), max_iops=1)
    _, writes = hold_up_writes(client)
    client.server.stop()
    client.server.options["max_iops"] = None
    client.server.start()
    finish(*writes)


def test_a_reload_applies_limits_that_the_file_has_changed(native):
    server = Server(native, command="run", config=native.path("server.conf"))

    def configure(limits):
        native.write(server.options["config"], f"[server]\nlisten = {server.address}\n"
                     f"[export vm]\nsource = memory:1M\n{limits}\n")

    configure("max-iops = 100")
    assert re.search("vm: .* staged.*, since it has rate limits", server.start().log)
    server.control("set", "vm", max_iops=200)
    server.control("reload")
    assert export_of(server)["limits"]["iops"] == 200
    configure("max-bandwidth = 10M\nburst = 2s")
    server.control("reload")
    limits = export_of(server)["limits"]
    assert (limits["iops"], limits["bandwidth_bytes"], limits["burst_seconds"]) == (
        None, 10 * MiB, 2)

    server.control("set", "vm", max_iops=50)
    configure("max-bandwidth = 20M")
    server.control("reload")
    disk = native.start_client(server).connect()
    for _ in range(10):
        disk.pread(512, 0)
    assert export_of(server)["latency_seconds"]["limit"]["p50"] > 0
    assert "limit delay" in server.control("status").stdout


def test_limits_that_cannot_work_are_refused(native):
    assert_explains(Server(native, "memory:1M", max_bandwidth=100).refused(2), "100M")
    assert_explains(Server(native, "memory:1M", max_iops=9, data_path="one-sided").refused(2),
                    "staged")
    server = native.start_server("memory:1M", data_path="one-sided")
    assert_explains(server.refusal("set", "memory", max_iops=9, writers=2), "staged")
    assert export_of(server)["writers"] == 1
