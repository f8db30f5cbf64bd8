"""One `recommend` from start to end, in a folder from which it can go on."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import tomli_w

from fedflower.base.errors import InputError, RunError
from fedflower.base.machine import in_time
from fedflower.base.text import counted, printable
from fedflower.experiment import planning
from fedflower.experiment.inputs import Inputs
from fedflower.launch.session import Session
from fedflower.report import write_report
from fedflower.report.recommendation import PARTS, QUESTION_FILE, RECOMMENDATION_FILE, Outcome, Recommendation, Trial
from fedflower.runs.atomic import json_bytes, write_json
from fedflower.runs.folder import LOG_FILE, locked
from fedflower.runs.outputs import write_outputs
from fedflower.runs.reader import STUDY_FILE, read_json
from fedflower.strategies import Alone, Pooled
from fedflower.studies.recommend.answer import Answer, Confirmed, plan_of
from fedflower.studies.recommend.question import Candidate, Question
from fedflower.studies.recommend.search import EXTENDED, FINALISTS, Search, best_of, rounded, starting_point
from fedflower.studies.recommend.trials import Result, Trials, has_diverged

_SECONDS_PER_RUN, _SECONDS_TO_START = 1.0, 20.0
_BASELINE_RATES = (1.0, 1 / 3, 3.0)


def recommend(
    question: Question, folder: Path, nodes: int | None = None, dry_run: bool = False
) -> Recommendation | None:
    _check_folder(question, folder)
    placement = _announce(question, folder)
    if dry_run:
        return None
    with Session(placement, question.config.threads, nodes, folder / LOG_FILE) as session:
        try:
            return recommend_in(session, question, folder)
        except (KeyboardInterrupt, RunError) as error:
            error.add_note("The same command goes on from here.")
            raise


def recommend_in(session: Session, question: Question, folder: Path, quiet: bool = False) -> Recommendation:
    say = (lambda text: None) if quiet else _say
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        write_json(folder / QUESTION_FILE, question.identity(), indent=2)
        trials = Trials(session, folder, quiet)
        search = Search(question, trials, say)
        finalists = [result.candidate for result in search.finalists()]
        named = {f"finalist-{place}": candidate for place, candidate in enumerate(finalists, start=1)}
        tuning = [_baseline_trials(question, trials, kind, finalists[0], say) for kind in (Alone, Pooled)]
        named |= {each[0].candidate.config.strategy: _best_or_gentlest(each).candidate for each in tuning}
        confirmed = {name: _confirm(question, trials, name, candidate, say) for name, candidate in named.items()}
        answer = _answer(question, confirmed, search)
        _name_the_runs(folder, confirmed, answer)

        best_file = folder / "best.toml"
        searched = [*(search.full.get(each.candidate.name, each) for each in search.early.values())]
        confirming = [result for each in confirmed.values() for result in each.results]
        recommendation = Recommendation(
            metric=answer.metric.removeprefix("test_"),
            best=answer.best.outcome(answer.metric),
            baselines={
                "majority": Outcome(name="Always the commonest class", score=answer.majority),
                Alone.name: answer.alone.outcome(answer.metric),
                Pooled.name: answer.pooled.outcome(answer.metric),
            },
            finalists=[each.outcome(answer.metric) for each in (answer.best, answer.runner_up) if each],
            sites=answer.sites,
            trials=[_trial(early, search.full.get(early.candidate.name)) for early in search.early.values()],
            images_trained={
                stage: int(sum(result.total("images_trained") for result in results))
                for stage, results in {
                    "search": searched,
                    "baselines' search": tuning[0] + tuning[1],
                    "confirmation": confirming,
                }.items()
            },
            federating_pays=answer.pays,
            answer=answer.sentences(),
            command=_deploy_command(question, best_file),
        )
        files = {
            best_file.name: tomli_w.dumps(plan_of(answer.best.candidate)).encode(),
            RECOMMENDATION_FILE: json_bytes(recommendation.model_dump(), indent=2),
        }
        write_outputs(folder, files, (RECOMMENDATION_FILE, b'"federating_pays"'))
        write_report([folder])
    return recommendation


def _check_folder(question: Question, folder: Path) -> None:
    if not (folder / QUESTION_FILE).is_file():
        if folder.is_file() or any(folder.glob("[!.]*")):
            raise InputError(f"{folder} is not empty, and holds no recommendation. Choose a new or an empty folder.")
        return
    before, now = read_json(folder / QUESTION_FILE), json.loads(json.dumps(question.identity()))
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise InputError(
            f"{folder} answers another question: it differs in {', '.join(changed)}. Nothing was changed. "
            "Choose another --out."
        )


def _announce(question: Question, folder: Path) -> planning.Placement:
    """Says what it will cost, if the other candidates are about as long as the first."""
    experiment = planning.on_its_device(Inputs.load(starting_point(question).config))
    placement, speed = (
        planning.place(planning.on_its_device(question.experiment.inputs)),
        planning.Speed.trial(experiment),
    )
    planning.check_disk(experiment, folder)
    confirming = question.seeds * (FINALISTS + 2)
    runs = question.trials + EXTENDED + 2 * len(_BASELINE_RATES) + confirming
    share = 1 / 3 if question.config.dp_level == "none" else 1
    lengths = question.trials * share + EXTENDED * (1 - share) + FINALISTS * question.seeds
    one_pass = question.images * speed.seconds_per_trained_image
    baseline = (question.passes or question.config.num_server_rounds) * one_pass * (1 + 1 / placement.workers)
    seconds = lengths * speed.run_seconds(experiment, placement) + (question.seeds + len(_BASELINE_RATES)) * baseline
    config, dataset = question.config, question.experiment.inputs.dataset
    assert dataset is not None
    length = f"up to {question.passes:g} passes over them" if question.passes else f"{config.num_server_rounds} rounds"
    _say(
        f"{counted(config.num_clients, 'site')} with {question.images:,} training images. A candidate gets {length}"
        + (f", within {in_time(3600 * question.hours)} on the links." if question.hours else ".")
    )
    _say(
        f"Up to {question.trials} trials, then {FINALISTS} finalists and 2 baselines over "
        f"{counted(question.seeds, 'seed')}: about {in_time(_SECONDS_TO_START + runs * _SECONDS_PER_RUN + seconds)} on "
        f"{counted(placement.workers, 'worker')}."
    )
    for note in (*dataset.notes, *question.experiment.notes):
        _say(f"Note: {note}")
    return placement


def _baseline_trials(
    question: Question, trials: Trials, kind: type[Alone | Pooled], leader: Candidate, say: Callable[[str], None]
) -> list[Result]:
    """A baseline that only borrowed the winner's learning rate, or chose one from a short trial, would not be fair."""
    factors = _BASELINE_RATES[:1] if "learning-rate" in question.given else _BASELINE_RATES
    rates = {
        leader.config.learning_rate if factor == 1 else rounded(leader.config.learning_rate * factor)
        for factor in factors
    }
    results = []
    for candidate in (question.baseline(kind, rate) for rate in sorted(rates)):
        results.append(trials.try_out(candidate, candidate.rounds, f"Baseline: {candidate.name}"))
        say(f"Baseline: {results[-1]}")
    return results


