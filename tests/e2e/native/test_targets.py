"""A running client gains and loses targets."""

from harness import KiB, MiB, assert_explains, because, finish, pattern, start_write
from harness.churn import Churn
from harness.outage import wait_for_paths
from harness.relay import Relay

OLD, NEW = pattern(4 * KiB, 1), pattern(4 * KiB, 2)


def addresses(client):
    return [path["address"] for path in client.status()["paths"]]


def test_a_load_goes_on_while_its_targets_are_replaced(native, data_path):
    image = native.pinnable_image(4 * MiB)
    server = native.start_server(image, data_path=data_path)
    relay = Relay(server)
    client = native.start_client(relay.target, **server.client_options())
    load = Churn(client)
    for _ in range(10):  # more than a client has places for
        last, relay = relay, Relay(server)
        done = client.control("set", add_target=relay.target, remove_target=last.target)
        assert done.stdout == f"{relay.target}/disk\n"
        while relay.carried < 256 * KiB:
            load.wait_for_progress()
    assert load.stop() == native.read(image)
    assert client.status()["healthy"] and addresses(client) == [relay.target]
    client.stop()


def test_a_write_that_a_removed_target_delivers_late_never_lands(native):
    image = native.image(MiB)
    server = native.start_server(image)
    relay = Relay(server)
    client = native.start_client(relay.target)
    disk = client.connect()
    client.control("set", add_target=server.address, remove_target=relay.target)
    client.control("set", add_target=relay.target, remove_target=server.address)
    wait_for_paths(client, True)

    relay.freeze()
    waiting = start_write(disk, OLD, 0)
    client.wait_for(lambda: client.status()["oldest_request_seconds"] is not None, "the write")
    client.control("set", add_target=server.address, remove_target=relay.target)
    finish((disk, waiting))
    disk.pwrite(NEW, 0)
    relay.mend_and_drain()
    assert native.read(image, 0, len(NEW)) == NEW


def test_a_target_on_another_disk_never_gets_a_write(native):
    client = native.serve(native.image(MiB))
    wrong_image = native.image(MiB, "wrong")
    wrong, disk = native.start_server(f"disk={wrong_image}"), client.connect()
    client.control("set", add_target=wrong.address, remove_target=client.server.address)
    waiting = start_write(disk, NEW, 0)
    client.wait_for(lambda: because("different-export") in (client.status()["reason"] or ""),
                    "the refusal")
    assert client.status()["state"] == "reconnecting"

    client.control("set", add_target=client.server.address, remove_target=wrong.address)
    finish((disk, waiting))
    assert native.read(wrong_image) == bytes(MiB)


def test_a_restart_keeps_the_new_targets(native):
    server = native.start_server(native.image(data=OLD))
    first, second = Relay(server), Relay(server)
    config = native.path("disk.conf")
    native.write(config, f"target = {first.target}\n")
    client = native.start_client(config=config)
    disk = client.connect()
    for last, new in (first.target, second.target), (second.target, server.address):
        client.control("set", add_target=new, remove_target=last)
        wait_for_paths(client, True)
        client.control("restart")
        assert addresses(client) == [new]
        assert disk.pread(len(OLD), 0) == OLD


def test_what_makes_no_sense_changes_nothing(native):
    client = native.serve(native.image(MiB))
    own = client.server.address
    client.control("set", add_target=own)
    assert addresses(client) == [own]
    assert_explains(client.refusal("set", remove_target=own), "only target")
    assert_explains(client.refusal("set", remove_target=f"{own}/other"), "no such target")
    twice = client.control("set", add_target=[own, own], check=False)
    assert twice.status == 2 and "twice" in twice.stderr

    for _ in range(7):
        client.control("set", add_target=Relay(client.server).target)
    assert_explains(client.refusal("set", add_target=Relay(client.server).target), "at most 8")
    wait_for_paths(client, *[True] * 8)
