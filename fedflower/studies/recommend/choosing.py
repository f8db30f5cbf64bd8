"""Which plans are worth confirming. Frozen backbones come first, and the time that is left goes to training."""

import math
import time
from dataclasses import dataclass, field, replace

from fedflower.base.errors import InputError
from fedflower.base.machine import in_time
from fedflower.base.text import counted
from fedflower.studies.recommend.backbones import BACKBONE_SIZE, BACKBONES, SMALLEST_PHOTO, backbones_for
from fedflower.studies.recommend.family import Candidate, Family
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Question, Settings
from fedflower.studies.recommend.search import EXTENDED, FINALISTS, TIE, Search, best_of, starting_point
from fedflower.studies.recommend.trials import Result, Trials

FOLDS = 4
"""A plan that trains runs so many times more, each without a part of the sites."""
_USUAL_SECONDS = 12 * 60
_RIDGE: Settings = {"strategy": "ridge"}
_ASKS_FOR_STEPS = {
    "local-rule", "compression", "aggregator", "server-optimizer", "topology", "faulty-clients", "dropout-rate",
    "lora-rank",
}  # fmt: skip
_RUNS_AFTER_A_HEAD = 3  # its confirmation, the comparison and the audit, all on cached features
_FEWEST_PASSES = 3


@dataclass(frozen=True)
class Allowance:
    """How much of a search fits in the time."""

    family: Family
    trials: int
    seconds: float


@dataclass
class Choice:
    finalists: list[tuple[Family, Candidate]] = field(default_factory=list)
    tried: list[tuple[Result, Result | None]] = field(default_factory=list)
    """Each trial, and the same candidate at its full length."""
    backbone: Family | None = None


