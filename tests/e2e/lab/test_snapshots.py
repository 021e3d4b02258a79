"""A snapshot of an image has the image's own inode, and so its identity."""

from harness import KiB, MiB, because, pattern
from harness.outage import assert_fails_for_good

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
    disk.pwrite(NEW, 0)
    disk.flush()
    server.kill()

    server.arguments = [f"{guest.mount(guest.loop(snapshot))}/disk"]
    server.start()
    assert server.status()["exports"][0]["id"] == identity
    assert_fails_for_good(client, disk, because("contents-changed"))
    server.stop()
