"""Writes the binary part of the corpus into a folder: one well-formed input for each feature."""

import sys
from pathlib import Path
from struct import pack


def chunks(*parts):
    return b"".join(pack("<H", len(part)) + part for part in parts)


def tcp_framing():
    def frame(kind, length, key=0, offset=0):
        return pack(">IIIQ", kind, length, key, offset) + (b"" if kind == 3 else b"x" * length)

    first_key = 256
    yield b"\x00" + frame(1, 8) + frame(2, 100, first_key, 3996) + frame(4, 64)
    yield b"\xff" + frame(2, 4096, first_key + 1) + frame(3, 4096, first_key + 2) + frame(1, 496)
    for key in range(first_key + 2, first_key + 6):
        yield b"\x03" + frame(2, 16, key)
    yield b"\x03" + frame(2, 2, first_key, 2**64 - 1)
    yield b"\x03" + frame(1, 497)


def nbd_handshake():
    def option(kind, data=b""):
        return b"IHAVEOPT" + pack(">II", kind, len(data)) + data

    def string(text):
        return pack(">I", len(text)) + text

    query = string(b"disk") + pack(">I", 1) + string(b"base:allocation")
    go = string(b"") + pack(">HHH", 2, 1, 3)
    for settings in b"\xfc", b"\x01", b"\x02":
        yield settings + pack(">I", 3) + b"".join(
            [option(3), option(8), option(9, query), option(10, query), option(6, go),
             option(7, go)])
    yield b"\x10" + pack(">I", 1) + option(99, b"unknown") + option(1, b"disk")
    yield b"\x10" + pack(">I", 1) + option(2)


def nbd_requests():
    def request(kind, offset=0, length=0, flags=0):
        return pack(">IHHQQI", 0x25609513, flags, kind, 1, offset, length)

    every_kind = b"".join([
        request(1, 512, 100, flags=1) + b"x" * 100, request(0, 0, 700000), request(3),
        request(4, 0, 4096), request(5, 0, 4096), request(6, 0, 4096, flags=2),
        request(7, 0, 8192, flags=8), request(0, 1, 10), request(2)])
    for settings in 0, 3, 7:
        yield bytes([settings, settings]) + every_kind
    yield b"\x03\xff" + request(0, 2**64 - 1, 2) + request(0, 2**21, 2) + request(1, 0, 2**20)


def sealed_records():
    def record(kind, length, offset=0):
        return pack("<IIQ", kind, length, offset) + bytes(length + -length % 16)

    yield chunks(record(2, 100, 3996) + record(1, 24), record(1, 1))
    yield chunks(record(2, 100, 3997))
    yield chunks(record(1, 32)[:-1])


TARGETS = [tcp_framing, nbd_handshake, nbd_requests, sealed_records]

if __name__ == "__main__":
    for target in TARGETS:
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True)
        for number, seed in enumerate(target()):
            (folder / str(number)).write_bytes(seed)
