"""A file on a disk is read one-sided from the page cache, and nothing is lost for that."""

import random

import nbd
import pytest

from harness import KiB, MiB, because, nbd_error, pattern
from harness.hosts import as_plain_user
from harness.outage import FAULTS, SEED

PART = 2 * MiB
SIZE = 4 * PART
CONTENTS = pattern(SIZE)
in_soak = pytest.mark.soak


def export_of(client):
    return client.server.status()["exports"][0]


def one_sided_count(client):
    return client.status()["counters"]["one_sided_transfers"]


def one_sided_share(client, disk, offsets):
    before = one_sided_count(client)
    for offset in offsets:
        disk.pread(4 * KiB, offset)
    return (one_sided_count(client) - before) / len(offsets)


def warm(client, disk, start=0, end=SIZE):
    """Reads that range until all of it is one-sided."""
    offsets = range(start, end, 256 * KiB)
    client.wait_for(lambda: one_sided_share(client, disk, offsets) == 1, "grants")


def serve_warm(guest, kind="ext4", **options):
    directory = guest.tmpfs if kind == "tmpfs" else guest.filesystem(kind)
    image = guest.image(data=CONTENTS, directory=directory)
    guest.run(["sync", image])
    client = guest.serve(image, **options)
    disk = client.connect()
    warm(client, disk)
    return image, client, disk


def allocated_bytes(guest, image):
    return int(guest.run(["stat", "-c", "%b", image]).stdout) * 512


def cached_bytes(guest, image):
    return int(guest.run(["fincore", "-bno", "RES", image]).stdout)


@pytest.mark.parametrize("kind", ["ext4", pytest.param("xfs", marks=in_soak)])
def test_writes_trims_and_zeroes_reach_pinned_parts_and_free_their_space(guest, kind):
    image, client, disk = serve_warm(guest, kind)
    assert export_of(client)["pinned_bytes"] == SIZE
    disk.pwrite(b"new", 5)
    assert disk.pread(8, 0) == CONTENTS[:5] + b"new"

    disk.trim(MiB, PART + MiB)
    disk.zero(MiB, 2 * PART)
    disk.zero(4 * KiB, 3 * PART, nbd.CMD_FLAG_NO_HOLE)
    disk.pwrite(b"after", PART)
    assert allocated_bytes(guest, image) <= SIZE - 2 * MiB + 64 * KiB
    expected = bytearray(CONTENTS)
    expected[5:8], expected[PART:PART + 5] = b"new", b"after"
    expected[PART + MiB:2 * PART + MiB] = bytes(2 * MiB)
    expected[3 * PART:3 * PART + 4 * KiB] = bytes(4 * KiB)
    assert disk.pread(SIZE, 0) == expected
    warm(client, disk)
    assert disk.pread(SIZE, 0) == expected
    assert allocated_bytes(guest, image) <= SIZE - 2 * MiB + 64 * KiB
    assert client.status()["counters"]["reconnects"] == 0


def test_other_programs_read_and_change_a_pinned_file(guest):
    image, client, disk = serve_warm(guest)
    for reader in (f"tar cf - {image} | cat >/dev/null", f"cp {image} {image}.copy"):
        guest.run(reader)
        warm(client, disk)
    for change in (f"fallocate -p -o {PART} -l 64K {image}",
                   f"dd if=/dev/urandom of={image} bs=64K count=1 seek=32 oflag=direct "
                   "conv=notrunc"):
        guest.run(change)
        disk.pwrite(b"later", PART + 100)
        changed = disk.pread(64 * KiB, PART)
        assert changed == guest.read(image, PART, 64 * KiB) and changed[100:105] == b"later"
        warm(client, disk)
    assert client.status()["counters"]["reconnects"] == 0


def test_nothing_is_pinned_while_another_program_has_the_file_open(guest):
    image, client, disk = serve_warm(guest)
    holder = guest.spawn(f"exec sleep 600 <>{image}")
    client.wait_for(lambda: one_sided_share(client, disk, range(0, SIZE, 256 * KiB)) == 0
                    and export_of(client)["data_path"] == "staged", "the reason")
    assert "another program has it open" in export_of(client)["staged_reason"]
    assert export_of(client)["pinned_bytes"] == 0
    holder.kill()
    warm(client, disk)


