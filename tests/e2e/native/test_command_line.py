"""A wrong command line gets one sentence and status 2, before anything is touched."""

import pytest

from harness import Client, Server, assert_explains, pattern


@pytest.fixture(params=["server", "client"])
def binary(request, native):
    return getattr(native, f"{request.param}_binary")


def assert_one_sentence(output, *words):
    assert len(output.splitlines()) == 1, output
    assert_explains(output, *words)


@pytest.mark.parametrize("arguments, word", [([], "--help"), (["frobnicate"], "frobnicate")])
def test_a_missing_or_unknown_command(native, binary, arguments, word):
    process = native.run([binary, *arguments], check=False)
    assert (process.status, process.stdout) == (2, "")
    assert_one_sentence(process.stderr, word)


def test_help_and_version_go_to_stdout(native, binary):
    assert "Examples:" in native.run([binary, "--help"]).stdout
    assert native.run([binary, "--version"]).stdout.startswith(binary.rpartition("/")[2] + " ")


@pytest.mark.parametrize("options, words", [
    ({"raed_only": True}, ["--raed-only", "--read-only"]),
    ({"size": "10GG"}, ["--size", "10GG"]),
    ({"size": "99999999999T"}, ["--size"]),
    ({"listen": "tcp://127.0.0.1:99999"}, ["99999", "port"]),
    ({"listen": "udp://127.0.0.1"}, ["tcp://"]),
    ({"data_path": "fast"}, ["fast", "one-sided"]),
    ({"cache": "all"}, ["--cache", "writeback"]),
    ({"workers": 0}, ["--workers"]),
    ({"writers": -1}, ["--writers"]),
    ({"wait": "soon"}, ["--wait", "soon"]),
    ({"no_auth": True, "key": "some.key"}, ["--no-auth", "--key"]),
], ids=str)
def test_a_bad_server_option(native, options, words):
    image = native.path("new")
    assert_one_sentence(Server(native, image, **{"size": "1M", **options}).refused(2), *words)
    assert not native.exists(image)


@pytest.mark.parametrize("sources, word", [
    ([], "SOURCE"),
    (["disk=memory:lots"], "lots"),
    (["same=memory:1M", "same=memory:2M"], "same"),
], ids=str)
def test_bad_sources(native, sources, word):
    assert_one_sentence(Server(native, *sources).refused(2), word)


@pytest.mark.parametrize("options, words", [
    ({"socket": None}, ["--socket"]),
    ({"socket_mode": "rw"}, ["--socket-mode"]),
    ({"queues": 0}, ["--queues"]),
    ({"queue_depth": "deep"}, ["--queue-depth", "deep"]),
    ({"reconnect_timeout": "5 years"}, ["--reconnect-timeout"]),
    ({"path_policy": "random"}, ["random", "failover"]),
], ids=str)
def test_a_bad_client_option(native, options, words):
    assert_one_sentence(Client(native, Server(native), **options).refused(2), *words)


@pytest.mark.parametrize("targets, word", [([], "TARGET"), (["tcp://"], "host"),
                                           (["tcp://::1"], "brackets")], ids=str)
def test_bad_targets(native, targets, word):
    assert_one_sentence(Client(native, *targets).refused(2), word)


def test_keygen_never_overwrites_a_file(native):
    path = native.image(data=pattern(100))
    process = native.run([native.server_binary, "keygen", path], check=False)
    assert process.status == 1
    assert_one_sentence(process.stderr, path)
    assert native.read(path) == pattern(100)
