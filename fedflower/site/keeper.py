"""Answers a device's messages: it asks the gate, hands what passes to the trainer, and logs what will leave."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from flwr.app import ConfigRecord, Error, MessageType, RecordDict, UserConfig
from flwr.common.constant import ErrorCode
from flwr.supercore.run import Run

import fedflower
from fedflower.base.errors import InputError
from fedflower.client.approved_code import NotApprovedError
from fedflower.client.causes import SEE_LOG, TellableError, cause_of, log
from fedflower.client.state import make_state_folder, state_folder
from fedflower.client.warm import TrainerError, WarmTrainer, idle_seconds
from fedflower.fleet import layout
from fedflower.fleet.policy import Policy, read_policy
from fedflower.protocol.nodes import NodeReport
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.site import gate
from fedflower.site.approval import keep_offers
from fedflower.site.bundle import Bundle, check_app, read_bundle
from fedflower.site.log import ANSWER, END, FAULT, REFUSAL, RUN, SiteLog, described

_REMEMBERED_BUNDLES = 4


class Keeper:
    def __init__(
        self,
        node_config: UserConfig,
        policy_file: Path,
        get_run: Callable[[int], Run],
        get_bundle: Callable[[Run], bytes],
    ) -> None:
        self._node_config, self._policy_file = node_config, policy_file
        self._state = state_folder(node_config)
        make_state_folder(self._state)
        self.log = SiteLog(self._state)
        self.run_id = ""
        """Of the latest message. A run that was refused unread goes by Flower's id."""
        self._run = lru_cache(_REMEMBERED_BUNDLES)(get_run)
        self._get_bundle = get_bundle
        self._bundle = lru_cache(_REMEMBERED_BUNDLES)(self._checked_bundle)
        self._logged: tuple[object, ...] = ()
        self._latest_of: dict[int, str] = {}
        self._trainer: WarmTrainer | None = None

    def answer(self, flower_run: int, kind: str, fetch: Callable[[], RecordDict]) -> RecordDict | Error:
        """The content is fetched only for a run of the installed fedflower."""
        run = self._run(flower_run)
        self.run_id = self._latest_of.get(flower_run, f"flower-{flower_run}")
        try:
            check_app(run)
            bundle = self._bundle(flower_run)
        except TellableError as refusal:
            self._log_run(run, run.override_config)
            return self._refuse(kind, str(refusal))
        content = fetch()
        header = content.config_records.get("config", ConfigRecord())
        if "farewell" in header:
            self.stop()
            self.log.add(END, self.run_id)
            return RecordDict()
        try:
            request = gate.Request.of(kind, content)
            self.run_id, self._latest_of = request.run_id, {flower_run: request.run_id}
            self._log_run(run, request.settings)
            trainer = self._admit(flower_run, kind, content, request, bundle)
        except Exception as error:  # whatever cannot be checked is refused
            return self._refuse(kind, str(error) if isinstance(error, TellableError) else cause_of(error))
        question = header.get("question") if kind == MessageType.EVALUATE else None  # as the trainer reads it
        asked = {"kind": kind, "round": header.get("server-round"), "question": question}
        try:
            reply = trainer.answer(kind, content)
        except (TrainerError, OSError) as error:
            cause = str(error) if isinstance(error, TrainerError) else cause_of(error)
            self.log.add(FAULT, self.run_id, reason=cause)
            return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, cause)
        finally:
            if not idle_seconds(self._node_config):
                self.stop()
        if reason := _reason_in(kind, reply):
            self.log.add(REFUSAL, self.run_id, reason=reason)
        self.log.add(ANSWER, self.run_id, **asked, **described(reply))
        return reply

    def stop(self) -> None:
        if self._trainer:
            self._trainer.stop()

    def _checked_bundle(self, flower_run: int) -> Bundle:
        return read_bundle(self._get_bundle(self._run(flower_run)))

    def _admit(
        self, flower_run: int, kind: str, content: RecordDict, request: gate.Request, bundle: Bundle
    ) -> WarmTrainer:
        policy = self._policy()
        node_config = policy.imposed_on(self._node_config)
        gate.check_request(kind, request, policy, node_config)
        gate.check_records(kind, content, policy, node_config)
        if waiting := gate.unapproved(request, bundle, policy):
            keep_offers(self._state, waiting)
            raise NotApprovedError(spec := next(iter(waiting)), has_changed=spec in policy.plugins)
        pins = {spec: policy.plugins[spec] for spec in plugin_specs(request.config).values() if spec in policy.plugins}
        approved = {"pins": pins, "copies": str(self._policy_file.parent / layout.PLUGINS)}
        self._trainer = WarmTrainer(flower_run, 0, node_config, os.getpid(), approved)
        return self._trainer

    def _policy(self) -> Policy:
        try:
            return read_policy(self._policy_file)
        except InputError as error:
            log(str(error))
            raise TellableError(f"its policy cannot be read, so it allows nothing. {SEE_LOG}") from None

    def _log_run(self, run: Run, settings: UserConfig) -> None:
        if self._logged != (self.run_id, run.run_id, settings):
            self.log.add(RUN, self.run_id, flower_run=run.run_id, app=run.fab_id, settings=settings)
            self._logged = self.run_id, run.run_id, settings

    def _refuse(self, kind: str, reason: str) -> RecordDict | Error:
        reason = reason[:1].upper() + reason[1:] if reason.startswith(("it", "the ")) else reason
        log(f"Refused run {self.run_id}. {reason}")
        self.log.add(REFUSAL, self.run_id, reason=reason)
        if kind != MessageType.QUERY:
            return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"refused: {reason}")
        place, name = str(self._node_config.get("partition-id")), str(self._node_config.get("device-name", ""))
        report = NodeReport(
            version=fedflower.__version__,
            partition_id=int(place) if place.isdecimal() else None,
            name=name,
            problem=reason,
        )
        return RecordDict({"config": ConfigRecord({"report": report.model_dump_json()})})


def _reason_in(kind: str, reply: RecordDict) -> str:
    """Why the trainer has declined or failed, if it has."""
    if kind == MessageType.QUERY:
        return NodeReport.model_validate_json(str(reply["config"]["report"])).problem
    return str(reply["failure"]["reason"]) if "failure" in reply else ""
