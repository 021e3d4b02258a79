"""A load that knows every byte, so that it also notices an old write in place of a newer one."""

import random
import threading

from labkit import wait_for

from .checks import finish, start_write
from .units import KiB, pattern

SLOT = 256 * KiB
SIZES = [512, 4 * KiB, 4 * KiB, 16 * KiB, 64 * KiB, SLOT]


class Churn(threading.Thread):
    """Rewrites and reads back part of each 256 KiB of a blank export, all at once, until `stop`."""

    def __init__(self, client):
        super().__init__(daemon=True)
        self._disk = client.connect()
        self._contents = bytearray(self._disk.get_size())
        self._noise = pattern(4 * SLOT)
        self._random = random.Random(0)
        self._rounds = 0
        self._failure = None
        self._should_stop = False
        self.start()
        self.wait_for_progress()

    def run(self):
        try:
            while not self._should_stop:
                self._write_and_verify()
                self._rounds += 1
        except Exception as failure:
            self._failure = failure

    def wait_for_progress(self):
        """Returns once a whole round has begun and ended."""
        goal = self._rounds + 2
        wait_for(lambda: self._rounds >= goal or self._failure, "the load to advance")
        if self._failure:
            raise self._failure

    def stop(self):
        """Fails on any error. Returns what the export must now hold."""
        self._should_stop = True
        self.join()
        if self._failure:
            raise self._failure
        return bytes(self._contents)

    def _write_and_verify(self):
        disk, writes, reads = self._disk, [], []
        for offset in range(0, len(self._contents), SLOT):
            length, start = self._random.choice(SIZES), self._random.randrange(3 * SLOT)
            data = self._contents[offset:offset + length] = self._noise[start:start + length]
            writes.append((disk, start_write(disk, data, offset)))
            reads.append((offset, data, bytearray(length)))
        finish(*writes)
        finish(*[(disk, disk.aio_pread(buffer, offset)) for offset, _, buffer in reads])
        wrong = [offset for offset, data, buffer in reads if buffer != data]
        assert not wrong, f"reads at {wrong} did not give the last write"