def test_no_write_is_acknowledged_while_a_reader_holds_dropped_pages(guest):
    image, client, disk = serve_warm(guest)
    reader = guest.start_client(client.server, read_only=True, shared=True)
    reader_disk = reader.connect()
    warm(reader, reader_disk)
    reader.pause()
    guest.run(["fallocate", "-p", "-l", "64K", image])
    disk.pwrite(b"later", 0)
    assert "lost" in client.server.log or because("data-path-changed") in client.server.log
    reader.resume()
    assert reader_disk.pread(6, 0) == b"later\0"


def test_a_truncation_that_opens_nothing_and_is_undone_fails_the_export(guest):
    image, client, disk = serve_warm(guest)
    client.server.pause()
    guest.os("truncate", image, 0)
    guest.os("truncate", image, SIZE)
    client.server.resume()
    with nbd_error("EIO"):
        disk.pwrite(b"lost", 0)
    client.server.wait_for_log("shrunk and grown again")
    client.stop(status=1)
    client.server.stop(status=1)


def test_holes_punched_in_tmpfs_end_its_one_sided_writes(guest):
    image, client, disk = serve_warm(guest, "tmpfs")
    guest.run(["fallocate", "-p", "-l", "1M", image])
    client.server.wait_for(lambda: "sparse" in (export_of(client)["staged_reason"] or ""), "why")
    disk.pwrite(b"kept", 0)
    disk.flush()
    assert guest.read(image, 0, 5) == b"kept\0"


def test_a_one_sided_write_to_dropped_pages_fails_the_next_flush(guest):
    image, client, disk = serve_warm(guest, "tmpfs")
    client.server.pause()
    guest.run(["fallocate", "-p", "-l", "1M", image])
    disk.pwrite(b"lost", 0)
    client.server.resume()
    with nbd_error("EIO"):
        disk.flush()
    client.server.wait_for_log("has punched holes")
    client.stop(status=1)
    client.server.stop(status=1)


def test_a_staged_write_does_not_hide_a_hole_that_took_one_sided_writes(guest):
    image, client, disk = serve_warm(guest, "tmpfs", writers=2)
    other = guest.start_client(client.server, encrypt="on")
    other_disk = other.connect()
    client.pause()
    guest.run(["fallocate", "-p", "-l", "4K", image])
    write = other_disk.aio_pwrite(b"part", 100)
    guest.wait_for(lambda: other_disk.poll(0) >= 0 and allocated_bytes(guest, image) == SIZE,
                   "the write to fill the hole")
    client.kill()
    with nbd_error("EIO"):
        while not other_disk.aio_command_completed(write):
            other_disk.poll(-1)
    client.server.wait_for_log("has punched holes")
    other.stop(status=1)
    client.server.stop(status=1)


def test_the_folio_that_the_end_of_the_file_cuts_is_not_pinned(guest):
    image = guest.image(data=CONTENTS + bytes(512), directory=guest.filesystem())
    client = guest.serve(image)
    disk = client.connect()
    disk.pread(512, SIZE)
    warm(client, disk)
    assert export_of(client)["pinned_bytes"] == SIZE


def test_a_server_that_cannot_see_the_page_cache_pins_nothing(guest):
    image = guest.image(data=CONTENTS, directory=guest.filesystem())
    plain_user = as_plain_user(guest, 64 * MiB)
    guest.run(f"chown root {image}; chmod 644 {image}")
    server = guest.start_server(image, read_only=True, wrapper=plain_user)
    assert "which parts of it are cached" in server.status()["exports"][0]["staged_reason"]


@in_soak
def test_the_hot_parts_of_a_large_file_are_pinned_within_the_budget(guest):
    """The file is sparse, and so large that two of its parts share a slot."""
    image = guest.image(16 * 1024 * MiB, directory=guest.filesystem())
    client = guest.serve(image, pin_budget="8M")
    disk = client.connect()
    for start in 100 * PART, (4096 + 100) * PART, 7 * PART:
        disk.pwrite(pattern(4 * KiB, seed=start), start)
        warm(client, disk, start, start + 3 * PART)
        assert disk.pread(4 * KiB, start) == pattern(4 * KiB, seed=start)
        assert 3 * PART <= export_of(client)["pinned_bytes"] <= 8 * MiB
    assert allocated_bytes(guest, image) < MiB


def test_granting_reads_nothing_cold(guest):
    image = guest.image(data=CONTENTS, directory=guest.filesystem())
    client = guest.serve(image)
    disk = client.connect()
    guest.run("sync")
    guest.drop_caches()
    disk.pread(PART, 3 * PART)
    offsets = [part * PART + 64 * KiB for part in range(4)] * 8
    client.wait_for(lambda: one_sided_share(client, disk, offsets) > 0, "the cached part's grant")
    assert export_of(client)["pinned_bytes"] == PART
    assert cached_bytes(guest, image) < PART + MiB


