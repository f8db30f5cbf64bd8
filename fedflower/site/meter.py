"""The bytes of this process's TLS connections, as Linux counts them: handshakes, headers and polls included."""

import socket
import ssl
import struct
import threading
from contextlib import suppress
from typing import Any

_ACKNOWLEDGED_AND_RECEIVED = struct.Struct("120xQQ")  # in the kernel's struct tcp_info


class Meter:
    """There can be one in a process. Flower makes the connections itself, and offers no hook for them."""

    def __init__(self) -> None:
        self._open: dict[ssl.SSLSocket, tuple[int, int]] = {}
        self._sent = self._received = 0
        self._lock = threading.RLock()
        meter = self

        class MeteredSocket(ssl.SSLSocket):
            def do_handshake(self, *arguments: Any) -> None:
                with meter._lock:
                    meter._open.setdefault(self, (0, 0))
                super().do_handshake(*arguments)

            def close(self) -> None:
                with meter._lock:
                    if self in meter._open:
                        meter._read(self)
                        del meter._open[self]
                super().close()

        ssl.SSLContext.sslsocket_class = MeteredSocket

    def take(self) -> tuple[int, int]:
        """The bytes sent and received since the last call."""
        with self._lock:
            for connection in list(self._open):
                self._read(connection)
            taken, self._sent, self._received = (self._sent, self._received), 0, 0
        return taken

    def _read(self, connection: ssl.SSLSocket) -> None:
        with suppress(OSError):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ACKNOWLEDGED_AND_RECEIVED.size)
            before, now = self._open[connection], _ACKNOWLEDGED_AND_RECEIVED.unpack(info)
            self._sent, self._received = self._sent + now[0] - before[0], self._received + now[1] - before[1]
            self._open[connection] = now
