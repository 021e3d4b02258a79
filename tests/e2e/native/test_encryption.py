"""What somebody on the wire can see and do."""

import pytest

from harness import (Client, KiB, MiB, Server, assert_explains, because, pattern,
                     wait_for_explanation)
from harness.wiretap import TO_CLIENT, TO_SERVER, Wiretap

CONTROL, LANE = 0, 1


def tapped(native, **options):
    image = native.image(MiB, name="name-of-the-export")
    server = native.start_server(image, data_path="staged", **options)
    tap = Wiretap(server)
    return image, server, tap, native.start_client(tap.target, queues=1, **options)


@pytest.mark.parametrize("encrypt", [None, "off"], ids=["default", "off"])
def test_a_capture_shows_data_only_without_encryption(native, encrypt):
    _, _, tap, client = tapped(native, encrypt=encrypt)
    disk = client.connect()
    for length in 512, 256 * KiB:  # within a message, and as a transfer
        data = pattern(length, seed=length)
        disk.pwrite(data, 0)
        assert disk.pread(length, 0) == data
        for direction in TO_SERVER, TO_CLIENT:
            seen = {tap.has_seen(data[start:start + 16], direction)
                    for start in range(0, length, length // 32)}
            assert seen == {encrypt == "off"}
    secret = bytes.fromhex(native.trial.key_line.split(":")[1])
    for direction in TO_SERVER, TO_CLIENT:
        assert not tap.has_seen(b"name-of-the-export", direction)
        assert not tap.has_seen(secret, direction)


@pytest.mark.parametrize("direction", [TO_SERVER, TO_CLIENT])
def test_a_flipped_bit_costs_only_a_reconnect(native, direction):
    image, server, tap, client = tapped(native)
    disk = client.connect()
    data = pattern(MiB)
    tap.flip_a_bit(direction, LANE, 100 * KiB)
    disk.pwrite(data, 0)
    assert disk.pread(MiB, 0) == data
    assert native.read(image, 0, MiB) == data
    wait_for_explanation(server if direction == TO_SERVER else client, "damaged, forged")
    client.wait_for_log("reconnected")
    assert client.log.count("reconnected") == 1


def test_the_control_link_is_protected_even_without_encryption(native):
    _, server, tap, client = tapped(native, encrypt="off")
    tap.flip_a_bit(TO_SERVER, CONTROL, 30)  # within the next heartbeat
    client.wait_for_log("reconnected")
    server.wait_for_log("damaged, forged or replayed")


@pytest.mark.parametrize("on_server, on_client", [("on", "off"), ("off", "on")])
def test_a_demand_for_encryption_is_never_dropped(native, on_server, on_client):
    server = native.start_server("memory:1M", encrypt=on_server)
    assert_explains(Client(native, server, encrypt=on_client).refused(),
                    because("encrypt-mismatch"))
    wait_for_explanation(server, because("encrypt-mismatch"))


def test_encryption_rules_out_the_one_sided_path_and_says_so(native):
    words = "rules out the one-sided path"
    assert words in Server(native, "memory:1M", data_path="one-sided", encrypt="on").refused(2)
    client = native.serve("memory:1M")
    client.server.wait_for_log(words)
    client.wait_for_log(words)
    client.wait_for_log("staged, encrypted")
