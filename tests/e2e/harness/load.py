"""The standard load: fio writes blocks of mixed sizes at random, 32 at once, and verifies them."""

import json
import signal

from labkit import wait_for

from .programs import Client
from .units import MiB

JOB = {"name": "load", "thread": 1, "rw": "randwrite", "iodepth": 32,
       "bssplit": "4k/60:16k/20:64k/15:256k/5", "verify": "crc32c", "verify_fatal": 1,
       "verify_state_save": 0, "output-format": "json"}
ENDLESS = {"time_based": 1, "runtime": "1d", "verify_backlog": 256}


class Load:
    """Starts at once, on a device, a file, or a Client's socket. Options are fio's own."""

    def __init__(self, node, target, size=16 * MiB, endless=False, **options):
        if isinstance(target, Client):
            engine = {"ioengine": "nbd", "uri": target.uri}
        else:
            engine = {"ioengine": "libaio", "direct": 1, "filename": target}
        job = {**JOB, **engine, "size": size, **(ENDLESS if endless else {}), **options}
        self.node = node
        self._progress = f"{node.tmpfs}/{node.unique('load')}"
        if endless:
            job["write_iolog"] = self._progress
        self.process = node.spawn(["fio", *(f"--{name}={value}" for name, value in job.items())])

    def wait_for_progress(self, **options):
        """Returns once an endless load has got some hundred requests further."""
        def logged():
            assert self.process.running, f"the load ended: {self.process!r}"
            return self.node.exists(self._progress) and self.node.stat(self._progress).st_size
        start = logged()
        wait_for(lambda: logged() >= start + 8192, "the load to advance", **options)

    def wait(self, **options):
        """Expects it to end well. Returns fio's figures for the job."""
        self.process.check(**options)
        return self._figures()

    def stop(self):
        """Ends an endless load, which must have met no error. Returns fio's figures."""
        assert self.process.running, f"the load ended: {self.process!r}"
        self.process.signal(signal.SIGINT)
        self.process.wait()
        return self._figures()

    def _figures(self):
        output = self.process.stdout
        job = json.JSONDecoder().raw_decode(output, output.index("{"))[0]["jobs"][0]
        assert job["error"] == 0 and "verify" not in self.process.stderr, repr(self.process)
        assert job["read"]["io_bytes"] > 0, f"nothing was verified: {self.process!r}"
        return job
