"""The operator's calls to a fleet's SuperLink. `flwr supernode list` shows neither names nor keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

import httpx
from flwr.proto.control_pb2 import ListNodesRequest, ListRunsRequest, RegisterNodeRequest, UnregisterNodeRequest
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext

from fedflower.base.errors import RunError
from fedflower.fleet import layout
from fedflower.fleet.stored import StoredFleet


class FailedRun(NamedTuple):
    ended: datetime
    error: str


class _Credential:
    def __init__(self, fleet: StoredFleet) -> None:
        self._headers = {"authorization": f"Bearer {token}"} if (token := fleet.token()) else {}

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers.update(self._headers)
        return call_next(context)


class Control:
    def __init__(self, client: ControlHttpClient) -> None:
        self._client = client

    def nodes(self) -> list[NodeInfo]:
        """Those whose keys work."""
        return [node for node in self._client.ListNodes(ListNodesRequest()).nodes_info if node.status != "unregistered"]

    def register(self, name: str, public_key: bytes) -> None:
        self._client.RegisterNode(RegisterNodeRequest(public_key=public_key, name=name))

    def unregister(self, node_id: int) -> None:
        self._client.UnregisterNode(UnregisterNodeRequest(node_id=node_id))

    def failed_runs(self) -> list[FailedRun]:
        """Newest first."""
        runs = self._client.ListRuns(ListRunsRequest()).run_dict.values()
        failed = (run for run in runs if run.status.sub_status == "failed" and run.finished_at)
        return sorted(
            (FailedRun(datetime.fromisoformat(run.finished_at), run.status.details) for run in failed), reverse=True
        )

    def run_folders(self) -> set[str]:
        """The folders that runs were told to write, as paths on the server."""
        runs = self._client.ListRuns(ListRunsRequest()).run_dict.values()
        given = (run.override_config.get(key) for run in runs for key in ("output-dir", "resume"))
        return {value.string for value in given if value and value.string}


@contextmanager
def connect(fleet: StoredFleet) -> Iterator[Control]:
    address, certificate = fleet.superlink_address(), fleet.ca_certificate().encode()
    try:
        with ControlHttpClient.from_server_address(
            address, False, certificate, interceptors=[_Credential(fleet)]
        ) as client:
            yield Control(client)
    except httpx.HTTPStatusError as error:
        raise RunError(f"The SuperLink at {address} refused: {error.response.text:.300}") from None
    except httpx.HTTPError as error:
        raise RunError(
            f"Cannot reach the SuperLink at {address}: {error}. Work on the server, or open the tunnel that "
            f"{fleet.folder / layout.OPERATOR / layout.FLOWER_CONFIG} names."
        ) from None
