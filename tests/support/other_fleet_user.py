"""As the user `nobody`, knock on each door of a test's own fleet, and print how each answers.

Usage: python other_fleet_user.py CA_CERTIFICATE SUPERLINK_PORT TRAINERS_SOCKET
"""

import json
import os
import socket
import ssl
import sys
from http.client import HTTPSConnection
from importlib import import_module

NOBODY = 65534
ROUTES = (
    "/v1/control/start-run",
    "/v1/control/register-node",
    "/v1/control/list-runs",
    "/v1/runtime/acquire-task",
    "/v1/runtime/pull-task-input",
    "/v1/runtime/push-messages",
    "/v1/fleet/pull-messages",
)


def status_of(context, port, route):
    connection = HTTPSConnection("127.0.0.1", port, context=context, timeout=60)
    connection.request("POST", route, b"", {"content-type": "application/protobuf", "authorization": "Bearer guess"})
    return connection.getresponse().status


if __name__ == "__main__":
    certificate, port, trainer = sys.argv[1:]
    context = ssl.create_default_context(cafile=certificate)  # it is public
    import_module("encodings.idna")  # `nobody` may be unable to read Python's files
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    answers = {route: status_of(context, int(port), route) for route in ROUTES}
    with socket.socket(socket.AF_UNIX) as connection:
        print(json.dumps(answers | {"trainer": connection.connect_ex(trainer)}))
