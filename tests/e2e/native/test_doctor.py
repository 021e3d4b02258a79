"""`doctor` over TCP. Its RDMA checks are tested in the lab."""

import pytest

from harness import KiB, MiB, pattern, wire
from harness.hosts import doctor
from harness.rogue import CutOff, Rogue


def test_doctor_tries_a_tcp_server_without_asking_for_rdma(native):
    server = native.start_server("memory:1M")
    command = [native.client_binary, "doctor", server.address, f"--key={native.key}"]
    lines = native.run(command).stdout.splitlines()
    verdicts = {line.split()[1]: line.split()[0] for line in lines}
    assert {verdicts[topic] for topic in ("server", "latency", "transfer", "data_path")} == {"ok"}
    assert "rdma" not in verdicts

    server.stop()
    process = native.run(command, check=False)
    assert process.status == 1 and process.stdout.splitlines()[-1].startswith("failure  server")


def test_the_self_test_touches_no_export(native):
    image = native.pinnable_image(data=pattern(4 * MiB))
    server = native.start_server(image, data_path="one-sided")
    status, findings = doctor(native, server.address, f"--key={native.key}")
    assert status == 0 and "ok data_path: to the server" in findings
    assert native.read(image) == pattern(4 * MiB)
    assert server.status()["exports"][0]["sessions"] == []
    server.wait_for(lambda: server.status()["buffer_bytes"] == 0, "the scratch regions to go")


def test_a_self_test_that_the_server_has_no_room_for_is_a_warning(native):
    server = native.start_server("memory:1M", max_buffers="1M")
    status, findings = doctor(native, server.address, f"--key={native.key}")
    assert status == 0
    assert "--max-buffers" in findings.partition("warning data_path: not tested: ")[2]


@pytest.mark.parametrize("messages", [
    [wire.test(size=8 * MiB)], [wire.test(size=64 * KiB + 1)], [wire.test(layout=3)],
    [wire.test(), wire.test()], [wire.test(), wire.open_(0)], [wire.number(wire.TEST_WRITTEN, 0)]])
def test_a_self_test_past_its_limits_is_refused(native, messages):
    rogue = Rogue(native.start_server("memory:1M"))
    for message in messages[:-1]:
        assert wire.kind_of(rogue.ask(message)) == wire.TEST_READY
    with pytest.raises(CutOff, match="broke the protocol"):
        rogue.ask(messages[-1])
