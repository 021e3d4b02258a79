"""A second RDMA stack, which shares no code with Soft-RoCE. Its main job is in test_main_job.py."""

import pytest

from harness import Client, MiB, Server, assert_explains, because, pattern
from harness.churn import Churn
from harness.hosts import doctor
from harness.library import Scenario
from harness.outage import paths_up

SILENT = "192.0.2.200"


def test_encryption(siw_guest):
    image = siw_guest.pinnable_image(4 * MiB)
    client = siw_guest.serve(image, encrypt="on")
    siw_guest.load(client, size=4 * MiB)
    siw_guest.load(image, size=4 * MiB, verify_only=1, direct=0)
    assert client.status()["paths"][0]["encrypted"]


def test_load_survives_a_killed_server(siw_guest, data_path):
    image = siw_guest.pinnable_image(2 * MiB)
    client = siw_guest.serve(image, data_path=data_path)
    load = Churn(client)
    for count in 1, 2:
        client.server.kill()
        client.server.start()
        client.wait_for_log("reconnected after", count)
        load.wait_for_progress()
    assert load.stop() == siw_guest.read(image)
    assert client.status()["paths"][0]["data_path"] == data_path


def add_silent_neighbour(guest):
    """Its address resolves, and TCP then tries for two minutes."""
    guest.run(f"ip neighbour add {SILENT} lladdr 02:00:00:00:00:c8 dev lab0 nud permanent")
    guest.hold("silent", f"ip neighbour del {SILENT} dev lab0")


def pending_connects(guest):
    return guest.run(["ss", "-Htn", "state", "syn-sent", "dst", SILENT]).stdout.count("\n")


@pytest.mark.soak
def test_a_connect_to_a_silent_address_holds_up_nothing(siw_guest):
    guest = siw_guest
    add_silent_neighbour(guest)
    image = guest.pinnable_image(2 * MiB)
    server = guest.start_server(image)
    client = guest.start_client(server, f"{SILENT}:{server.port}")
    load = Churn(client)

    # Two have been given up while the kernel still tries, over more time than a server waits.
    client.wait_for(lambda: pending_connects(guest) >= 3, "a third connect")
    load.wait_for_progress()
    assert load.stop() == guest.read(image)
    assert paths_up(client) == [True, False]
    assert because("no-answer") in client.log
    assert "reconnect" not in client.log and "lost" not in server.log
    client.stop()
    assert pending_connects(guest) == 0


def test_a_restart_that_would_wait_for_such_a_connect_is_refused(siw_guest):
    add_silent_neighbour(siw_guest)
    server = siw_guest.start_server("memory:1M")
    client = siw_guest.start_client(server, f"{SILENT}:{server.port}", command="attach")
    client.wait_for_log(because("no-answer"))
    client.wait_for(lambda: pending_connects(siw_guest) >= 2, "a second connect")
    restart = siw_guest.run([client.binary, "restart", client.device], check=False)
    assert restart.status == 1
    assert_explains(restart.stderr, "iWARP connect")
    assert client.connect().pread(512, 0) == bytes(512)


def test_doctor_proves_the_data_path(siw_guest):
    server = siw_guest.start_server("memory:1M")
    status, findings = doctor(siw_guest, server.address, f"--key={siw_guest.key}")
    assert status == 0 and "is active: iWARP" in findings
    assert "ok data_path: siw0, connected" in findings and "ok data_path: to the server" in findings


def test_a_first_message_that_overtakes_the_accept_is_heard(siw_guest):
    """All on one CPU, where whatever the server's answer wakes runs before its accept returns."""
    guest, workqueues = siw_guest, "/sys/devices/virtual/workqueue/cpumask"
    guest.run("mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug")
    guest.hold("preemption", "echo voluntary > /sys/kernel/debug/sched/preempt")
    guest.hold("workqueues", f"echo {guest.run(['cat', workqueues]).stdout.strip()} > {workqueues}")
    guest.run(f"echo full > /sys/kernel/debug/sched/preempt && echo 1 > {workqueues}")
    server = guest.start_server("memory:1M", wrapper=["taskset", "1", "chrt", "--idle", "0"])
    client = guest.start_client(server, wrapper=["taskset", "1"])
    assert client.connect().pread(512, 0) == bytes(512)
    assert because("no-answer") not in client.log


def test_a_read_does_not_end_with_a_write_that_completes_before_it(siw_guest):
    """Each read is long on its way, and a new link sends empty writes meanwhile."""
    guest, data = siw_guest, pattern(32 * 4096)
    guest.run("tc qdisc add dev lo root netem delay 50ms")
    guest.hold("delay", "tc qdisc del dev lo root")
    disk = guest.serve(guest.pinnable_image(data=data), data_path="one-sided").connect()
    assert b"".join(disk.pread(4096, offset) for offset in range(0, len(data), 4096)) == data


def test_the_empty_write_before_a_buffer_is_unregistered_breaks_nothing(siw_guest):
    server = siw_guest.start_server("memory:16M", data_path="staged")
    Scenario(siw_guest, "threads", server).finish()


def test_ports_are_those_of_tcp(siw_guest):
    guest = siw_guest
    port = guest.free_port()
    rdma, tcp = (f"{link}://{guest.address}:{port}" for link in ("rdma", "tcp"))
    assert_explains(Client(guest, rdma).refused(), "no rdma-nbd server listens for RDMA")
    assert_explains(Server(guest, "memory:1M", listen=[rdma, tcp]).refused(), "both claim port")
    guest.start_server("memory:1M", listen=tcp)
    for listen in rdma, f":{port}":
        assert_explains(Server(guest, "memory:1M", listen=listen).refused(), "for TCP", "ss -ltnp")


def test_writes_are_staged_by_default_so_that_no_sector_can_tear(siw_guest):
    client = siw_guest.serve("memory:1M")
    assert client.status()["paths"][0]["data_path"] == "one-sided reads"
