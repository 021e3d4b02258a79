"""A VMM and a guest's driver in one, for vhost-user-blk. It can get anything wrong on purpose."""

import mmap
import os
import socket
from struct import pack, pack_into, unpack, unpack_from

from labkit import wait_for

from .programs import Client

(GET_FEATURES, SET_FEATURES, _, _, SET_MEM_TABLE, SET_LOG_BASE, _, SET_VRING_NUM, SET_VRING_ADDR,
 SET_VRING_BASE, GET_VRING_BASE, SET_VRING_KICK, SET_VRING_CALL, SET_VRING_ERR, _,
 SET_PROTOCOL_FEATURES, _, SET_VRING_ENABLE) = range(1, 19)
SET_BACKEND_REQ_FD, GET_CONFIG, GET_INFLIGHT_FD, SET_INFLIGHT_FD = 21, 24, 31, 32
ADD_MEM_REG, REM_MEM_REG = 37, 38
READ, WRITE, FLUSH, GET_ID, DISCARD, WRITE_ZEROES = 0, 1, 4, 8, 11, 13
OK, IO_ERROR, UNSUPPORTED = range(3)
NEXT, WRITABLE, INDIRECT = 1, 2, 4
READ_ONLY, CAN_FLUSH, LOG_ALL, EVENT_INDEX = 1 << 5, 1 << 9, 1 << 26, 1 << 29

MEMORY_BYTES, RING_SIZE = 64 << 20, 64
VMM_ADDRESS = 1 << 40
DESCRIPTORS, AVAILABLE, USED, BUFFERS = 0, 4096, 8192, 16384


def message(kind, payload=b"", flags=1):
    return pack("=III", kind, flags, len(payload)) + payload


def descriptor(address, length, flags=0, following=0):
    return pack("<QIHH", address, length, flags, following)


def vhost_client(node, *targets, **options):
    """Not started. Give a successor the same `vhost_user` and `state_dir`."""
    options.setdefault("vhost_user", f"{node.tmpfs}/{node.unique('vm')}.sock")
    return Client(node, *targets, socket=None, **options)


