"""A seeded mix of all NBD commands, checked against a copy of the disk in memory."""

import errno
import random

import nbd

from .checks import finish, start_write
from .units import KiB, MiB

BATCH_SIZE = 16
COMMANDS = {"read": 30, "write": 36, "zero": 10, "trim": 6, "extents": 8, "cache": 4, "flush": 3}


class Mix:
    """Sends batches of requests that do not overlap, spread over several connections."""

    def __init__(self, disks, contents, seed):
        self.disks = disks
        self.model = bytearray(contents)
        self.random = random.Random(seed)

    def run(self, batches):
        """Returns what the disk must now hold."""
        for _ in range(batches):
            requests, checks = [], []
            for start, end in self._ranges():
                name, = self.random.choices(list(COMMANDS), list(COMMANDS.values()))
                disk = self.random.choice(self.disks)
                cookie, check = getattr(self, "_" + name)(disk, start, end)
                requests.append((disk, cookie))
                checks.append(check)
            finish(*requests)
            for check in filter(None, checks):
                check()
        self._expect(self.disks[0].pread(len(self.model), 0), 0)
        return bytes(self.model)

    def _ranges(self, alignments=(1, 1, 512, 4 * KiB)):
        ranges = []
        for _ in range(BATCH_SIZE):
            alignment = self.random.choice(alignments)
            longest, = self.random.choices([16, 8 * KiB, 128 * KiB, 2 * MiB], [4, 12, 6, 1])
            length = -(-self.random.randint(1, longest) // alignment) * alignment
            start = self.random.randrange(0, len(self.model), alignment)
            if ranges and self.random.random() < 0.3:
                start = ranges[-1][1] % len(self.model)  # neighbours often share a block
            end = min(start + length, len(self.model))
            if all(end <= other[0] or other[1] <= start for other in ranges):
                ranges.append((start, end))
        return ranges

    def _some_of(self, *flags):
        return sum(flag for flag in flags if self.random.random() < 0.2)

    def _expect(self, data, start):
        expected = self.model[start:start + len(data)]
        if data != expected:
            first = next(at for at in range(len(data)) if data[at] != expected[at])
            raise AssertionError(f"{len(data)} bytes at {start} differ from byte {start + first}")

    def _read(self, disk, start, end):
        buffer = bytearray(end - start)
        return disk.aio_pread(buffer, start), lambda: self._expect(buffer, start)

    def _write(self, disk, start, end):
        self.model[start:end] = data = self.random.randbytes(end - start)
        return start_write(disk, data, start, self._some_of(nbd.CMD_FLAG_FUA)), None

    def _zero(self, disk, start, end):
        flags = self._some_of(nbd.CMD_FLAG_FUA, nbd.CMD_FLAG_NO_HOLE, nbd.CMD_FLAG_FAST_ZERO)
        if not flags & nbd.CMD_FLAG_FAST_ZERO:
            self.model[start:end] = bytes(end - start)
            return disk.aio_zero(end - start, start, flags=flags), None
        try:
            disk.zero(end - start, start, flags)
            self.model[start:end] = bytes(end - start)
        except nbd.Error as error:
            assert error.errnum == errno.ENOTSUP
        return self._read(disk, start, end)

    def _trim(self, disk, start, end):
        def adopt():
            """Trimmed bytes may stay or become zero, but must not turn into other data."""
            data = disk.pread(end - start, start)
            assert all(new in (0, old) for new, old in zip(data, self.model[start:end]))
            self.model[start:end] = data
        return disk.aio_trim(end - start, start, flags=self._some_of(nbd.CMD_FLAG_FUA)), adopt

    def _extents(self, disk, start, end):
        if not disk.can_meta_context(nbd.CONTEXT_BASE_ALLOCATION):
            return self._read(disk, start, end)
        entries = []

        def check():
            assert entries
            at = start
            for length, state in zip(entries[::2], entries[1::2]):
                if state & nbd.STATE_ZERO:
                    assert not any(self.model[at:min(at + length, end)]), f"data at {at} is no hole"
                at += length
        cookie = disk.aio_block_status(
            end - start, start, lambda context, offset, found, error: entries.extend(found),
            flags=self._some_of(nbd.CMD_FLAG_REQ_ONE))
        return cookie, check

    def _cache(self, disk, start, end):
        return disk.aio_cache(end - start, start), None

    def _flush(self, disk, start, end):
        return disk.aio_flush(), None


class DeviceMix(Mix):
    """The same as a script for qemu-io, in whole sectors, with one byte value to a write."""

    def script(self, batches):
        for _ in range(batches):
            ranges = self._ranges(alignments=(512, 4 * KiB))
            yield from (self._change(start, end) for start, end in ranges)
            yield "aio_flush"
            yield from (f"read -q -P {self.model[start]} {start} {end - start}"
                        for start, end in ranges)

    def _change(self, start, end):
        value, where = self.random.randrange(1, 256), f"{start} {end - start}"
        command, value = self.random.choice([
            *[(f"aio_write -q -P {value} {where}", value)] * 4,
            (f"aio_write -q -f -P {value} {where}", value),
            (f"aio_write -q -z {where}", 0), (f"aio_write -q -z -u {where}", 0),
            (f"discard -q {where}\naio_write -q -P {value} {where}", value)])
        self.model[start:end] = bytes([value]) * (end - start)
        return command


def run_device_mix(node, device, contents, seed, batches):
    """Like `run_mix`, on a block device."""
    mix = DeviceMix([], contents, seed)
    commands = "\n".join(mix.script(batches)).splitlines()
    process = node.run(["qemu-io", "-fraw", "-tnone", "-inative", "-dunmap", device,
                        *(f"-c{command}" for command in commands)])
    assert not process.log, process.log
    return bytes(mix.model)


def run_mix(client, contents, seed, batches, connections=3):
    """`contents` is what the disk holds now. Returns what it must hold afterwards."""
    return Mix([client.connect() for _ in range(connections)], contents, seed).run(batches)
