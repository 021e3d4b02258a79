"""Addresses, limits and missing pieces: RDMA works, or one sentence says what to do."""

import re

import pytest

from harness import KiB, MiB, because, pattern
from harness.hosts import as_plain_user, doctor, verify
from harness.programs import Client, Server
from harness.strict_card import StrictCard


def add_address(node, address, interface="lab0"):
    flag = "nodad" if ":" in address else ""
    node.run(f"ip address add {address} dev {interface} {flag}")
    return node.hold(address, f"ip address del {address} dev {interface}")


def add_plain_interface(guest):
    guest.run("ip link add plain0 up type dummy && ip address add 203.0.113.1/24 dev plain0")
    guest.hold("plain0", "ip link del plain0")
    return "203.0.113.1"


def hiding(*directories):
    """A wrapper in which these directories are empty."""
    mounts = "".join(f"mount -t tmpfs none {directory} && " for directory in directories)
    return ["unshare", "--mount", "sh", "-c", mounts + 'exec "$@"', "sh"]


def test_the_default_listener_takes_ipv4_ipv6_and_link_local(guest):
    add_address(guest, "2001:db8::1/64")
    add_address(guest, "fe80::1/64")
    server = guest.start_server("memory:1M", listen=None)
    for seed, host in enumerate([guest.address, "[2001:db8::1]", "[fe80::1%lab0]"]):
        client = guest.start_client(host, queues=1)
        verify(client, seed)
        client.stop()
    assert "2001:db8::1" in server.log and "fe80::1" in server.log


def test_one_server_on_two_devices_at_once(pair, data_path):
    port = pair.server.free_port()
    pair.server.start_server("memory:1M", listen=f":{port}", writers=2, data_path=data_path)
    clients = [pair.client.start_client(f"{host}:{port}") for host in pair.server.addresses]
    for number, client in enumerate(clients):
        before = pair.server.rdma_counters(f"rxe{number}")["rcvd_pkts"]
        verify(client, number)
        assert pair.server.rdma_counters(f"rxe{number}")["rcvd_pkts"] >= before + 25
    assert clients[0].connect().pread(100 * KiB, 512) == pattern(100 * KiB, 1)


def test_source_picks_the_local_address(guest):
    add_address(guest, "192.0.2.99/24")
    server = guest.start_server("memory:1M", allow="192.0.2.99/32")
    Client(guest, server).refused()
    verify(guest.start_client(server, source="192.0.2.99"))
    assert "is not an address of this host" in Client(guest, server, source="192.0.2.98").refused()


def test_tos_marks_the_packets(pair):
    """A traffic class that takes the marked packets, and only those, counts them."""
    node = pair.client
    node.run("tc qdisc add dev lab0 root handle 1: prio priomap 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 &&"
             "tc filter add dev lab0 parent 1: protocol ip u32 match ip tos 104 0xfc flowid 1:1")
    node.hold("prio", "tc qdisc del dev lab0 root")

    def marked():
        return int(re.search(r"(\d+) pkt", node.run("tc -s class show dev lab0").stdout)[1])

    server = pair.server.start_server("memory:1M", writers=2)
    verify(node.start_client(server))
    assert marked() == 0
    verify(node.start_client(server, tos=104))
    assert marked() >= 25


def test_a_smaller_mtu_on_the_server_is_named(pair):
    pair.server.run("ip link set lab0 mtu 1500")
    pair.server.hold("mtu", "ip link set lab0 mtu 9000")
    message = Client(pair.client, pair.server.start_server("memory:1M")).refused()
    assert "the client's RDMA MTU is 4096, but that of rxe0 is 1024" in message


def test_the_server_listens_again_when_its_address_returns(guest):
    address = add_address(guest, "192.0.2.99/24")
    server = guest.start_server("memory:1M", listen="192.0.2.99")
    guest.undo(address)
    server.wait_for_log("the address has left its interface")
    add_address(guest, address)
    server.wait_for_log("listening on 192.0.2.99 again")
    verify(guest.start_client("192.0.2.99"))


def test_a_huge_queue_depth_is_clamped(guest):
    client = guest.start_client(guest.start_server("memory:1M"), queue_depth=1000000)
    verify(client)
    assert re.search(r"1000000.*\b1024\b|\b1024\b.*1000000", client.log)


def test_a_plain_user_needs_only_the_default_memlock(guest):
    image = guest.pinnable_image(16 * MiB)
    wrapper = as_plain_user(guest, 8 * MiB)
    server = guest.start_server(image, wrapper=wrapper)
    guest.load(guest.start_client(server, wrapper=wrapper), size=1 * MiB)
    assert "memlock" in server.log and "staged" in server.log


def test_too_little_memlock_names_the_need_the_limit_and_the_fix(guest):
    wrapper = as_plain_user(guest, 64 * KiB)
    for program in (Server(guest, "memory:1M", wrapper=wrapper),
                    Client(guest, guest.address, wrapper=wrapper)):
        assert re.search(r"needs? .*\d [KM]iB.*64 KiB.*ulimit -l", program.refused())


