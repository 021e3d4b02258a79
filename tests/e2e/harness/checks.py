"""Assertions that many tests share."""

import errno
from contextlib import contextmanager

import nbd
import pytest

from labkit import wait_for

from .units import GiB


def assert_explains(output, *words):
    """The output ends in one sentence, "cause; next step", which holds all the words."""
    sentence = output.strip().splitlines()[-1]
    assert "; " in sentence, f"no next step in: {output}"
    for word in words:
        assert str(word).lower() in sentence.lower(), f"no '{word}' in: {output}"


def wait_for_explanation(program, *words):
    """Waits until a running program logs a sentence, "cause; next step", with all the words."""
    program.wait_for(lambda: any(all(word in line for word in ("; ", *words))
                                 for line in program.log.splitlines()), f"a line with {words}")


@contextmanager
def nbd_error(name):
    """Expects an NBD request to fail with that error, such as "ENOSPC"."""
    with pytest.raises(nbd.Error) as caught:
        yield
    assert caught.value.errnum == getattr(errno, name), caught.value


def start_write(disk, data, offset, flags=0):
    """Returns the request's cookie, for `finish`."""
    # Not an nbd.Buffer, which libnbd 1.14 never frees once it has been in a request.
    return disk.aio_pwrite(bytes(data), offset, flags=flags)


def finish(*requests):
    """Waits for requests, each a (handle, cookie). Raises the error of one that failed."""
    waiting = list(requests)

    def all_done():
        while any([disk.poll(1) for disk in {disk for disk, _ in waiting} if disk.aio_in_flight()]):
            pass
        waiting[:] = [(disk, cookie) for disk, cookie in waiting
                      if not disk.aio_command_completed(cookie)]
        return not waiting
    wait_for(all_done, "replies to NBD requests")


def data_extents(disk, offset=0, length=None):
    """The (start, end) of each stretch that block status does not report as a hole or zeroes."""
    end = disk.get_size() if length is None else offset + length
    found = []

    def note(context, start, entries, error):
        nonlocal offset
        for size, state in zip(entries[::2], entries[1::2]):
            if state == 0 and offset < end:
                begin = found.pop()[0] if found and found[-1][1] == offset else offset
                found.append((begin, min(offset + size, end)))
            offset += size
    while offset < end:
        disk.block_status(min(end - offset, 2 * GiB), offset, note)
    return found
