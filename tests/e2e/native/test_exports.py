"""Several exports and clients on one server, and finding out what there is."""

import json
import shlex

from harness import Client, KiB, MiB, Server, assert_explains, because, finish, pattern, start_write


def two_exports(native, **options):
    return native.start_server(native.image(MiB, "first.img"),
                               "second=" + native.image(2 * MiB, "other.img"), **options)


def test_list_shows_each_export_with_its_size(native):
    lines = two_exports(native).list().stdout.splitlines()
    assert any("first.img" in line and "1 MiB" in line for line in lines)
    assert any("second" in line and "2 MiB" in line for line in lines)


def test_list_speaks_json(native):
    listing = json.dumps(json.loads(two_exports(native).list(json=True).stdout))
    assert all(word in listing for word in ('"first.img"', '"second"', str(MiB), str(2 * MiB)))
    assert native.directory not in listing


def test_list_says_when_no_server_listens(native):
    absent = Server(native)
    process = absent.list(check=False)
    assert process.status == 1
    assert_explains(process.stderr, absent.port)


def test_a_missing_name_is_answered_with_the_choices(native):
    assert_explains(Client(native, two_exports(native)).refused(), because("export-unnamed"),
                    "first.img", "second")


def test_a_wrong_name_is_refused_and_a_path_is_no_name(native):
    server = two_exports(native)
    assert_explains(Client(native, server, export="third").refused(), because("no-such-export"),
                    "third")
    assert_explains(Client(native, server, export=native.path("other.img")).refused(),
                    because("no-such-export"), "other.img")


def test_many_clients_of_many_exports_do_not_mix(native):
    images = [native.image(MiB, f"disk{number}") for number in range(8)]
    server = native.start_server(*images, workers=2)
    clients = [Client(native, server, export=f"disk{number}", queues=2).spawn()
               for number in range(8)]
    disks = [client.wait_until_ready().connect() for client in clients]
    finish(*[(disk, start_write(disk, pattern(MiB, number)[at:at + 64 * KiB], at))
             for at in range(0, MiB, 64 * KiB) for number, disk in enumerate(disks)])
    for number, disk in enumerate(disks):
        assert disk.pread(MiB, 0) == native.read(images[number]) == pattern(MiB, number)


def test_readers_see_what_the_writer_wrote(native, data_path):
    server = native.start_server(native.pinnable_image(MiB), data_path=data_path)
    writer = native.start_client(server).connect()
    readers = [native.start_client(server, read_only=True, shared=True).connect() for _ in range(2)]
    for seed in range(3):
        writer.pwrite(pattern(5000, seed), 100)
        assert all(reader.pread(5000, 100) == pattern(5000, seed) for reader in readers)
    assert all(reader.is_read_only() for reader in readers)


def test_the_first_lines_say_what_to_do_next(native):
    client = native.serve(native.image(3 * MiB))
    assert client.uri.partition("?")[2] in client.log and "nbd-client " in client.log
    log = client.server.log
    assert "3 MiB" in log and "staged" in log and native.key in log
    client.stop()

    words = shlex.split(log[log.index("rdma-nbd-client "):].splitlines()[0])
    assert words[1] in ("serve", "attach")
    assert native.start_client(words[2]).connect().get_size() == 3 * MiB


def test_run_hands_over_the_target_and_the_uri_and_passes_on_the_status(native):
    inner = (f'{native.client_binary} serve "$target" --key {native.key} '
             f'--state-dir {native.path("state")} --control {native.path("control")} '
             """--run 'nbdinfo --size "$uri"; exit 7'""")
    server = Server(native, native.image(MiB), run=inner).spawn()
    assert server.wait() == 7
    assert server.process.stdout == f"{MiB}\n"


def test_an_address_without_tcp_never_uses_tcp(native):
    server = native.start_server(native.image(MiB))
    assert "rdma" in Client(native, server.address.removeprefix("tcp://")).refused().lower()


def test_a_port_that_is_in_use_is_named(native):
    server = native.start_server(native.image(MiB))
    rival = Server(native, native.image(MiB, "other"), listen=server.address)
    assert_explains(rival.refused(), server.port)
