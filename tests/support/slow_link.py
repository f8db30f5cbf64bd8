"""A relay on loopback whose upload speed a test can lower."""

import socket
import threading
import time
from contextlib import suppress

LOOPBACK = "127.0.0.1"


class SlowLink:
    def __init__(self, target_port):
        self.bytes_per_second = float("inf")
        self.uploaded = 0
        self._target = LOOPBACK, target_port
        self._turn = threading.Lock()  # all connections share the one link
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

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
            while data := source.recv(4096 if is_upload else 65536):
                if is_upload:
                    with self._turn:
                        time.sleep(len(data) / self.bytes_per_second)
                        self.uploaded += len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
