"""The harness's own means of running commands, on which every other result rests."""

import signal

import pytest

from harness import CommandFailed, MiB, TimedOut, pattern, wait_for


def test_a_command_gives_its_streams_and_status(node):
    process = node.run("cat; echo two >&2; exit 3", input=b"one", check=False)
    assert (process.stdout, process.stderr, process.status) == ("one", "two\n", 3)
    with pytest.raises(CommandFailed):
        node.run("false; true")


def test_a_process_can_be_watched_and_signalled(node):
    process = node.spawn("echo started; exec sleep 600")
    wait_for(lambda: process.log == "started\n", "its output")
    with pytest.raises(TimedOut):
        process.wait(timeout=0.01)
    process.signal(signal.SIGTERM)
    assert process.wait() == -signal.SIGTERM


def test_files_are_written_and_read(node):
    data = pattern(MiB)
    path = node.image(2 * MiB, data=data)
    node.write(path, b"middle", offset=5)
    assert node.read(path) == data[:5] + b"middle" + data[11:] + bytes(MiB)
    with pytest.raises(FileNotFoundError):
        node.read(node.path("missing"))
