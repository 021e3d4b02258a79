"""Cables, interfaces, addresses, names and MTUs that go wrong between two hosts."""

import pytest

from harness import UBLK, Client, MiB, Server, assert_explains, pattern, wait_for
from harness.outage import wait_for_paths

SILENT_NAME_SERVER = """
import signal, socket
port = socket.socket(type=socket.SOCK_DGRAM)
port.bind(("127.0.0.1", 53))
print("bound", flush=True)
signal.pause()
"""


def start_server(pair, data_path="auto", **options):
    image = pair.server.pinnable_image(16 * MiB)
    return pair.server.start_server(image, data_path=data_path, **options)


def survive(client, load, fault, repair):
    """The fault must cost the client its connection, and the load nothing but time."""
    outages = client.log.count("reconnecting for")
    fault()
    client.wait_for_log("reconnecting for", outages + 1)
    repair()
    load.wait_for_progress()


def test_load_survives_a_pulled_cable(pair, front_end, data_path):
    client = pair.client.start_client(start_server(pair, data_path), **front_end)
    load = pair.client.start_load(client)
    survive(client, load, pair.cables[0].pull, pair.cables[0].plug)
    load.stop()


@pytest.mark.soak
def test_the_address_alone_picks_the_device_afresh_at_each_connect(pair):
    nodes = pair.server, pair.client
    pair.cables[0].pull()
    server = Server(pair.server, pair.server.pinnable_image(16 * MiB))
    server.options["listen"] = server.addresses[1]
    client = pair.client.start_client(server.start().target(path=1))
    load = pair.client.start_load(client)
    assert pair.client.rdma_resources("rxe1")["mr"] > pair.client.rdma_resources("rxe0")["mr"] == 0

    def change(verb, interface, *changed):
        return lambda: [node.run(f"ip address {verb} {node.addresses[1]}/24 dev {interface}")
                        for node in changed]
    for node in nodes:
        survive(client, load, change("del", "lab1", node), change("add", "lab1", node))

    pair.cables[0].plug()
    survive(client, load, change("del", "lab1", *nodes), change("add", "lab0", *nodes))
    assert pair.client.rdma_resources("rxe0")["mr"] > pair.client.rdma_resources("rxe1")["mr"] == 0
    survive(client, load, change("del", "lab0", *nodes), change("add", "lab1", *nodes))
    load.stop()


def test_a_name_that_stops_resolving_or_moves_is_followed(pair):
    hosts = pair.client.read_text("/etc/hosts")
    pair.client.defer(pair.client.write, "/etc/hosts", hosts)
    pair.client.write("/etc/hosts", f"{hosts}{pair.server.addresses[0]} storage\n")
    server = start_server(pair)
    client = pair.client.start_client(f"storage:{server.port}")
    load = pair.client.start_load(client)

    pair.client.write("/etc/hosts", hosts)
    survive(client, load, server.kill, server.start)
    assert "last known address of storage" in client.log

    pair.client.write("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    pair.client.hold("resolver", "rm /etc/resolv.conf")
    name_server = pair.client.spawn(["/usr/bin/python3", "-IS", "-c", SILENT_NAME_SERVER])
    wait_for(lambda: name_server.stdout, "the name server")
    survive(client, load, server.kill, server.start)
    assert "did not resolve within" in client.log

    survive(client, load, pair.cables[0].pull, lambda: pair.client.write(
        "/etc/hosts", f"{hosts}{pair.server.addresses[1]} storage\n"))
    load.stop()


def packets_sent(node, cable):
    return int(node.read_text(f"/sys/class/net/lab{cable}/statistics/tx_packets"))


@pytest.mark.parametrize("policy, second_link, data_path, front_end", [
    ("least-busy", "rdma", "one-sided", {}), ("failover", "tcp", "one-sided", {}),
    ("failover", "rdma", "staged", {}),
    pytest.param("least-busy", "tcp", "staged", {}, marks=pytest.mark.soak),
    pytest.param("least-busy", "rdma", "staged", UBLK, marks=pytest.mark.soak)])
def test_load_moves_to_the_other_cable_and_back(pair, policy, second_link, data_path, front_end):
    server = Server(pair.server, pair.server.pinnable_image(16 * MiB), data_path=data_path,
                    encrypt="off" if data_path == "one-sided" else None)
    targets = [server.addresses[0], server.addresses[1].replace("rdma", second_link)]
    server.options["listen"] = targets
    client = pair.client.start_client(*targets, path_policy=policy, **front_end,
                                      **server.start().client_options())
    load = pair.client.start_load(client)
    for cable in pair.cables:
        wait_for_paths(client, True, True)
        cable.pull()
        wait_for_paths(client, *(each is not cable for each in pair.cables))
        load.wait_for_progress()
        cable.plug()
    wait_for_paths(client, True, True)
    before = packets_sent(pair.client, 0)
    wait_for(lambda: packets_sent(pair.client, 0) > before + 2000, "more than heartbeats on it")
    load.stop()


def assert_works_or_names_the_mtu(pair, server):
    client = Client(pair.client, server).spawn()
    wait_for(lambda: not client.running or pair.client.exists(client.socket), "the connect")
    if client.running:
        disk, data = client.connect(), pattern(MiB)
        disk.pwrite(data, 0)
        assert disk.pread(len(data), 0) == data
        assert "reconnecting" not in client.log
        client.stop()
    else:
        assert client.wait() == 1
        assert_explains(client.log, "MTU")


@pytest.mark.parametrize("side", ["server", "client"])
def test_an_mtu_that_differs_between_the_ends(pair, side):
    node = getattr(pair, side)
    node.run("ip link set lab0 mtu 1500")
    node.hold("mtu", "ip link set lab0 mtu 9000")
    assert_works_or_names_the_mtu(pair, start_server(pair))


@pytest.mark.parametrize("side", ["server", "client"])
def test_a_smaller_mtu_between_the_ends_is_named(pair, side):
    """A token bucket drops every packet that is larger than its burst."""
    node = getattr(pair, side)
    node.run("modprobe sch_tbf; tc qdisc add dev lab0 root tbf rate 100mbit burst 1600 limit 1m")
    node.hold("tbf", "tc qdisc del dev lab0 root")
    assert_explains(Client(pair.client, start_server(pair)).refused(), "MTU")


def test_load_survives_an_interface_that_is_set_down_and_up(pair):
    """Over TCP, since Soft-RoCE takes no connection after that until the guest has booted anew."""
    for node in pair.server, pair.client:
        node.defer(node.power_off)
    client = pair.client.start_client(start_server(pair, link="tcp"))
    load = pair.client.start_load(client)
    for node in pair.server, pair.client:
        survive(client, load, lambda: node.run("ip link set lab0 down"),
                lambda: node.run("ip link set lab0 up"))
    load.stop()
