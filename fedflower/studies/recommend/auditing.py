"""One `audit`, by itself or as a part of `recommend`."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedflower.audit.findings import AUDIT_FILE, Audit
from fedflower.base.errors import InputError
from fedflower.protocol.survey import Examine
from fedflower.report.answer_page import PAGE_FILE, audit_page
from fedflower.report.recommendation import QUESTION_FILE
from fedflower.runs.atomic import json_bytes
from fedflower.runs.outputs import write_outputs
from fedflower.strategies import FedAvg
from fedflower.studies.recommend.backbones import BACKBONE_SIZE, backbones_for
from fedflower.studies.recommend.choosing import are_too_small
from fedflower.studies.recommend.family import WITHOUT_FEDERATING, Family
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Question

_DEALING_KEYS = {"partition", "num-clients", "dirichlet-alpha", "samples-per-client"}


def audit(question: Question, folder: Path, host_in: Callable[[Path], Host]) -> Audit:
    """It keeps nothing for a later audit, since the images will have been mended by then."""
    if folder.is_file() or (folder / QUESTION_FILE).exists() or (folder / "run.json").exists():
        raise InputError(f"{folder} holds something else than an audit. Choose another --out.")
    with tempfile.TemporaryDirectory(prefix="fedflower-") as scratch, host_in(Path(scratch)) as host:
        family = _family(question, host)
        found = audit_with(family)
    page = audit_page(found, family.experiment.inputs.dataset)
    write_outputs(folder, {AUDIT_FILE: audit_json(found), PAGE_FILE: page})
    return found


def audit_with(family: Family) -> Audit:
    """A family with a ridge head checks the labels by its backbone."""
    changes = {**WITHOUT_FEDERATING, "local-rule": "plain"}
    changes |= {} if family.config.is_ridge else {"strategy": FedAvg.name, "head-start": "random"}
    family.host.make_room_for(family.experiment)
    return family.host.survey(family.config.replace(**changes), Examine(), Audit, "Each site examines its images")


def audit_json(found: Audit) -> bytes:
    return json_bytes(found.model_dump(), indent=2)


def _family(question: Question, host: Host) -> Family:
    models, question = () if are_too_small(question, host) else backbones_for(question), question.sites_only()
    first = host.inputs(question.config({"input-size": BACKBONE_SIZE} if models else {})).config
    if not (question.superlink or first.partition == "natural" or question.given.keys() & _DEALING_KEYS):
        # Sites that nobody has asked for would only seem to share pictures.
        question = replace(question, given={**question.given, "partition": "iid", "num-clients": 1})
    for model in models:
        try:
            return Family.of(question, host, {"model": model, "strategy": "ridge"})
        except InputError as refusal:
            if "model" in question.given:
                raise
            host.say(f"Note: {refusal}")
    return Family.of(question, host, {})
