"""Seeded faults, one after the other, under a verifying load on a mounted file system."""

import random
import re
import time

import pytest

from harness import MiB, wait_for
from harness.outage import DATA_PATHS, FAULTS, SEED, paths_up, wait_for_paths

# Most faults are brief. The longest outlasts the heartbeat of both sides.
SECONDS = [0.05, 0.2, 0.2, 0.5, 0.5, 1, 2, 4.5]
# Helper threads start on demand, and each touches a little stack and heap.
GROWTH_ALLOWED = 2 * MiB
QUEUES = 2
HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
MANAGEMENT_QPS = 1  # the kernel's own, on each device


class Faults:
    """Each method of KINDS starts a fault, calls `last`, and repairs it."""

    KINDS = ["stop_server", "stop_client", "pull_both_cables", "lose_packets", "lose_a_path",
             "kill_server"]

    def __init__(self, pair, server, client, chance):
        self.pair, self.server, self.client, self.chance = pair, server, client, chance

    def kill_server(self, last):
        self.server.kill()
        last()
        self.server.start()

    def stop_server(self, last):
        self.server.pause()
        last()
        self.server.resume()

    def stop_client(self, last):
        self.client.pause()
        last()
        self.client.resume()

    def pull_both_cables(self, last):
        for cable in self.pair.cables:
            cable.pull()
        last()
        for cable in self.pair.cables:
            cable.plug()

    def lose_packets(self, last):
        node = self.chance.choice([self.pair.server, self.pair.client])
        impairment = node.netem("loss", "5%", cable=self.chance.randrange(2))
        last()
        node.undo(impairment)

    def lose_a_path(self, last):
        index = self.chance.randrange(2)
        wait_for_paths(self.client, True, True)
        self.pair.cables[index].pull()
        self.client.wait_for(lambda: not paths_up(self.client)[index], "the path to be given up")
        last()
        self.pair.cables[index].plug()

    def inject(self, kinds, count, load):
        """Every kind comes once before any comes again."""
        deck = []
        for _ in range(count):
            deck = deck or self.chance.sample(kinds, len(kinds))
            kind, seconds = deck.pop(), self.chance.choice(SECONDS)
            print(f"{time.strftime('%X')} {kind}, {seconds} s", flush=True)
            getattr(self, kind)(lambda: time.sleep(seconds))
            load.wait_for_progress()


def keep_heaps_on_small_pages(node):
    """Or the kernel would in time fill the untouched gaps of a heap, which looks like growth."""
    node.run(f"echo madvise >{HUGE_PAGES}")
    node.hold(HUGE_PAGES, f"echo always >{HUGE_PAGES}")


def holdings(program):
    return {"descriptors": program.descriptor_count(), "pinned": program.memory()["VmPin"],
            **{f"{device} {name}": count for device in ("rxe0", "rxe1")
               for name, count in program.node.rdma_resources(device).items()}}


class Baseline:
    """What a program holds while both paths are up and no old connection is left."""

    def __init__(self, program, client):
        self.program = program
        wait_for(lambda: all(paths_up(client)) and self._settled(), f"{program.name} to settle")
        self.heap = program.memory()["RssAnon"]

    def _settled(self):
        self.holdings = holdings(self.program)
        links = 1 + QUEUES
        return self.holdings["rxe0 qp"] == self.holdings["rxe1 qp"] == links + MANAGEMENT_QPS

    def assert_flat(self):
        wait_for(lambda: holdings(self.program) == self.holdings,
                 f"{self.program.name} to hold {self.holdings} again")
        heap = self.program.memory()["RssAnon"]
        print(f"{self.program.name}: {self.heap >> 10} KiB, then {heap >> 10}; {self.holdings}")
        assert heap < self.heap + GROWTH_ALLOWED


@pytest.mark.soak
def test_a_file_system_survives_fault_after_fault(pair, front_end, data_path):
    count = -(-FAULTS // len(DATA_PATHS))
    for node in pair.server, pair.client:
        node.enable_netem()
        keep_heaps_on_small_pages(node)
    make_image = pair.server.pinnable_image if data_path == "one-sided" else pair.server.image
    server = pair.server.start_server(make_image(128 * MiB), data_path=data_path)
    client = pair.client.start_client(*server.addresses, queues=QUEUES, **front_end)
    device = pair.client.attach(client, "-t", 660, connections=QUEUES)
    directory = pair.client.filesystem("ext4", device)
    load = pair.client.start_load(f"{directory}/load", size=32 * MiB, fsync=128, fallocate="none")
    faults = Faults(pair, server, client, random.Random(f"{SEED} {data_path}"))

    # A kill would hide a leak in the server, so the last third of the faults has none.
    of_client = Baseline(client, client)
    faults.inject(Faults.KINDS, count - count // 3, load)
    of_server = Baseline(server, client)
    faults.inject(Faults.KINDS[:-1], count // 3, load)

    wait_for_paths(client, True, True)
    of_client.assert_flat()
    of_server.assert_flat()
    load.stop()
    pair.client.unmount(directory)
    pair.client.fsck(device)
    assert not re.search("I/O error|EXT4-fs error", pair.client.kernel_messages())


@pytest.mark.soak
def test_one_sided_reads_stay_whole_while_answers_are_lost(pair):
    """Soft-RoCE then ends connections, each time with a READ that it wrongly calls a success."""
    pair.server.enable_netem()
    server = pair.server.start_server(pair.server.pinnable_image(16 * MiB), data_path="one-sided")
    client = pair.client.start_client(server)
    load = pair.client.start_load(pair.client.attach(client), size=16 * MiB)
    impairment = pair.server.netem("loss", "5%")
    wait_for(lambda: client.log.count("reconnected") >= 10 or not load.process.running,
             "ten connections to end", timeout=600)
    pair.server.undo(impairment)
    load.wait_for_progress()
    load.stop()
