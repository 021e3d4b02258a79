"""A snapshot of an image has the image's own inode, and so its identity."""

import json

from harness import KiB, MiB, because, pattern
from harness.outage import assert_fails_for_good, state_files

OLD, NEW = pattern(4 * KiB, 1), pattern(4 * KiB, 2)


def test_no_writer_resumes_on_a_snapshot_after_the_server_was_killed(guest):
    original, snapshot = guest.image(16 * MiB, "original"), guest.path("snapshot")
    device = guest.loop(original)
    guest.mkfs(device, "ext4")
    directory = guest.mount(device)
    image = guest.image(MiB, directory=directory, data=OLD)
    guest.run(f"fsfreeze -f {directory} && cp {original} {snapshot}; fsfreeze -u {directory}")

    client = guest.serve(image)
    server, disk = client.server, client.connect()
    identity = server.status()["exports"][0]["id"]
    state, = state_files(server)
    disk.pwrite(NEW, 0)
    disk.flush()
    server.wait_for(lambda: json.loads(guest.read_text(state))["synced_ns"], "a checkpoint")
    server.kill()

    server.arguments = [f"{guest.mount(guest.loop(snapshot))}/disk"]
    assert "like a snapshot" in server.start().log
    assert server.status()["exports"][0]["id"] == identity
    assert_fails_for_good(client, disk, because("lease-lost"))
    server.stop()
