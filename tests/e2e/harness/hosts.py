"""What the tests of hosts and their cards share."""

import json

from .units import KiB, pattern

NOBODY = 65534


def verify(client, seed=0):
    disk = client.connect()
    data = pattern(100 * KiB, seed)
    disk.pwrite(data, 512)
    assert disk.pread(len(data), 512) == data


def as_plain_user(guest, memlock):
    guest.run(f"chown -R {NOBODY} {guest.tmpfs}")
    return ["prlimit", f"--memlock={memlock}", "setpriv", f"--reuid={NOBODY}",
            f"--regid={NOBODY}", "--clear-groups"]


def doctor(guest, *arguments, role="client", wrapper=(), env=None, binaries=None):
    """Returns the exit status, and the findings as "verdict topic: text" lines."""
    program = f"{binaries or guest.binaries}/rdma-nbd-{role}"
    process = guest.run([*wrapper, program, "doctor", "--json", *arguments], check=False, env=env)
    report = json.loads(process.stdout)
    assert report["ok"] == (process.status == 0)
    return process.status, "\n".join("{verdict} {topic}: {text}".format(**finding)
                                     for finding in report["findings"])
