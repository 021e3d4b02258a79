"""What programs with nothing to do look like to their host."""

import re

import pytest

from harness import MiB

SOAK = pytest.mark.soak


def tasks_in_iowait(guest):
    return int(re.search(r"procs_blocked (\d+)", guest.read_text("/proc/stat"))[1])


@pytest.mark.lab
@pytest.mark.parametrize("kernel", ["6.12", pytest.param("6.1", marks=SOAK),
                                    pytest.param("backports", marks=SOAK)])
def test_idle_programs_do_not_count_as_iowait(lab, trial, kernel):
    guest = lab.single(kernel, trial)
    client = guest.serve(guest.image(MiB), {})
    client.connect().pread(512, 0)
    for program in client, client.server:
        assert guest.run(["find", f"/proc/{program.pid}/fd", "-lname", "*io_uring*"]).stdout
    guest.wait_for(lambda: all(tasks_in_iowait(guest) == 0 for _ in range(20)), "no iowait")
