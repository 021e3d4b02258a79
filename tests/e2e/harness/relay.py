"""A TCP relay on loopback: a network path that a native test can cut, or make silent."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Leads from `target` to a server. `carried` counts the bytes that have passed."""

    def __init__(self, server):
        self.carried = 0
        self._server = (server.node.address, server.port)
        self._listener = socket.create_server((server.node.address, 0))
        self.target = "tcp://%s:%d" % self._listener.getsockname()
        self._sockets = []
        self._pumps = []
        self._lock = threading.Lock()
        self._is_cut = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()
        server.node.defer(self._close)

    def cut(self):
        """Ends its connections, and each new one."""
        with self._lock:
            self._is_cut = True
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """Holds back all that is sent, hang-ups too."""
        self._flowing.clear()

    def mend(self):
        """Delivers what it held back, however late that is."""
        self._is_cut = False
        self._flowing.set()

    def mend_and_drain(self):
        """Also waits until the connections that it had have ended on both sides."""
        pumps = list(self._pumps)
        self.mend()
        for pump in pumps:
            pump.join()

    def pass_on(self, sender, data):
        """For subclasses. Connection N's client is sender 2N, and its server 2N + 1."""
        return data

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._flowing.wait()
                with self._lock:
                    self._join(near)

    def _join(self, near):
        far = socket.socket()
        if self._is_cut or far.connect_ex(self._server) != 0:
            near.close()
            far.close()
            return
        self._sockets += [near, far]
        for source, sink in (near, far), (far, near):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pump = threading.Thread(target=self._pump, args=(source, sink), daemon=True)
            pump.start()
            self._pumps.append(pump)

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self._flowing.wait()
                sink.sendall(self.pass_on(self._sockets.index(source), data))
                self.carried += len(data)
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def _close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        self._flowing.set()
        for pump in self._pumps:
            pump.join()
        for each in [self._listener, *self._sockets]:
            each.close()
