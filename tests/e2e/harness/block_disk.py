"""A block device behind the part of libnbd's interface that the tests of faults use."""

import errno

import nbd

from .units import MiB

UBLK = {"command": "attach", "frontend": "ublk"}  # a Client's options
DIRECT = "oflag=direct,seek_bytes"


class BlockDisk:
    """Each request is a process, which is also its cookie. Only flushes and FUA flush."""

    def __init__(self, node, device):
        self.node, self.device = node, device

    def aio_pwrite(self, data, offset, flags=0):
        source = self.node.image(name=self.node.unique("data"), directory=self.node.tmpfs,
                                 data=data)
        return self.node.spawn(["dd", f"if={source}", f"of={self.device}", f"bs={len(data)}",
                                f"seek={offset}", DIRECT + ",dsync" * (flags == nbd.CMD_FLAG_FUA)])

    def aio_flush(self):
        return self.node.spawn(["sync", self.device])

    def aio_in_flight(self):
        return 0  # none needs polling

    def aio_command_completed(self, request):
        if request.running:
            return False
        if request.wait() != 0 and "Input/output error" in request.stderr:
            raise nbd.Error(request.stderr, errno.EIO)
        request.check()
        return True

    def pwrite(self, data, offset, flags=0):
        self._finish(self.aio_pwrite(data, offset, flags))

    def flush(self):
        self._finish(self.aio_flush())

    def pread(self, length, offset):
        copy = f"{self.node.tmpfs}/{self.node.unique('copy')}"
        self._finish(self.node.spawn(
            ["dd", f"if={self.device}", f"of={copy}", f"bs={min(length, MiB)}",
             f"count={length}", f"skip={offset}", "iflag=direct,skip_bytes,count_bytes"]))
        return self.node.read(copy)

    def _finish(self, request):
        request.wait()
        self.aio_command_completed(request)
