"""One `recommend` from start to end, in a folder from which it can go on."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import tomli_w

from fedflower.audit.findings import AUDIT_FILE
from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted
from fedflower.config import DEVICE_DATA, OPERATIONAL_KEYS, Config
from fedflower.report import write_report
from fedflower.report.answer_page import PAGE_FILE, answer_page
from fedflower.report.recommendation import (
    QUESTION_FILE,
    RECOMMENDATION_FILE,
    RUNS_FOLDER,
    SEARCH_FOLDER,
    Recommendation,
    Trial,
)
from fedflower.runs.atomic import json_bytes, write_json
from fedflower.runs.folder import locked
from fedflower.runs.outputs import write_outputs
from fedflower.runs.plugin_hashes import plugin_hashes
from fedflower.runs.reader import STUDY_FILE, read_json
from fedflower.strategies import FedAvg
from fedflower.studies.recommend.answer import Answer, plan_of
from fedflower.studies.recommend.auditing import audit_json, audit_with
from fedflower.studies.recommend.choosing import Choice, Chooser
from fedflower.studies.recommend.confirming import Confirmation
from fedflower.studies.recommend.devices import Devices
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Question
from fedflower.studies.recommend.theory import theory_sentences
from fedflower.studies.recommend.trials import Result

_BEST_FILE = "best.toml"


def recommend(question: Question, host: Host, dry_run: bool = False) -> Recommendation | None:
    folder, identity = host.folder, _identity(question)
    _check_folder(folder, identity)
    try:
        try:
            chooser = Chooser(question, host)
        finally:
            # Even the forecast needs the devices' answers, which are kept.
            if (folder / SEARCH_FOLDER).exists() and not (folder / QUESTION_FILE).exists():
                write_json(folder / QUESTION_FILE, identity, indent=2)
        _check_folder(folder, identity := identity | _identity_of_the_sites(chooser))
        _announce(chooser)
        if dry_run:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            write_json(folder / QUESTION_FILE, identity, indent=2)
            return _answer(question, host, chooser)
    except (KeyboardInterrupt, RunError) as error:
        error.add_note("The same command goes on from here.")
        raise


def _answer(question: Question, host: Host, chooser: Chooser) -> Recommendation:
    choice, folder = chooser.choose(), host.folder
    confirmation = Confirmation(question, host, choice)
    finalists = confirmation.finalists()
    best = finalists[0]
    pooled, comparisons = confirmation.pooled(best), confirmation.comparisons(best)
    answer = Answer(question, finalists, pooled, comparisons, audit_with(choice.backbone or best.family), chooser.notes)

    parts = {"Pooled": pooled, **dict(zip(("Recommended", "Runner-up"), finalists, strict=False))}
    names = {result.run.path.name: part for part, each in parts.items() if each for result in each.results}
    study = {"title": "The runs behind the recommendation", "runs": list(names), "failures": {}, "names": names}
    write_json(folder / RUNS_FOLDER / STUDY_FILE, study, indent=2)
    confirming = {result.run.path: result for each in parts.values() if each for result in each.results}
    stages = {
        "search": [full or early for early, full in choice.tried],
        "baselines": confirmation.further_trials,
        "confirmation": list(confirming.values()),
    }
    recommendation = Recommendation(
        pays=answer.pays,
        metric=answer.metric,
        best=answer.outcome(best),
        baselines=answer.baselines(),
        finalists=list(map(answer.outcome, finalists)),
        sites=answer.sites,
        mean_of_sites=answer.mean,
        trials=_trials(choice),
        images_trained={name: int(sum(each.total("images_trained") for each in runs)) for name, runs in stages.items()},
        answer=answer.sentences(),
        theory=theory_sentences([early for early, _ in choice.tried]),
        trained_model=host.folder_on_the_server(best.results[0].run),
        command=_deploy_command(question, best.family.experiment.inputs.site_names, folder / _BEST_FILE),
        alone_command=_alone_command(best.candidate.config, folder / _BEST_FILE),
    )
    files = {
        _BEST_FILE: tomli_w.dumps(plan_of(best.candidate)).encode(),
        RECOMMENDATION_FILE: json_bytes(recommendation.model_dump(), indent=2),
        AUDIT_FILE: audit_json(answer.audit),
        PAGE_FILE: answer_page(
            recommendation, answer.audit, (choice.backbone or best.family).experiment.inputs.dataset
        ),
    }
    if isinstance(host, Devices) and (links := host.measured_links()):
        files["links.csv"] = links
    write_outputs(folder, files)
    write_report([folder / RUNS_FOLDER])
    return recommendation


def _identity(question: Question) -> dict[str, Any]:
    """All that decides the answer, as far as the command line tells."""
    return {
        **{key: value for key, value in question.given.items() if key not in OPERATIONAL_KEYS},
        "the keys that are fixed": sorted(set(question.given) - OPERATIONAL_KEYS),
        "the code of plug-ins": plugin_hashes(question.config()),
        **{f"--{name}": getattr(question, name) for name in ("hours", "passes", "seeds", "trials", "superlink")},
    }


def _identity_of_the_sites(chooser: Chooser) -> dict[str, Any]:
    inputs = chooser.first.experiment.inputs
    links = inputs.links() if inputs.config.links else None
    models = [family.config.model for family, _ in chooser.heads]
    return {**chooser.host.identity(inputs), "the link speeds": links and links.to_json(), "the backbones": models}


def _check_folder(folder: Path, identity: dict[str, Any]) -> None:
    if not (folder / QUESTION_FILE).is_file():
        if folder.is_file() or any(folder.glob("[!.]*")):
            raise InputError(f"{folder} is not empty, and holds no recommendation. Choose a new or an empty folder.")
        return
    before, now = read_json(folder / QUESTION_FILE), json.loads(json.dumps(identity))
    if "--superlink" not in before:
        raise InputError(f"{folder} holds the answer of an earlier release. Nothing was changed. Choose another --out.")
    if changed := [name for name in now if name in before and before[name] != now[name]]:
        raise InputError(
            f"{folder} answers another question: it differs in {', '.join(changed)}. Nothing was changed. "
            "Choose another --out."
        )


def _announce(chooser: Chooser) -> None:
    family, say = chooser.first, chooser.host.say
    if (sites := family.config.num_clients) < 2:
        raise InputError("There is only one site, and so nobody to federate with. Train it with `fedflower run`.")
    say(f"{counted(sites, 'site')} with {family.images:,} training images.")
    dataset = family.experiment.inputs.dataset
    for note in (*(dataset.notes if dataset else ()), *family.experiment.notes, *chooser.notes):
        say(f"Note: {note}")
    say(chooser.forecast())


def _trials(choice: Choice) -> list[Trial]:
    def trial(early: Result, full: Result | None) -> Trial:
        candidate, last = early.candidate, full or early
        remarks = ["diverged"] if last.score is None else ["stopped early"] * (last.rounds < candidate.rounds)
        return Trial(
            name=candidate.name,
            settings=dict(candidate.changes)
            or {"model": candidate.config.model, "strategy": candidate.config.strategy},
            rounds=candidate.rounds,
            rounds_run=min(last.rounds, len(last.run.metrics)),
            early_score=None if early is full else early.score and abs(early.score),
            validation_score=full.score and abs(full.score) if full else None,
            simulated_seconds=candidate.seconds,
            bytes_total=last.cost[1],
            remark=", ".join(remarks + ["held to the hours"] * candidate.is_cut_by_time),
        )

    return [trial(*pair) for pair in choice.tried]


def _deploy_command(question: Question, names: list[str], best_file: Path) -> str:
    """The links table lies here, and the run will not. Sites whose names suit a device keep them."""
    settings = ["links="] * bool(question.config().links)
    if not question.superlink:
        settings.insert(0, f"dataset={DEVICE_DATA}")
        if all(re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII) for name in names):
            settings.append(f"devices={','.join(names)}")
    return _run_command(best_file, settings, "--superlink", question.superlink or "fleet")


def _alone_command(plan: Config, best_file: Path) -> str:
    settings = ["dataset=FOLDER", "num-clients=1", "partition=iid"]
    settings += [f"{key}=" for key in ("devices", "links") if getattr(plan, key)]
    settings += ["blind-server=off"] * (plan.blind_server == "on")
    settings += [] if plan.is_ridge else [f"strategy={FedAvg.name}", "compression=none", "aggregator=mean"]
    return _run_command(best_file, settings)


def _run_command(best_file: Path, settings: list[str], *options: str) -> str:
    changes = [part for setting in settings for part in ("--set", setting)]
    return shlex.join(["fedflower", "run", str(best_file), *options, *changes])
