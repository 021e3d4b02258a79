"""What needs root, RDMA or the programs as they are shipped."""

import re
import stat
import subprocess

from harness import MiB, pattern


def test_root_has_a_system_wide_default_key(guest):
    path = "/etc/rdma-nbd/key.psk"
    guest.defer(guest.os, "unlink", path)
    server = guest.start_server("memory:1M", key=None)
    server.wait_for_log(f"created key file {path}")
    assert stat.S_IMODE(guest.stat(path).st_mode) == 0o600
    assert guest.start_client(server, key=None).connect().get_size() == MiB


def test_encryption_is_optional_over_rdma(guest):
    image = guest.pinnable_image(4 * MiB)
    server = guest.start_server(image)
    sealed = guest.start_client(server, encrypt="on", queues=2)
    plain = guest.start_client(server, read_only=True, shared=True)
    sealed.wait_for_log("rules out the one-sided path")
    sealed.wait_for_log("staged, encrypted")
    plain.wait_for_log("one-sided")

    data = pattern(4 * MiB)
    disk = sealed.connect()
    disk.pwrite(data, 0)
    assert disk.pread(len(data), 0) == data
    assert plain.connect().pread(len(data), 0) == data


def test_the_programs_are_hardened(guest):
    for program in guest.server_binary, guest.client_binary:
        facts = subprocess.run(["readelf", "-Wld", "--dyn-syms", program], check=True,
                               capture_output=True, text=True).stdout
        for sign in (r"FLAGS_1.* PIE", r"FLAGS.* BIND_NOW", r"GNU_RELRO", r"GNU_STACK.* RW  ",
                     r"__stack_chk_fail", r"__\w*printf_chk"):
            assert re.search(sign, facts), f"{program} lacks {sign}"
