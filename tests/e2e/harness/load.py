"""The standard load: fio writes blocks of mixed sizes at random, 32 at once, and verifies them."""

import json
import signal

from labkit import wait_for

from .library import Engine
from .programs import Client
from .units import MiB

JOB = {"name": "load", "thread": 1, "rw": "randwrite", "iodepth": 32,
       "bssplit": "4k/60:16k/20:64k/15:256k/5", "verify": "crc32c", "verify_fatal": 1,
       "verify_state_save": 0, "output-format": "json"}
ENDLESS = {"time_based": 1, "runtime": "1d", "verify_backlog": 256}
# An old block has a good checksum too. fio tells it from the latest by its serial number, but only
# in a job of one block size that is not timed, and whose passes differ in their order.
STRICT = {"loops": 10 ** 9, "randrepeat": 0, "verify_backlog": 128, "group_reporting": 1,
          "exitall_on_error": 1}
STRICT_DEPTHS = {"4k": 20, "16k": 7, "64k": 4, "256k": 1}


def arguments(job):
    return [f"--{name}={value}" for name, value in job.items()]


class Load:
    """Starts at once, on a device, a file, a Client or an Engine. Options are fio's own."""

    def __init__(self, node, target, size=16 * MiB, endless=False, **options):
        if isinstance(target, Client) and target.command == "attach":
            target = target.device
        if isinstance(target, Client):
            engine = {"ioengine": "nbd", "uri": target.uri}
        elif isinstance(target, Engine):
            engine = target.options
        else:
            engine = {"ioengine": "libaio", "direct": 1, "filename": target}
        job = {**JOB, **engine, "size": size, **(ENDLESS if endless else {}), **options}
        self.node = node
        self._progress = f"{node.tmpfs}/{node.unique('load')}"
        if endless:
            job["write_iolog"] = self._progress
        self.process = node.spawn(["fio", *self._arguments(job)], env=getattr(target, "env", None))

    def _arguments(self, job):
        return arguments(job)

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


class StrictLoad(Load):
    """An endless load that also notices a lost write: four jobs, each on a quarter of `size`."""

    def __init__(self, node, target, **options):
        super().__init__(node, target, endless=True, **options)
        self.wait_for_progress()

    def _arguments(self, job):
        for name in "name", "bssplit", "time_based", "runtime":
            del job[name]
        share = job.pop("size") // len(STRICT_DEPTHS)
        log = job.pop("write_iolog")
        result = arguments({**job, **STRICT})
        for index, (size, depth) in enumerate(STRICT_DEPTHS.items()):
            part = {"name": size, "bs": size, "iodepth": depth, "size": share}
            result += arguments({**part, "offset": index * share} if index else
                                {**part, "write_iolog": log})
        return result
