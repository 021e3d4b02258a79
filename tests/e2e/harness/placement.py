"""Where a program's threads may run, and cards that seem to lie on a NUMA node."""

import re

# Keeps what a real device of that name has, so that libibverbs can still use it.
FAKE_CARD = """mkdir -p {fake}/infiniband/{name}/device
for file in /sys/class/infiniband/{name}/*; do
    [ ! -e "$file" ] || [ "${{file##*/}}" = device ] ||
        ln -s "$(readlink -f "$file")" {fake}/infiniband/{name}/
done
echo {cpus} > {fake}/infiniband/{name}/device/local_cpulist"""


def with_cards(node, **cpus_by_card):
    """A wrapper under which sysfs gives each of these cards a list of local CPUs."""
    fake = node.path(node.unique("class"))
    for name, cpus in cpus_by_card.items():
        node.run(FAKE_CARD.format(fake=fake, name=name, cpus=cpus))
    if node.exists("/sys/class/infiniband"):
        mount = f"mount --bind {fake}/infiniband /sys/class/infiniband"
    else:
        mount = f"mount --bind {fake} /sys/class"
    user = ["--map-root-user"] if node.os("geteuid") != 0 else []
    return ["unshare", *user, "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]


def cpus_of_threads(program):
    """For each name of a thread, the lists of CPUs that threads of that name have."""
    lists = {}
    status = program.node.run(f"cat /proc/{program.pid}/task/*/status", check=False).stdout
    for name, cpus in re.findall(r"^Name:\t(.*?)$.*?^Cpus_allowed_list:\t(.*?)$", status,
                                 re.M | re.S):
        lists.setdefault(name, set()).add(cpus)
    return lists
