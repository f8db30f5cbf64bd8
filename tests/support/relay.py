"""A TCP relay on loopback that counts its bytes, and whose speed a test can lower."""

import socket
import threading
import time
from contextlib import suppress

LOOPBACK = "127.0.0.1"


class Throttle:
    """One direction of a link, which all its connections share."""

    def __init__(self):
        self.bytes_per_second, self._free_at, self._turn = float("inf"), 0.0, threading.Lock()

    def wait_for(self, size):
        with self._turn:
            # The slack makes up for sleeps that overran.
            self._free_at = max(self._free_at, time.monotonic() - 0.02) + size / self.bytes_per_second
            passes_at = self._free_at
        time.sleep(max(0.0, passes_at - time.monotonic()))


class Relay:
    def __init__(self, target_port):
        self.up, self.down = Throttle(), Throttle()
        self._passed = []
        self._target = LOOPBACK, target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def counted(self, start=0.0, end=float("inf")):
        """The bytes uploaded and downloaded between two times."""
        passed = [(is_upload, size) for moment, is_upload, size in self._passed.copy() if start <= moment <= end]
        return [sum(size for is_upload, size in passed if is_upload == direction) for direction in (True, False)]

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=self._listener.accept()[:1], daemon=True).start()

    def _connect(self, device):
        with suppress(OSError), device, socket.create_connection(self._target) as server:
            threading.Thread(target=self._relay, args=(server, device, False), daemon=True).start()
            self._relay(device, server, True)

    def _relay(self, source, sink, is_upload):
        with suppress(OSError):
            while data := source.recv(4096 if is_upload and self.up.bytes_per_second < 1e6 else 16384):
                (self.up if is_upload else self.down).wait_for(len(data))
                self._passed.append((time.time(), is_upload, len(data)))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
