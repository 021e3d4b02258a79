"""Config files as people save them, and their mistakes, through `run --check`."""

import pytest

from harness import assert_explains

LONG_PATH = "/tmp/" + "../tmp/" * 150 + "café: a=b.img"
LONG_NAME = "Ünï" * 40
CLEAN = f"""\
[server]
listen = tcp://127.0.0.1:10810
no-auth = on
[export {LONG_NAME}]
source = {LONG_PATH}
size = 1M
cache = none
allow = 192.0.2.0/24
allow = 198.51.100.7,ro
"""


def each_setting(form):
    return "".join(form(*line.split(" = ")) if " = " in line else line + "\n"
                   for line in CLEAN.splitlines())


def check(node, content, *flags):
    path = node.path("server.conf")
    node.write(path, content if isinstance(content, bytes) else content.encode())
    return node.run([node.server_binary, "run", "--config", path, "--check", *flags], check=False)


def test_other_ways_to_save_a_file_read_the_same(native):
    for content in [
            CLEAN, CLEAN.rstrip(),
            "\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"),
            CLEAN.replace("\n", " \t\n\n\t "), CLEAN.replace("\n", " # a 'note'\n; more\n"),
            "# " + "x = y " * 500 + "\n" + CLEAN, b"# caf\xe9\n" + CLEAN.encode(),
            CLEAN.replace("[server]", "[ Server ]"),
            CLEAN.replace("= on", "= Yes").replace("none", "NONE"),
            CLEAN.replace(f"export {LONG_NAME}", f'EXPORT "{LONG_NAME}"'),
            each_setting(lambda name, value: f"{name.upper().replace('-', '_')}={value}\n"),
            each_setting(lambda name, value: f'{name}: "{value}" ; note\n'),
            each_setting(lambda name, value: f"{name} = \u201c{value}\u201d\n"),
            each_setting(lambda name, value: f"{name}\u00a0=\u00a0'{value}'\u00a0\n")]:
        assert check(native, content).stdout == CLEAN


@pytest.mark.parametrize("content, line, word", [
    ("[export a]\nsource = memory:1M\nalow = 10.0.0.1", 3, "did you mean 'allow'"),
    ("[export a]\r\nsource = memory:1M\r\nallow =", 3, "allow"),
    ("[export a]\nsource = memory:1M\nallow = 10.0.0.0/33", 3, "allow"),
    ("[export a]\nsource = memory:1M\n[server]\nallow = 10.0.0.1", 4, "[export NAME]"),
    ("[export a]\nsource = memory:1M\nread-only\nsize = '1", 3, "not a setting"),
    ("[export a]\nread-only = on\nread-only = off", 3, "line 2"),
    ("[server]\n\nlisten = tcp://127.0.0.1:99999", 3, "listen"),
    ("[export a]\nsource = a.img\nsize = 10GG", 3, "size"),
    ("[export a]\nsource = memory:1M\n[export a]\nsource = memory:1M", 3, "server.conf:1"),
    ("[export a]\n[export b]\nsource = memory:1M", 1, "no source"),
    ("[export a]\nsource = missing.img", 1, "missing.img"),
    ("[export a]\nsource = /", 1, "a directory"),
    ("[export a]\nsource = nowhere/a.img\nsize = 1M", 1, "cannot be created"),
    ("[export a]\nsource = a.img\nsize = 1M\nread-only = on", 1, "creates nothing"),
    ("[export a]\nsource = memory:0", 1, "empty"),
    ("[export a]\nsource = server.conf\n[export b]\nsource = ./server.conf", 3, "same source"),
    ("[export a #1]\nsource = memory:1M", 1, "quotes"),
    ("[export a]\nsource = \"a.img", 2, "quotes"),
    ("[export a]\nsource = \u201ca.img\"", 2, "quotes"),
    ("[exprot a]\nsource = memory:1M", 1, "exprot"),
    ("[export a] source = memory:1M", 1, "heading"),
    ("workers = 2", 1, "[server]"),
    ("[server]\n".encode("utf-16"), 1, "UTF-8"),
])
def test_a_mistake_is_named_with_its_file_and_line(native, content, line, word):
    result = check(native, content, "--key", native.key)
    assert (result.status, result.stdout) == (1, "")
    assert_explains(result.stderr, f"server.conf:{line}: ", word)


@pytest.mark.parametrize("content, line, word", [
    ("target = tcp://127.0.0.1/a\nreconect-timeout = 1m", 2, "reconnect-timeout"),
    ("[Disk]\r\ntarget = tcp://127.0.0.1:99999/a", 2, "target"),
    ("name = a", 1, "no target"),
    ("[disk]\ntarget = tcp://127.0.0.1/a\n[disk]\ntarget = tcp://127.0.0.1/b", 3, "of its own"),
])
def test_a_mistake_in_a_disks_file_is_named_too(native, content, line, word):
    path = native.path("disk.conf")
    native.write(path, content.encode())
    result = native.run([native.client_binary, "attach", "--config", path], check=False)
    assert result.status == 1
    assert_explains(result.stderr, f"disk.conf:{line}: ", word)


def test_a_missing_file_is_named(native):
    path = native.path("missing.conf")
    result = native.run([native.server_binary, "run", "--config", path], check=False)
    assert result.status == 1
    assert_explains(result.stderr, path, "No such file")


def test_drop_ins_are_read_in_order_with_paths_from_their_own_directory(native):
    directory = native.path("server.conf.d")
    native.os("mkdir", directory)
    for name in "b.conf", "a.conf", "c.conf~", ".d.conf", "e.conf.dpkg-old":
        native.write(f"{directory}/{name}", f"[export {name}]\nsource = '{name} #1'\nsize = 1M")
    assert check(native, "", "--no-auth").stdout == "".join(
        f"[export {name}]\nsource = {directory}/{name} #1\nsize = 1M\n"
        for name in ("a.conf", "b.conf"))
    assert not native.exists(f"{directory}/a.conf #1")


@pytest.mark.parametrize("command", ["attach", "serve"])
def test_a_disks_file_is_checked_without_a_server(native, command):
    path = native.path("disk.conf")

    def check(text):
        native.write(path, f"Target = 'tcp://127.0.0.1:{native.free_port()}/vm'\n{text}\n")
        return native.run([native.client_binary, command, "--config", path, "--check"], check=False)

    good = check(f"key = {native.key}\nread_only = yes\nstate-dir = state")
    assert good.status == 0 and good.stdout.splitlines()[1:] == [
        f"key = {native.key}", "read-only = on", f"state-dir = {native.path('state')}"]
    assert not native.exists(native.path("state"))
    for text, cause in [("key = missing", native.path("missing")), ("check = on", "disk.conf:2"),
                        ("queues = many", "disk.conf:2"), ("read-only=1\ntakeover=1", "--takeover"),
                        (f"key = {native.key}\npidfile = no/pid", "--pidfile")]:
        bad = check(text)
        assert bad.status != 0 and bad.stdout == "" and cause in bad.stderr
