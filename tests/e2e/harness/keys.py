"""Key files besides a test's own."""

import hashlib
import secrets


def make_key(node, identity):
    path = node.path(node.unique(f"{identity}.psk"))
    node.write(path, f"{identity}:{secrets.token_hex(32)}\n", mode=0o600)
    return path


def fingerprint(line):
    secret = bytes.fromhex(line.split(":")[1])
    return hashlib.sha256(b"rdma-nbd key fingerprint" + secret).hexdigest()[:16]


def join_keys(node, *paths):
    """A server's key file, with the keys of all these."""
    path = node.path(node.unique("joined.psk"))
    node.write(path, "".join(map(node.read_text, paths)), mode=0o600)
    return path
