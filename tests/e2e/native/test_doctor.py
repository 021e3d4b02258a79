"""`doctor` over TCP. Its RDMA checks are tested in the lab."""


def test_doctor_tries_a_tcp_server_without_asking_for_rdma(native):
    server = native.start_server("memory:1M")
    command = [native.client_binary, "doctor", server.address, f"--key={native.key}"]
    lines = native.run(command).stdout.splitlines()
    verdicts = {line.split()[1]: line.split()[0] for line in lines}
    assert [verdicts[topic] for topic in ("server", "latency", "transfer")] == ["ok"] * 3
    assert "rdma" not in verdicts

    server.stop()
    process = native.run(command, check=False)
    assert process.status == 1 and process.stdout.splitlines()[-1].startswith("failure  server")
