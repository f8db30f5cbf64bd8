"""Answer a message in this process."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, MessageType, RecordDict, UserConfig

if TYPE_CHECKING:
    from fedflower.client.handlers import Client


def answer(kind: str, content: RecordDict, node_config: UserConfig, stays_warm: bool = False) -> RecordDict:
    if kind == MessageType.TRAIN:
        return _client(node_config).train(content)
    if kind == MessageType.EVALUATE and "question" in content["config"]:
        return _client(node_config).answer_question(content)
    if kind == MessageType.EVALUATE:
        return _client(node_config).evaluate(content)
    if "resident" in content:
        return _client(node_config).keep_models(content)
    if "classify" in content["config"]:
        return _client(node_config).classify(content)
    if "job" in content["config"]:
        return _client(node_config).try_cohorts(content)

    from fedflower.client.node import describe
    from fedflower.protocol.nodes import NodeQuery

    report = describe(node_config, NodeQuery.model_validate_json(str(content["config"]["query"])))
    if stays_warm:
        _client(node_config)  # its imports then fall before the first round's deadline starts
        report.stays_warm = True
    return RecordDict({"config": ConfigRecord({"report": report.model_dump_json()})})


def _client(node_config: UserConfig) -> "Client":
    # A Ray worker serves many simulated nodes, whose ids play no part in training.
    return _client_with(tuple((key, value) for key, value in node_config.items() if key != "partition-id"))


@lru_cache(maxsize=1)
def _client_with(node_config: tuple[tuple[str, Any], ...]) -> "Client":
    from fedflower.client.handlers import Client

    return Client(dict(node_config))
