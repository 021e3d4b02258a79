"""What each suite compares, and the ratios that we aim for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .stacks import Nbdkit, NvmeOf, Ours, Perftest, QemuNbd, Stack

DEEP = ("randread-4k-32", "randwrite-4k-32")
SHALLOW = ("randread-4k-1", "randwrite-4k-1")
LARGE = ("read-1m-4", "write-1m-4")

NBD_ONE_SIDED = Ours("nbd-one-sided", "rdma-nbd, nbd-client, one-sided", "nbd", "one-sided")
NBD_STAGED = Ours("nbd-staged", "rdma-nbd, nbd-client, staged", "nbd", "staged")
UBLK_ONE_SIDED = Ours("ublk-one-sided", "rdma-nbd, ublk, one-sided", "ublk", "one-sided")
UBLK_STAGED = Ours("ublk-staged", "rdma-nbd, ublk, staged", "ublk", "staged")
DEVICES = (UBLK_ONE_SIDED, UBLK_STAGED, NBD_ONE_SIDED, NBD_STAGED)
ATTACH_STAGED = Ours("attach-staged", "rdma-nbd, attach on NBD, staged", "attach", "staged")
LIBRARY_ONE_SIDED = Ours("library-one-sided", "rdma-nbd, library, one-sided", "library",
                         "one-sided")
LIBRARY_STAGED = Ours("library-staged", "rdma-nbd, library, staged", "library", "staged")
SOCKET_STAGED = Ours("socket-staged", "rdma-nbd, staged", "socket", "staged")
TCP_NO_AUTH = Ours("tcp-no-auth", "rdma-nbd, TCP, no key", "socket", "auto", "tcp", "none")
TCP_KEY = Ours("tcp-key", "rdma-nbd, TCP, key", "socket", "auto", "tcp", "plain")
# Encryption rules out the one-sided path, so its cost shows against the staged one.
TCP_STAGED = Ours("tcp-staged", "rdma-nbd, TCP, key, staged", "socket", "staged", "tcp", "plain")
TCP_ENCRYPTED = Ours("tcp-encrypted", "rdma-nbd, TCP, encrypted", "socket", "auto", "tcp")

NVME_OF = NvmeOf("nvme-of", "Kernel NVMe-oF, RDMA")
NBDKIT = Nbdkit("nbdkit", "nbdkit, TCP")
NBDKITS = (NBDKIT, Nbdkit("nbdkit-serial", "nbdkit, TCP, one thread", is_serial=True))
NBDKIT_SOCKETS = tuple(replace(each, has_device=False) for each in NBDKITS)
QEMU_NBD = QemuNbd("qemu-nbd", "qemu-nbd, TCP")
PERFTEST = Perftest("perftest", "perftest, bare RDMA")


@dataclass
class Comparison:
    """The IOPS of a stack over those of a baseline."""

    stack: Stack
    baseline: Stack
    targets: dict[str, float] = field(default_factory=dict)  # by job


@dataclass
class Suite:
    title: str
    stacks: tuple[Stack, ...]
    jobs: tuple[str, ...]
    comparisons: tuple[Comparison, ...] = ()
    kind: str = "speed"  # or "clients", "counts", "cost"
    medium: str = "tmpfs"  # or "disk" for a file on one, or "device"
    rounds: int = 5  # these three are defaults
    seconds: float = 1
    mebibytes: int = 256

    def rivals(self, chosen: list[Stack]) -> dict[str, list[Stack]]:
        """By stack, the chosen peers against which it has a target."""
        rivals: dict[str, list[Stack]] = {}
        for each in self.comparisons:
            if each.targets and each.baseline in chosen and not isinstance(each.baseline, Ours):
                rivals.setdefault(each.stack.name, []).append(each.baseline)
        return rivals


def targets(deep: float | None = None, shallow: float | None = None,
            large: float | None = None) -> dict[str, float]:
    return {job: ratio for jobs, ratio in ((DEEP, deep), (SHALLOW, shallow), (LARGE, large))
            for job in jobs if ratio}


def cost_suite(title: str, medium: str, *stacks: Stack) -> Suite:
    return Suite(f"Instructions: {title}", (*stacks, NVME_OF), DEEP + SHALLOW + LARGE, kind="cost",
                 medium=medium, rounds=1, seconds=0.25, mebibytes=32)


SUITES = {
    "cost-disk": cost_suite("a file on ext4", "disk", NBD_STAGED, ATTACH_STAGED, UBLK_STAGED,
                            LIBRARY_STAGED),
    "cost-device": cost_suite("a block device, with O_DIRECT", "device", ATTACH_STAGED,
                              UBLK_STAGED, LIBRARY_STAGED),
    "cost-tmpfs": cost_suite("a file on tmpfs", "tmpfs", UBLK_ONE_SIDED, LIBRARY_ONE_SIDED),
    "tmpfs": Suite(
        "A file on tmpfs", (LIBRARY_ONE_SIDED, *DEVICES, NVME_OF, *NBDKITS, QEMU_NBD, PERFTEST),
        DEEP + SHALLOW + LARGE,
        (Comparison(LIBRARY_ONE_SIDED, NVME_OF, targets(2.0)),
         Comparison(UBLK_ONE_SIDED, NVME_OF, targets(1.5, 1.0, 1.0)),
         Comparison(UBLK_STAGED, NVME_OF, targets(1.2, 0.6, 1.0)),
         Comparison(NBD_ONE_SIDED, NVME_OF, targets(1.2, 0.5, 0.9)),
         Comparison(NBD_STAGED, NVME_OF, targets(1.0, 0.45, 0.9)),
         *(Comparison(peer, NVME_OF) for peer in (*NBDKITS, QEMU_NBD, PERFTEST)))),
    "disk": Suite(
        "A file on a disk", (NBD_STAGED, NVME_OF, *NBDKITS, QEMU_NBD), DEEP,
        (Comparison(NBD_STAGED, NVME_OF, targets(1.0)),
         *(Comparison(NBD_STAGED, peer, targets(2.0)) for peer in NBDKITS),
         Comparison(NBD_STAGED, QEMU_NBD)), medium="disk"),
    "clients": Suite("Many clients on one server", (SOCKET_STAGED,), DEEP[:1], kind="clients"),
    "counts": Suite("Counts for each request", DEVICES, DEEP, kind="counts"),
    "native": Suite(
        "The TCP link, with fio's nbd engine",
        (TCP_NO_AUTH, TCP_KEY, TCP_STAGED, TCP_ENCRYPTED, *NBDKIT_SOCKETS), DEEP + LARGE,
        (*(Comparison(TCP_NO_AUTH, peer, targets(1.5)) for peer in NBDKIT_SOCKETS),
         Comparison(TCP_KEY, TCP_NO_AUTH, targets(deep=0.98, large=0.98)),
         Comparison(TCP_ENCRYPTED, TCP_KEY, targets(deep=0.7, large=0.7)),
         Comparison(TCP_ENCRYPTED, TCP_STAGED))),
}
