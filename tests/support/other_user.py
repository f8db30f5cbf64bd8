"""Ask the ports of a test's own simulation for their status, as the user `nobody`, and print how each answers.

Usage: python other_user.py PORT...   A token for Ray, if any, comes on standard input.
"""

import json
import os
import sys
from http.client import HTTPConnection, HTTPException
from importlib import import_module

import grpc

NOBODY = 65534
# One question each for Ray's servers: the control store, the node manager, a worker and the object manager.
METHODS = (
    "/ray.rpc.JobInfoGcsService/GetAllJobInfo",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.CoreWorkerService/NumPendingTasks",
    "/ray.rpc.ObjectManagerService/FreeObjects",  # of no objects
)


def answer_of(port, token):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for method in METHODS:
            try:
                channel.unary_unary(method)(b"", timeout=60, metadata=list(headers.items()))
                return "served"
            except grpc.RpcError as error:
                if (code := error.code()) == grpc.StatusCode.UNAUTHENTICATED:
                    return "refused"
                if code != grpc.StatusCode.UNIMPLEMENTED:
                    break
    try:
        (connection := HTTPConnection("127.0.0.1", port, timeout=60)).request("GET", "/", headers=headers)
        return "refused" if connection.getresponse().status in (401, 403) else "served"
    except (OSError, HTTPException):
        return f"unknown ({code.name})"


if __name__ == "__main__":
    token = sys.stdin.read()
    for module in ("encodings.idna", "grpc._channel"):  # `nobody` may be unable to read Python's files
        import_module(module)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    print(json.dumps({port: answer_of(int(port), token) for port in sys.argv[1:]}))
