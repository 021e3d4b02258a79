"""Several paths to one export, each through a relay that can fail."""

import pytest

from harness import KiB, MiB, because, finish, pattern, start_write
from harness.churn import Churn
from harness.outage import DATA_PATHS, wait_for_paths
from harness.relay import Relay

SIZE = 4 * MiB


class TwoPaths:
    def __init__(self, node, data_path, policy):
        self.image = node.pinnable_image(SIZE, node.unique("disk"))
        self.server = node.start_server(self.image, data_path=data_path)
        self.relays = [Relay(self.server), Relay(self.server)]
        self.client = node.start_client(*(relay.target for relay in self.relays),
                                        path_policy=policy, **self.server.client_options())
        wait_for_paths(self.client, True, True)

    def busy_paths(self, load):
        """Which of them carry more than heartbeats, while the load moves 2 MiB."""
        load.wait_for_progress()
        before = [relay.carried for relay in self.relays]
        while sum(relay.carried for relay in self.relays) < sum(before) + 2 * MiB:
            load.wait_for_progress()
        return [relay.carried > old + 64 * KiB for relay, old in zip(self.relays, before)]


@pytest.mark.parametrize("policy", ["least-busy", "failover"])
def test_load_moves_off_a_dead_path_which_rejoins(native, data_path, policy):
    rig = TwoPaths(native, data_path, policy)
    load = Churn(rig.client)
    usual = [True, policy == "least-busy"]
    assert rig.busy_paths(load) == usual
    for dead in rig.relays:
        dead.cut()
        assert rig.busy_paths(load) == [relay is not dead for relay in rig.relays]
        dead.mend()
        wait_for_paths(rig.client, True, True)
        assert rig.busy_paths(load) == usual
    assert load.stop() == native.read(rig.image)
    assert "reconnecting" not in rig.client.log


def test_a_write_that_a_silent_path_delivers_late_never_lands(native):
    old, new = pattern(4 * KiB, 1), pattern(4 * KiB, 2)
    rigs = [TwoPaths(native, data_path, "failover") for data_path in DATA_PATHS]
    disks = [rig.client.connect() for rig in rigs]
    for rig in rigs:
        rig.relays[0].freeze()
    requests = [(disk, start_write(disk, old, 0)) for disk in disks]
    finish(*requests)
    for rig, disk in zip(rigs, disks):
        disk.pwrite(new, 0)
        rig.relays[0].mend_and_drain()
        wait_for_paths(rig.client, True, True)
        assert native.read(rig.image, 0, len(new)) == new


def test_requests_on_a_live_path_do_not_wait_for_one_on_a_silent_path(native):
    rig = TwoPaths(native, "staged", "least-busy")
    disk = rig.client.connect()
    rig.relays[0].freeze()
    cookies = [start_write(disk, pattern(4 * KiB), offset * 4 * KiB) for offset in range(2)]
    disk.poll(-1)
    for _ in range(4):
        disk.pread(4 * KiB, MiB)
    assert disk.aio_in_flight() == 1
    rig.relays[0].mend()
    finish(*((disk, cookie) for cookie in cookies))


def test_a_client_starts_on_one_path_and_survives_a_restart_on_both(native, data_path):
    rig = TwoPaths(native, data_path, "least-busy")
    rig.client.stop()
    rig.relays[0].cut()
    load = Churn(rig.client.start())
    rig.relays[0].mend()
    wait_for_paths(rig.client, True, True)
    rig.server.kill()
    rig.server.start()
    load.wait_for_progress()
    wait_for_paths(rig.client, True, True)
    assert load.stop() == native.read(rig.image)


def test_a_target_that_leads_to_another_export_is_never_used(native):
    right, wrong = (native.start_server(native.image(SIZE, name)) for name in ("right", "wrong"))
    relay = Relay(wrong)
    relay.cut()
    client = native.start_client(right, relay.target)
    load = Churn(client)
    relay.mend()
    client.wait_for_log(because("different-export"))
    load.wait_for_progress()
    assert load.stop() == native.read(*right.arguments)
    assert native.read(*wrong.arguments) == bytes(SIZE)
