"""Who gets in, and what both sides say when somebody does not."""

import json
import secrets

import pytest

from harness import Client, MiB, Server, assert_explains, because, nbd_error, wait_for_explanation
from harness.keys import fingerprint, join_keys, make_key


def test_only_the_key_holder_gets_in(node):
    server = node.start_server("memory:1M")
    server_words = [node.key, fingerprint(node.read_text(node.key))]
    for identity, cause in ("tester", "differs"), ("stranger", "'stranger'"):
        key = make_key(node, identity)
        said = Client(node, server, key=key).refused()
        assert_explains(said, because("key-rejected"), key, fingerprint(node.read_text(key)))
        assert not any(word in said for word in server_words + ["memory"])
        wait_for_explanation(server, because("key-rejected"), cause, *server_words)

    assert_explains(Client(node, server, no_auth=True).refused(), because("auth-mismatch"))
    wait_for_explanation(server, because("auth-mismatch"))
    assert node.start_client(server).connect().get_size() == MiB


def test_a_client_with_a_key_is_never_downgraded(native):
    server = native.start_server("memory:1M", no_auth=True)
    server.wait_for_log("anybody who can reach this host")
    assert_explains(Client(native, server.address).refused(), because("auth-mismatch"), "--no-auth")
    wait_for_explanation(server, because("auth-mismatch"), "--no-auth")
    assert native.start_client(server).connect().get_size() == MiB


def test_rules_admit_by_identity_and_network(node):
    keys = {name: make_key(node, name) for name in ("alice", "bob", "carol")}
    server = node.start_server("vault=memory:1M", key=join_keys(node, *keys.values()),
                               allow=["alice", "bob,ro", f"{node.address}/32"])

    def listed(name):
        exports = json.loads(server.list(key=keys[name], json=True).stdout)["exports"]
        return [(export["name"], export["read_only"]) for export in exports]
    assert [listed(name) for name in keys] == [[("vault", False)], [("vault", True)], []]

    node.start_client(server, key=keys["alice"]).connect().pwrite(b"hers", 0)
    disk = node.start_client(server, key=keys["bob"], shared=True).connect(strict=False)
    with nbd_error("EPERM"):
        disk.pwrite(b"his!", 0)
    assert disk.pread(4, 0) == b"hers"

    denied, missing = (Client(node, server, export=name, key=keys["carol"]).refused()
                       for name in ("vault", "absent"))
    assert_explains(denied, because("no-such-export"), "--allow")
    assert denied == missing and "vault" not in denied
    server.wait_for_log(f"vault: the --allow rules deny {node.address} as carol")


def test_a_key_holder_on_another_network_is_denied(native):
    server = native.start_server("memory:1M", allow=["tester", "198.51.100.0/24"])
    assert_explains(Client(native, server, export="memory").refused(), because("no-such-export"))
    server.wait_for_log("rules deny")
    assert json.loads(server.list(json=True).stdout)["exports"] == []


@pytest.mark.parametrize("options, status, words", [
    ({"allow": "192.0.2.5/24"}, 2, "192.0.2.0/24"),
    ({"allow": "tester,rw"}, 2, "only 'ro'"),
    ({"allow": "tester", "no_auth": True}, 1, "--no-auth"),
])
def test_a_doubtful_rule_stops_the_server(native, options, status, words):
    assert words in Server(native, "memory:1M", **options).refused(status)


def test_a_rule_for_an_unknown_identity_admits_nobody_and_is_not_set_live(native):
    server = native.start_server("memory:1M", allow="testre")
    wait_for_explanation(server, "admits nobody", "'testre' names no identity")
    assert_explains(Client(native, server, export="memory").refused(), because("no-such-export"))
    assert_explains(server.refusal("set", "memory", allow="tsetre"), "names no identity")


def test_no_secret_is_logged(native):
    server = native.start_server("memory:1M")
    wrong, broken = make_key(native, "tester"), native.path("broken.key")
    native.write(broken, f"{secrets.token_hex(32)}:backwards\n", mode=0o600)
    for key in wrong, broken:
        Client(native, server, key=key).refused()
    native.start_client(server).stop()
    server.stop()

    said = "".join(repr(process) for process in native.trial.processes).lower()
    assert "fingerprint" in said and "line 1" in said
    for key in native.key, wrong, broken:
        secret = max(native.read_text(key).strip().split(":"), key=len)
        assert not any(secret[start:start + 12] in said for start in range(len(secret) - 11))