class Chooser:
    """Building one loads and checks everything, and starts no training."""

    def __init__(self, question: Question, host: Host) -> None:
        self.question, self.host, self.notes = question, host, list[str]()
        config = question.config()
        # With links, the hours of a simulation are those of the plan. They say nothing of this machine.
        self._has_real_hours = bool(question.hours and (question.superlink or not config.links))
        self._left = 3600 * (question.hours or 0) if self._has_real_hours else _USUAL_SECONDS
        self._began, self._trials = time.monotonic(), Trials(host)
        self._must_train = not config.is_ridge and (
            question.given.keys() & {"strategy", "num-server-rounds"}
            or config.changes().keys() & _ASKS_FOR_STEPS
            or question.given.get("train-only", "head") != "head"
            or config.dp_level == "client"
        )
        self.heads = self._heads()
        self.scratch = None if self.heads else self._from_scratch()

    @property
    def first(self) -> Family:
        return self.scratch.family if self.scratch else self.heads[0][0]

    def forecast(self) -> str:
        if self.scratch:
            family, seeds = self.scratch.family, counted(self.question.seeds, "seed")
            length = f"{family.passes:.3g} passes" if family.passes else f"{family.config.num_server_rounds} rounds"
            return (
                f"Up to {self.scratch.trials} trials of {family.config.model}, with up to {length} each, and then the "
                f"best over {seeds}: about {in_time(self.scratch.seconds)}."
            )
        models = ", ".join(family.config.model for family, _ in self.heads)
        seconds = sum(family.seconds(candidate) for family, candidate in self.heads) + self._after_a_head
        further = "Training on from the best follows." if self._must_train else "Fine-tuning follows if time is left."
        return f"Ridge heads on {models}: about {in_time(seconds)}. {further * (not self.question.config().is_ridge)}"

    def choose(self) -> Choice:
        choice = Choice()
        if self.scratch:
            return self._search(self.scratch, choice)
        results = []
        for family, candidate in self.heads:
            self.host.make_room_for(family.experiment)
            results.append(self._trials.try_out(candidate, 1, "Frozen"))
        choice.tried += [(each, each) for each in results]
        head = _best_head(results)
        choice.backbone = self.heads[results.index(head)][0]
        if not self._must_train:
            choice.finalists.append((choice.backbone, head.candidate))
        if not self.question.config().is_ridge:
            self._left -= self._after_a_head
            self._train_on(head, choice)
        return choice

    def _heads(self) -> list[tuple[Family, Candidate]]:
        question = self.question.sites_only() if self._must_train else self.question
        models, heads, refusals = backbones_for(self.question), [], {}
        if are_too_small(self.question, self.host):
            self.notes.append(
                f"The images have under {SMALLEST_PHOTO} pixels a side, so no pretrained model was tried."
            )
            models = (question.config().model,) if question.config().is_ridge else ()
        for model in models:
            try:
                family = Family.of(question, self.host, {"model": model, **_RIDGE})
                seconds = family.seconds(candidate := family.candidate({}))
            except InputError as refusal:
                if self.question.config().is_ridge and len(models) == 1:
                    raise
                refusals[model] = str(refusal).partition(" Give init-weights")[0].rstrip(".")
                continue
            if self._has_real_hours and seconds > self._left:
                refusals[model] = f"it would take {in_time(seconds)}, which the hours do not leave"
                continue
            heads.append((family, candidate))
            self._left -= seconds
        self.notes += [f"No ridge head was tried on {model}: {why}." for model, why in refusals.items()]
        if self.question.config().is_ridge and not heads:
            raise InputError(" ".join(self.notes))
        if refusals and not heads and models == BACKBONES:
            self.notes.append("So this trains cnn from nothing, which scores far lower on photos.")
        return heads

    @property
    def _after_a_head(self) -> float:
        return _RUNS_AFTER_A_HEAD * self.host.least_run_seconds

    def _from_scratch(self) -> Allowance:
        family = Family.of(self.question, self.host, {})
        return self._allowance(family, self._left if self._has_real_hours else math.inf) or self._too_slow(family)

    def _too_slow(self, family: Family) -> Allowance:
        least = self._least(family)
        raise InputError(
            f"The shortest search with {family.config.model} takes about {in_time(least.seconds)}, which does not fit "
            f"in --hours {self.question.hours:g}. Allow more, or lower --seeds."
        )

    def _train_on(self, head: Result, choice: Choice) -> None:
        """Each way to train gets one run. Only the best is searched further, and only where it beats the head."""
        question, tried, unaffordable = self.question, list[tuple[Result, Allowance]](), list[Allowance]()
        kinds = ["head"] * bool(self._must_train) + ["lora", "all"]
        kinds = [str(question.given["train-only"])] if "train-only" in question.given else kinds
        start = {"head-start": "ridge"} if question.config().dp_level == "none" else {}
        for kind in kinds if self._must_train or kinds != ["head"] else ():
            is_needed = self._must_train and kind == kinds[0]
            has_no_limit = not self._has_real_hours and (is_needed or question.passes)
            try:
                family = Family.of(question, self.host, {"model": head.run.config.model, "train-only": kind, **start})
                if not (allowance := self._allowance(family, math.inf if has_no_limit else self._left)):
                    unaffordable.append(self._too_slow(family) if is_needed else self._least(family))
                    continue
                self.host.make_room_for(family.experiment)
            except InputError as refusal:
                if is_needed:
                    raise
                self.notes.append(f"train-only = {kind} was not tried: {str(refusal).rstrip('.')}.")
                continue
            plain = starting_point(allowance.family)
            tried.append((result := self._trials.try_out(plain, plain.rounds, "Training on"), allowance))
            choice.tried.append((result, result))
            self._left -= allowance.family.seconds(plain)
        if unaffordable and not (tried and tried[-1][0].run.config.train_only != "head"):
            least = min(each.seconds for each in unaffordable)
            remedy = "More --hours" if self._has_real_hours else f"--passes {_FEWEST_PASSES}"
            self.notes.append(
                f"Fine-tuning was not tried, since it needs about {in_time(least)}. {remedy} would try it."
            )
        sound = [result for result, _ in tried if result.score is not None]
        best = best_of(sound) if sound else None
        if self._must_train or (best and (best.score or 0) > (head.score or 0) + TIE):
            allowance = next(allowance for result, allowance in tried if result is (best or tried[0][0]))
            self._search(allowance, choice)
        elif tried:
            self.notes.append("Fine-tuning gained nothing on the validation images, so the backbone stays frozen.")

    def _search(self, allowance: Allowance, choice: Choice) -> Choice:
        self.host.make_room_for(allowance.family.experiment)
        search = Search(allowance.family, self._trials, allowance.trials, self._is_late)
        places = FINALISTS - len(choice.finalists)
        choice.finalists += [(allowance.family, result.candidate) for result in search.finalists()[:places]]
        known = {early.candidate.name for early, _ in choice.tried}
        found = ((early, search.full.get(early.candidate.name)) for early in search.early.values())
        choice.tried += [pair for pair in found if pair[0].candidate.name not in known]
        return choice

    def _is_late(self) -> bool:
        """A forecast can be wrong. The second half of the hours is kept for the runs that confirm the answer."""
        return self._has_real_hours and time.monotonic() - self._began > 1800 * (self.question.hours or 0)

    def _allowance(self, family: Family, seconds: float) -> Allowance | None:
        """The fullest search that fits: fewer trials come first, and then shorter ones."""
        most = self.question.trials
        sizes = [(family, trials) for trials in (most, min(most, max(3, most // 2)), min(most, 3))]
        while (passes := sizes[-1][0].passes or 0) > _FEWEST_PASSES and not self.question.passes:
            sizes.append((replace(family, passes=max(_FEWEST_PASSES, passes // 2)), min(most, 3)))
        allowances = (self._cost(*size) for size in sizes)
        return next((each for each in allowances if each.seconds <= seconds), None)

    def _least(self, family: Family) -> Allowance:
        is_free = family.passes and not self.question.passes
        return self._cost(replace(family, passes=_FEWEST_PASSES) if is_free else family, min(self.question.trials, 3))

    def _cost(self, family: Family, trials: int) -> Allowance:
        """All runs are taken to be as long as the first."""
        seeds, extended = self.question.seeds, min(EXTENDED, trials)
        share = 1 / 3 if family.config.dp_level == "none" else 1
        rates = 1 if self.heads else 3
        # For each seed: the finalists, and each site alone. A simulation also pools the images, on one worker.
        confirming = seeds * (min(FINALISTS, trials) + rates) + min(FOLDS, family.config.num_clients)
        pooled = 0 if self.question.superlink else 2 * (seeds + rates - 1)
        whole, least = family.seconds(starting_point(family)), self.host.least_run_seconds
        lengths, runs = trials * share + extended * (1 - share) + confirming + pooled, trials + extended + confirming
        return Allowance(family, trials, lengths * max(0, whole - least) + runs * least)


def are_too_small(question: Question, host: Host) -> bool:
    """This reads the images as a backbone would, so that an error in the data does not pass for one of a model."""
    if backbones_for(question) != BACKBONES:
        return False
    return host.inputs(question.sites_only().config({"input-size": BACKBONE_SIZE})).image_size < SMALLEST_PHOTO


def _best_head(results: list[Result]) -> Result:
    """Few validation images tell close scores apart badly, so among those within two points the least loss wins."""
    scored = [result for result in results if result.score is not None]
    highest = max((result.score or 0 for result in scored), default=0)
    near = [result for result in scored if (result.score or 0) >= highest - 0.02]
    return min(near, key=lambda result: result.run.curve("validation_loss")[1], default=results[0])
