"""Locked memory is shared out so that nobody is surprised by the kernel's limit."""

from harness import Client, KiB, MiB, because, wait_for_explanation
from harness.hosts import as_plain_user, doctor, verify
from harness.node import CHECKOUT
from harness.strict_card import StrictCard

LIMIT = 8 * MiB
RESERVE = 256 * KiB  # which the budget leaves alone


def test_root_in_a_user_namespace_has_the_limit_all_the_same(guest):
    rootless = ["prlimit", f"--memlock={LIMIT}", "unshare", "--user", "--map-root-user"]
    assert "the limit of 8 MiB" in doctor(guest, wrapper=rootless)[1]
    server = guest.start_server(guest.pinnable_image(16 * MiB), wrapper=rootless)
    client = guest.start_client(server, wrapper=rootless)
    verify(client)
    assert "using smaller buffers" in client.log and "cannot pin" not in server.log


def test_a_drivers_queues_are_counted(guest):
    """The budget must refuse the client too many before the kernel does."""
    server = guest.start_server("memory:1M", data_path="staged", read_only=True,
                                env=StrictCard(guest, "pinned-queues").env,
                                wrapper=as_plain_user(guest, 4 * MiB))
    for admitted in range(20):
        client = Client(guest, server).spawn()
        guest.wait_for(lambda: not client.running or guest.exists(client.options["pidfile"]),
                       "the server's answer")
        if not client.running:
            break
    assert client.wait() == 1 and admitted >= 3
    assert because("no-server-memory") in client.log and "memlock" in client.log
    assert server.memory()["VmPin"] <= 4 * MiB - RESERVE


def test_a_client_with_many_paths_counts_its_queues(guest):
    server = guest.start_server("memory:1M", data_path="staged")
    client = guest.start_client(*[server] * 4, env=StrictCard(guest, "pinned-queues").env,
                                wrapper=as_plain_user(guest, 5 * MiB))
    client.wait_for(lambda: all(path["state"] == "up" for path in client.status()["paths"]),
                    "every path")
    assert "cannot" not in client.log and "refuses" not in client.log


def test_strangers_cannot_use_up_the_limit(guest):
    server = guest.start_server("memory:1M", data_path="staged",
                                wrapper=as_plain_user(guest, LIMIT))
    strangers = guest.spawn([CHECKOUT / "build/tests/silent_links", server.address, 70])
    guest.wait_for(lambda: "answered" in strangers.stdout, "the strangers to connect")
    assert server.memory()["VmPin"] <= LIMIT // 2
    verify(guest.start_client(server))
    wait_for_explanation(server, because("server-busy"), "memlock")


def test_strangers_over_tcp_take_nothing_from_rdmas_share(guest):
    tcp, rdma = (f"{link}://{guest.address}:{guest.free_port()}" for link in ("tcp", "rdma"))
    guest.start_server("memory:1M", listen=[tcp, rdma], wrapper=as_plain_user(guest, LIMIT))
    strangers = guest.spawn([CHECKOUT / "build/tests/silent_links", tcp, 40])
    guest.wait_for(lambda: "answered" in strangers.stdout, "the strangers to connect")
    verify(guest.start_client(rdma))


def test_a_new_client_gets_its_buffers_before_another_exports_pins(guest):
    server = guest.start_server(f"pinned={guest.pinnable_image(16 * MiB)}",
                                wrapper=as_plain_user(guest, 32 * MiB))
    server.control("add", "other=memory:1M", data_path="staged")
    first = guest.start_client(server, export="pinned", queues=1)
    assert first.status()["paths"][0]["data_path"] == "one-sided"
    second = guest.start_client(server, export="other", queues=2)
    assert "smaller buffers" not in second.log
    first.wait_for(lambda: "memlock" in (first.status()["paths"][0]["staged_reason"] or ""), "why")
    verify(first)
    second.stop()
    first.wait_for(lambda: first.status()["paths"][0]["data_path"] == "one-sided", "new grants")