@in_soak
def test_pins_end_when_nobody_reads(guest):
    _, client, _ = serve_warm(guest)
    pinned = client.server.memory()["VmPin"]
    client.server.wait_for(lambda: client.server.memory()["VmPin"] == pinned - SIZE, "the unpin")


@in_soak
def test_nine_of_ten_hot_reads_are_one_sided_in_a_file_four_times_the_budget(guest):
    size, choose = 128 * MiB, random.Random(1).randrange
    image = guest.image(size, directory=guest.filesystem())
    guest.run(f"dd if=/dev/zero of={image} bs=1M count=128 conv=notrunc")
    client = guest.serve(image, pin_budget="32M")
    disk = client.connect()

    def hot_share():
        one_sided_share(client, disk, [choose(0, size, 4 * KiB) for _ in range(40)])
        return one_sided_share(client, disk, [64 * MiB + choose(0, size // 10, 4 * KiB)
                                              for _ in range(360)])
    client.wait_for(lambda: hot_share() >= 0.9, "grants")
    assert min(hot_share() for _ in range(10)) >= 0.9
    assert export_of(client)["pinned_bytes"] <= 32 * MiB


class Recalls:
    """Each method of KINDS recalls grants, and keeps `contents` as the file must then be."""

    KINDS = ["zero", "trim", "copy", "punch", "write_direct", "limit", "stop_reader", "kill_server"]

    def __init__(self, guest, image, client, disk, reader, chance):
        self.guest, self.image, self.server, self.disk = guest, image, client.server, disk
        self.reader, self.chance, self.contents = reader, chance, bytearray(CONTENTS)

    def choose_range(self, fill=0):
        length = self.chance.choice([4 * KiB, 64 * KiB, 3 * MiB])
        offset = self.chance.randrange(0, SIZE - length, 4 * KiB)
        self.contents[offset:offset + length] = bytes([fill]) * length
        return length, offset

    def write(self):
        fill = self.chance.randrange(1, 256)
        length, offset = self.choose_range(fill)
        self.disk.pwrite(bytes([fill]) * length, offset)

    def zero(self):
        self.disk.zero(*self.choose_range())

    def trim(self):
        self.disk.trim(*self.choose_range())

    def copy(self):
        self.guest.run(["cmp", self.image, self.image])
        self.guest.run(["qemu-img", "info", self.image])

    def punch(self):
        length, offset = self.choose_range()
        self.guest.run(["fallocate", "-p", "-o", offset, "-l", length, self.image])

    def write_direct(self):
        length, offset = self.choose_range()
        self.guest.run(f"dd if=/dev/zero of={self.image} bs={length} count=1 seek={offset} "
                       "oflag=direct,seek_bytes conv=notrunc")

    def limit(self):
        self.server.control("set", "disk", max_iops=100000)
        self.zero()
        self.server.control("set", "disk", max_iops=0)

    def stop_reader(self):
        self.reader.pause()
        self.zero()
        self.reader.resume()

    def kill_server(self):
        # A client does not resume if another program has changed what it wrote.
        self.disk.pwrite(self.contents, 0)
        self.server.kill()
        self.server.start()


@in_soak
@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_reads_stay_right_through_recall_after_recall(guest, kind):
    image, client, disk = serve_warm(guest, kind)
    # The load has a client of its own, since its reads would spoil warm()'s count.
    reader, loaded = (guest.start_client(client.server, read_only=True, shared=True)
                      for _ in range(2))
    background = guest.spawn(["fio", "--name=read", "--ioengine=nbd", f"--uri={loaded.uri}",
                              "--rw=randread", "--bs=64k", "--iodepth=4", "--rate_iops=100",
                              "--time_based", "--runtime=1h"])
    reader_disk, chance = reader.connect(), random.Random(f"{SEED} {kind}")
    recalls = Recalls(guest, image, client, disk, reader, chance)
    for _ in range(-(-FAULTS // 8 // len(Recalls.KINDS))):
        for name in chance.sample(Recalls.KINDS, len(Recalls.KINDS)):
            print(name, flush=True)
            warm(client, disk)
            warm(reader, reader_disk)
            getattr(recalls, name)()
            recalls.write()
            assert disk.pread(SIZE, 0) == reader_disk.pread(SIZE, 0) == recalls.contents, name
    assert background.running
    background.kill()
