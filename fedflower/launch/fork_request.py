"""What Ray starts in place of a worker. It has the fork server carry out its command, and lives as long as that does.

It imports next to nothing, since that is its point. Usage: python fork_request.py WORKER_SCRIPT ARGUMENT...
"""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "FEDFLOWER_FORK_SOCKET"


def request_fork(command: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(os.environ[SOCKET_VARIABLE])
        except OSError:  # the fork server has died, and the slow way still works
            os.execv(sys.executable, [sys.executable, *command])
        socket.send_fds(server, [b"\n"], [1, 2])
        server.sendall(json.dumps({"command": command, "environment": dict(os.environ)}).encode() + b"\n")
        server.recv(1)


if __name__ == "__main__":
    # `--language` is for the script that this one stands in for.
    request_fork([argument for argument in sys.argv[1:] if not argument.startswith("--language=")])
