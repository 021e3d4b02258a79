"""A relay on loopback, between a client and a native server, that records and can flip a bit."""

import socket
import threading
from contextlib import suppress

TO_SERVER, TO_CLIENT = "to the server", "to the client"


class Wiretap:
    def __init__(self, server):
        self.streams = {TO_SERVER: [], TO_CLIENT: []}  # the bytes of each connection, in order
        self._flip = None
        self._lock = threading.Lock()
        self._server = (server.node.address, server.port)
        self._listener = socket.create_server((server.node.address, 0))
        self._sockets = [self._listener]
        self._threads = []
        self.address = "tcp://{}:{}".format(*self._listener.getsockname())
        self._start(self._accept)
        server.node.defer(self._close)

    def has_seen(self, data, direction):
        return any(data in stream for stream in self.streams[direction])

    def flip_a_bit(self, direction, connection, distance):
        """Damages the byte that comes this far ahead in a connection, counted from 0."""
        with self._lock:
            stream = self.streams[direction][connection]
            self._flip = (stream, len(stream) + distance)

    def _start(self, function, *arguments):
        self._threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._server)
                self._sockets += [client, server]
                for direction, source, sink in (TO_SERVER, client, server), (TO_CLIENT, server,
                                                                             client):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.streams[direction].append(bytearray())
                    self._start(self._carry, source, sink, self.streams[direction][-1])

    def _carry(self, source, sink, stream):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(self._record(stream, data))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _record(self, stream, data):
        with self._lock:
            stream += data
            if self._flip and self._flip[0] is stream and self._flip[1] < len(stream):
                stream[self._flip[1]] ^= 1
                self._flip = None
            return stream[-len(data):]

    def _close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in self._sockets:
            each.close()
