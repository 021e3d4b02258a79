"""A disk attached from its config file, and managed over RDMA."""

from harness import Client, MiB


def test_a_configured_disk_restarts_without_its_file_and_grows(guest):
    server = guest.start_server(guest.pinnable_image(16 * MiB))
    path = guest.path("disk.conf")
    guest.write(path, f"\ufeffTarget = '{server.address}'\r\nname = from-file # note\r\n"
                      "read_only = yes\r\nreconnect-timeout = 7m\r\n".encode())
    client = Client(guest, command="attach", config=path, read_only="off").start()
    session = client.status()["session"]
    guest.os("unlink", path)
    guest.run([guest.client_binary, "restart", client.device])

    status = client.status()
    assert status["session"] != session
    assert [status[name] for name in ("device", "name", "read_only", "reconnect_timeout_seconds")
            ] == [client.device, "from-file", False, 420]
    assert status["paths"][0]["rdma_device"] and status["paths"][0]["mtu"] >= 1024
    assert server.status()["pinned_bytes"] >= 16 * MiB

    server.control("resize", "disk", "24M")
    size_file = f"/sys/block/{client.device.rpartition('/')[2]}/size"
    client.wait_for(lambda: int(guest.read_text(size_file)) * 512 == 24 * MiB, "the device to grow")
