"""One-sided access is withdrawn under load, and the client sees no error."""

from harness import because


def export_of(server):
    return server.status()["exports"][0]


def test_a_limit_moves_a_busy_one_sided_client_to_the_staged_path(node):
    client = node.serve("memory:16M", encrypt="off")
    server = client.server
    load = node.start_load(client)
    load.wait_for_progress()
    assert client.status()["paths"][0]["data_path"] == "one-sided"

    server.control("set", "memory", max_bandwidth="1G")
    client.wait_for(lambda: client.status()["paths"][0]["data_path"] == "staged", "the new path")
    load.wait_for_progress()
    load.stop()
    assert because("data-path-changed") in client.log and "rate limits" in client.log
    assert export_of(server)["data_path"] == "staged" and server.status()["last_error"] is None
    server.control("set", "memory", max_bandwidth=0)
    assert export_of(server)["data_path"] == "one-sided"