def test_only_the_client_too_many_is_refused(guest):
    server = guest.start_server("memory:1M", data_path="staged", writers=20,
                                wrapper=as_plain_user(guest, 3 * MiB))
    admitted = []
    while True:
        client = Client(guest, server).spawn()
        guest.wait_for(lambda: not client.running or guest.exists(client.options["pidfile"]),
                       "the server's answer")
        if not client.running:
            break
        admitted.append(client)
    assert client.wait() == 1
    assert because("no-server-memory") in client.log and "memlock" in client.log
    assert len(admitted) >= 2
    for seed, each in enumerate(admitted):
        verify(each, seed)
    admitted[0].stop()
    verify(guest.start_client(server, wait="30s"))


def assert_all_say(guest, sentence, wrapper=()):
    assert sentence in Server(guest, "memory:1M", wrapper=wrapper).refused()
    assert sentence in Client(guest, guest.address, wrapper=wrapper).refused()
    status, findings = doctor(guest, wrapper=wrapper)
    assert status == 1 and sentence in findings


def test_a_missing_module_is_named(guest):
    guest.run("rmmod rdma_ucm")
    guest.hold("rdma_ucm", "modprobe rdma_ucm && chmod 666 /dev/infiniband/rdma_cm")
    guest.sysctl("kernel.modprobe", "/bin/false")  # or the kernel would load it on demand
    assert_all_say(guest, "rdma_ucm is not loaded; run 'modprobe rdma_ucm'")


def test_missing_device_nodes_are_named(guest):
    assert_all_say(guest, "in a container, pass /dev/infiniband in", hiding("/dev/infiniband"))


def test_a_missing_provider_is_named(guest):
    assert_all_say(guest, "install ibverbs-providers", hiding("/etc/libibverbs.d"))


def test_a_host_without_rdma_is_shown_what_it_can_do(pair):
    node = pair.client
    node.run("rdma link delete rxe0 && rdma link delete rxe1")
    node.hold("rxe", "rdma link add rxe0 type rxe netdev lab0 && "
              "rdma link add rxe1 type rxe netdev lab1 && chmod 666 /dev/infiniband/*")
    assert_all_say(node, "'rdma-nbd-client serve tcp://127.0.0.1 --socket disk.sock'")


def test_a_wrong_address_is_named(guest):
    plain = add_plain_interface(guest)
    server = guest.start_server("memory:1M")
    for target, sentence in [
            (f"{guest.address}:{guest.free_port()}", "no rdma-nbd server listens for RDMA at"),
            (server.target("nonesuch"), "nonesuch"),
            (plain, "no RDMA device is behind 203.0.113.1 on plain0"),
            ("198.18.0.1", "there is no route to 198.18.0.1"),
            ("127.0.0.1", "RDMA cannot reach the loopback address")]:
        assert sentence in Client(guest, target).refused()
    for address, sentence in [
            (server.address, "another program listens for RDMA on port"),
            (f":{server.port}", "another program listens for RDMA on port"),
            (plain, "'rdma link add rxe0 type rxe netdev plain0'"),
            ("192.0.2.98", "192.0.2.98 is not an address of this host"),
            ("127.0.0.1", "takes the loopback address to mean every address")]:
        assert sentence in Server(guest, "memory:1M", listen=address).refused()


def test_a_port_that_a_wildcard_holds_is_named(guest):
    port = guest.free_port()
    guest.start_server("memory:1M", listen=f":{port}")
    for host in "", guest.address:
        message = Server(guest, "memory:1M", listen=f"{host}:{port}").refused()
        assert f"another program listens for RDMA on port {port}" in message


@pytest.mark.parametrize("role", ["server", "client"])
def test_doctor_describes_a_sound_host(guest, role):
    add_plain_interface(guest)
    status, findings = doctor(guest, role=role)
    assert status == 0 and "warning" not in findings
    assert "ok port: port 1 of rxe0 is active: RoCE v2, RDMA MTU 4096" in findings
    assert f"ok address: {guest.address} on lab0 belongs to port 1 of rxe0" in findings
    assert "note address: 203.0.113.1 on plain0 has no RDMA device" in findings
    assert findings.count("ok data_path: rxe0, connected to itself") == 1
    assert ("ok nbd: " in findings) == (role == "client")


def test_doctor_fails_on_a_card_that_refuses_queue_pairs(guest):
    status, findings = doctor(guest, env=StrictCard(guest, "refuses-rc").env)
    assert status == 1 and "syndrome" in findings


def test_doctor_notices_mixed_libraries_and_a_low_memlock_limit(guest):
    guest.run(f"cp /usr/lib/*/librdmacm.so.1 {guest.tmpfs}")
    status, findings = doctor(guest, wrapper=as_plain_user(guest, 8 * MiB),
                              env={"LD_LIBRARY_PATH": guest.tmpfs})
    assert status == 0
    assert re.search("warning libraries: .*two RDMA stacks are mixed", findings)
    assert "ok data_path: " in findings
    assert re.search("warning memlock: the limit of 8 MiB.*ulimit -l", findings)


def test_doctor_tries_a_server(guest):
    server = guest.start_server("memory:1M")
    before = guest.rdma_counters()["sent_pkts"]
    status, findings = doctor(guest, server.address, f"--key={guest.key}")
    assert status == 0 and "ok latency: " in findings and "ok transfer: " in findings
    assert "ok data_path: to the server" in findings
    assert guest.rdma_counters()["sent_pkts"] - before >= 2 * MiB // 4096
    server.stop()
    status, findings = doctor(guest, server.address, f"--key={guest.key}")
    assert status == 1 and "no rdma-nbd server listens" in findings