def _best_or_gentlest(results: list[Result]) -> Result:
    return best_of(results) if any(result.score is not None for result in results) else results[0]


def _confirm(
    question: Question, trials: Trials, name: str, candidate: Candidate, say: Callable[[str], None]
) -> Confirmed:
    results = []
    for seed in question.confirming_seeds:
        results.append(trials.confirm(candidate, name, seed, f"Confirming, seed {seed}: {candidate.name}"))
        say(f"Confirming, seed {seed}: {results[-1]}")
    return Confirmed(results)


def _answer(question: Question, confirmed: dict[str, Confirmed], search: Search) -> Answer:
    """A finalist that diverges with any seed is no plan to trust."""
    sound = {name: each for name, each in confirmed.items() if not any(has_diverged(r.run) for r in each.results)}
    finalists = [each for each in sound.values() if not each.candidate.config.traits.is_baseline]
    if not finalists or not {Alone.name, Pooled.name} <= sound.keys():
        broken = "; ".join(each.candidate.name for name, each in confirmed.items() if name not in sound)
        raise InputError(
            f"Training diverged with some seeds of: {broken}. Give a lower learning-rate, and another --out."
        )
    means = {each.candidate.name: each.validation_score for each in finalists}
    chosen = best_of([each.results[0] for each in finalists], lambda result: means[result.candidate.name])
    best, *others = sorted(finalists, key=lambda each: each.results[0] is not chosen)
    return Answer(
        question, best, next(iter(others), None), sound[Alone.name], sound[Pooled.name], [*search.early.values()]
    )


def _name_the_runs(folder: Path, confirmed: dict[str, Confirmed], answer: Answer) -> None:
    """Store the runs as a study, so that the report labels them by their parts in the answer."""
    parts = dict(zip(PARTS, (answer.best, answer.runner_up, answer.alone, answer.pooled), strict=True))
    names = {result.run.path.name: part for part, each in parts.items() if each for result in each.results}
    runs = [result.run.path.name for each in confirmed.values() for result in each.results]
    write_json(folder / STUDY_FILE, {"title": "Recommendation", "runs": runs, "failures": {}, "names": names}, indent=2)


def _trial(early: Result, full: Result | None) -> Trial:
    candidate, last = early.candidate, full or early
    remarks = ["diverged"] if last.score is None else ["stopped early"] * (last.rounds < candidate.rounds)
    return Trial(
        name=candidate.name,
        settings=dict(candidate.changes),
        rounds=candidate.rounds,
        rounds_run=min(last.rounds, len(last.run.metrics)),
        early_score=early.score and abs(early.score),
        validation_score=full.score and abs(full.score) if full else None,
        simulated_seconds=candidate.seconds,
        bytes_total=last.cost[1],
        remark=", ".join(remarks + ["held to the hours"] * candidate.is_cut_by_time),
    )


def _deploy_command(question: Question, best_file: Path) -> str:
    """The links table lies here, and the run will not. Sites whose names suit a device keep them."""
    names = question.experiment.inputs.site_names
    settings = ["dataset=devices", *["links="] * bool(question.config.links)]
    if all(re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII) for name in names):
        settings.append(f"devices={','.join(names)}")
    options = [part for setting in settings for part in ("--set", setting)]
    return shlex.join(["fedflower", "run", str(best_file), "--superlink", "fleet", *options])


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
