"""Both programs on strict cards that behave as particular drivers do."""

import pytest

from harness import Client, KiB, MiB, Server, assert_explains, pattern, wait_for_explanation
from harness.hosts import doctor, verify
from harness.outage import build_without_true_addresses
from harness.strict_card import RULES, StrictCard

SIZE = 4 * MiB


def on_card(guest, *profiles):
    """A program's options. It must keep the rules of every card too."""
    return {"env": StrictCard(guest, *profiles, *RULES).env}


def assert_data_arrives(guest, server_options, client_options, data_path):
    """Each direction is checked against the file, since a shift can cancel itself out."""
    image = guest.pinnable_image(data=pattern(SIZE, 1), name=guest.unique("disk"))
    server = guest.start_server(image, data_path=data_path, **server_options)
    client = guest.start_client(server, queues=2, **client_options)
    disk = client.connect()
    for offset, length in (0, 100), (4 * KiB, 64 * KiB), (MiB, 3 * MiB):
        assert disk.pread(length, offset) == guest.read(image, offset, length), "wrong data"
        disk.pwrite(pattern(length, 2), offset)
        assert guest.read(image, offset, length) == pattern(length, 2), "wrong data"
    assert "reconnect" not in client.log


@pytest.mark.parametrize("profile", ["mlx4", "ignored-iova", "ignored-inline"])
def test_data_arrives(guest, profile, data_path):
    assert_data_arrives(guest, on_card(guest, profile), on_card(guest, profile), data_path)


@pytest.mark.soak
def test_doctor_finds_mlx4s_shift_once_true_addresses_are_taken_out(guest, tmp_path):
    mutant = build_without_true_addresses(tmp_path)
    key = f"--key={guest.key}"

    def mlx4():
        return StrictCard(guest, "mlx4").env

    sound = guest.start_server("memory:1M", env=mlx4())
    status, findings = doctor(guest, sound.address, key, env=mlx4())
    assert status == 0 and findings.count("ok data_path") == 2

    for role in "client", "server":
        status, findings = doctor(guest, role=role, env=mlx4(), binaries=mutant)
        assert status == 1 and "failure data_path: rxe0" in findings and "wrong data" in findings
    broken = guest.start_server("memory:1M", env=mlx4(), binaries=mutant)
    status, findings = doctor(guest, broken.address, key)
    assert status == 1 and "ok data_path: rxe0" in findings
    assert "left wrong data" in findings.partition("failure data_path")[2]


def test_a_guid_of_0_on_the_server_is_explained_to_both(guest):
    port = guest.free_port()
    server = guest.start_server("memory:1M", listen=f":{port}", **on_card(guest, "zero-guid"))
    assert_explains(Client(guest, f"{guest.address}:{port}").refused(),
                    "on the server, rxe0 has a node GUID of 0", "rebind it")
    wait_for_explanation(server, "refused", "GUID of 0")
    on_one_address = Server(guest, "memory:1M", **on_card(guest, "zero-guid"))
    assert_explains(on_one_address.refused(), "GUID of 0")


def test_a_guid_of_0_on_the_client_is_explained(guest):
    server = guest.start_server("memory:1M")
    for source in None, guest.address:
        client = Client(guest, server, source=source, **on_card(guest, "zero-guid"))
        assert_explains(client.refused(), "rxe0 has a node GUID of 0")
    status, findings = doctor(guest, env=StrictCard(guest, "zero-guid").env)
    assert status == 1 and "GUID of 0" in findings


@pytest.mark.parametrize("profile, words", [
    ("reported-region-limit", "limits one region to 16 MiB"),
    ("hidden-region-limit", "refuses a region of 32 MiB")])
def test_a_part_past_the_limit_of_a_region(guest, profile, words):
    client = guest.serve(guest.pinnable_image(32 * MiB), **on_card(guest, profile))
    verify(client)
    wait_for_explanation(client, "the data path is staged", words)
    assert "free memory" not in client.log


@pytest.mark.parametrize("odd_side", ["client", "server"])
def test_a_read_depth_that_connectx_would_round_up(guest, odd_side):
    options = {side: on_card(guest, *["odd-read-limit"] * (side == odd_side))
               for side in ("server", "client")}
    assert_data_arrives(guest, options["server"], options["client"], "one-sided")


def test_the_server_follows_an_address_that_moves_to_another_device(guest):
    card = StrictCard(guest, *RULES)
    server = guest.start_server("memory:1M", env=card.env)
    card.move_address()
    server.wait_for_log("the address has moved to another device")
    server.wait_for_log(" again")
    verify(guest.start_client(server))
    assert server.log.count("not listening") == 1


def test_a_device_that_cannot_be_opened_is_not_blamed_on_the_network(guest):
    client = Client(guest, guest.start_server("memory:1M"), **on_card(guest, "unopenable"))
    assert_explains(client.refused(), "cannot be opened", "/dev/infiniband")


HOLD_IWPMDS_PORT = """
import signal, socket
held = socket.socket(type=socket.SOCK_DGRAM)
held.bind(("127.0.0.1", 3935))
print("held", flush=True)
signal.pause()
"""


@pytest.mark.soak
def test_a_connect_outlasts_the_wait_for_a_silent_iwpmd(guest):
    mapper = guest.spawn(["/usr/bin/python3", "-ISc", HOLD_IWPMDS_PORT])
    guest.wait_for(lambda: "held" in mapper.stdout, "the port to be held")
    server = guest.start_server("memory:1M", **on_card(guest, "iwarp"))
    client = guest.start_client(server, queues=2, **on_card(guest, "iwarp", "port-mapper"))
    verify(client)
    wait_for_explanation(client, "iwpmd does not answer", "UDP port 3935")
    assert "iwpmd runs here" in doctor(guest, env=StrictCard(guest, "iwarp").env)[1]
    mapper.kill()
    mapper.wait()
    assert "iwpmd" not in doctor(guest, env=StrictCard(guest, "iwarp").env)[1]


def test_an_empty_port_on_intels_iwarp_is_named(guest):
    client = Client(guest, f"{guest.address}:{guest.free_port()}", **on_card(guest, "iwarp"))
    assert_explains(client.refused(), "no rdma-nbd server listens", "iwpmd")