class Vmm:
    """One queue. Its memory and its in-flight area outlast a connection, as qemu's do."""

    def __init__(self, client, without=0):
        self.path, self.without = client.options["vhost_user"], without
        self.memory_fd = os.memfd_create("guest")
        os.ftruncate(self.memory_fd, MEMORY_BYTES)
        self.memory = mmap.mmap(self.memory_fd, MEMORY_BYTES)
        self.kick, self.call, self.error = (os.eventfd(0, os.EFD_NONBLOCK) for _ in range(3))
        self.inflight = self.socket = None
        self.next_buffer, self.next_descriptor, self.available_count = BUFFERS, 0, 0
        client.node.defer(self.close)

    def close(self):
        self.hang_up()
        self.memory.close()
        for fd in self.memory_fd, self.kick, self.call, self.error:
            os.close(fd)

    def hang_up(self):
        if self.socket:
            self.socket.close()

    def connect(self):
        self.hang_up()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(self.path)
        return self

    def send(self, kind, payload=b"", fds=(), flags=1):
        socket.send_fds(self.socket, [message(kind, payload, flags)], fds)

    def reply(self, kind):
        header, self.received_fds, _, _ = socket.recv_fds(self.socket, 12, 1)
        assert header, "the client hung up"
        assert unpack("=II", header[:8]) == (kind, 5)
        return self.socket.recv(unpack_from("=I", header, 8)[0])

    def ask(self, kind, payload=b"", fds=()):
        self.send(kind, payload, fds)
        return self.reply(kind)

    def tell(self, kind, payload=b"", fds=()):
        self.send(kind, payload, fds, flags=9)
        assert self.reply(kind) == bytes(8)

    def set_up(self):
        """All that qemu does before its guest runs."""
        self.connect()
        self.features = unpack("=Q", self.ask(GET_FEATURES))[0] & ~LOG_ALL & ~self.without
        self.send(SET_PROTOCOL_FEATURES, pack("=Q", 0x922b))
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.tell(SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        self.tell(SET_FEATURES, pack("=Q", self.features))
        if not self.inflight:
            self.inflight = (self.ask(GET_INFLIGHT_FD, pack("=QQHH4x", 0, 0, 1, RING_SIZE)),
                             self.received_fds)
        self.tell(SET_INFLIGHT_FD, *self.inflight)
        # In two regions, so that a buffer can span them.
        self.tell(SET_MEM_TABLE, pack("=Q", 2) + self.region(0) + self.region(1),
                  [self.memory_fd] * 2)
        return self

    @staticmethod
    def region(number):
        start = number * MEMORY_BYTES // 2
        return pack("=4Q", start, MEMORY_BYTES // 2, VMM_ADDRESS + start, start)

    def set_addresses(self, is_logged=False):
        self.tell(SET_VRING_ADDR, pack("=II4Q", 0, is_logged, VMM_ADDRESS + DESCRIPTORS,
                                       VMM_ADDRESS + USED, VMM_ADDRESS + AVAILABLE, USED))

    def start_queue(self):
        self.tell(SET_VRING_NUM, pack("=II", 0, RING_SIZE))
        self.tell(SET_VRING_BASE, pack("=II", 0, self.used_count))
        self.set_addresses()
        for kind, fd in ((SET_VRING_CALL, self.call), (SET_VRING_ERR, self.error),
                         (SET_VRING_KICK, self.kick)):
            self.tell(kind, bytes(8), [fd])
        self.tell(SET_VRING_ENABLE, pack("=II", 0, 1))
        return self

    def start(self):
        return self.set_up().start_queue()

    def stop_queue(self):
        return unpack("=II", self.ask(GET_VRING_BASE, bytes(8)))[1]

    def start_logging(self):
        """Returns a function that gives the numbers of the dirty pages."""
        size, fd = MEMORY_BYTES // 4096 // 8, os.memfd_create("log")
        os.ftruncate(fd, size)
        self.ask(SET_LOG_BASE, pack("=QQ", size, 0), [fd])
        log = mmap.mmap(fd, size)
        os.close(fd)
        self.tell(SET_FEATURES, pack("=Q", self.features | LOG_ALL))
        self.set_addresses(is_logged=True)
        return lambda: {page for page in range(8 * size) if log[page // 8] >> page % 8 & 1}

    def config(self):
        return self.ask(GET_CONFIG, pack("=III60x", 0, 60, 0))[12:]

    @property
    def capacity(self):
        return unpack_from("<Q", self.config())[0] * 512

    # The guest's driver.

    def place(self, data):
        address = self.next_buffer
        self.memory[address:address + len(data)] = data
        self.next_buffer += -(-len(data) // 4096) * 4096
        return address

    def offer(self, *descriptors, head=None):
        """Puts raw descriptors at the next places of the table, and kicks."""
        first = self.next_descriptor
        self.next_descriptor += len(descriptors)
        self.memory[16 * first:16 * self.next_descriptor] = b"".join(descriptors)
        pack_into("<H", self.memory, AVAILABLE + 4 + 2 * (self.available_count % RING_SIZE),
                  first if head is None else head)
        self.publish(self.available_count + 1)

    def publish(self, count):
        self.available_count = count
        pack_into("<H", self.memory, AVAILABLE + 2, count)
        os.eventfd_write(self.kick, 1)

    def submit(self, kind, offset=0, data=b"", room=0, pieces=1):
        """Returns a function that waits, and then gives the status and what was read."""
        request = self.place(pack("<IIQ", kind, 0, offset // 512) + data)
        answer = self.place(b"\xee" * (room + 1))
        buffers = [(address + size * i // pieces,
                    size * (i + 1) // pieces - size * i // pieces, flag)
                   for address, size, flag in ((request, 16 + len(data), 0),
                                               (answer, room + 1, WRITABLE)) for i in range(pieces)]
        table = b"".join(descriptor(address, size, flag | NEXT * (i + 1 < len(buffers)), i + 1)
                         for i, (address, size, flag) in enumerate(buffers))
        head, self.last_answer = self.next_descriptor, answer
        self.offer(descriptor(self.place(table), len(table), INDIRECT))

        def result():
            wait_for(lambda: head in self.used_heads, "a completion")
            return self.memory[answer + room], self.memory[answer:answer + room]
        return result

    @property
    def used_count(self):
        return unpack_from("<H", self.memory, USED + 2)[0]

    @property
    def used_heads(self):
        return [unpack_from("<I", self.memory, USED + 4 + 8 * i)[0] for i in range(self.used_count)]

    def status_of(self, *arguments, **options):
        return self.submit(*arguments, **options)()[0]

    def write(self, offset, data, **options):
        assert self.status_of(WRITE, offset, data, **options) == OK

    def read(self, offset, length, **options):
        status, data = self.submit(READ, offset, room=length, **options)()
        assert status == OK
        return data
