"""Give the tuned arms of a study their runs, from the trials that its folder holds."""

from dataclasses import replace
from pathlib import Path

from fedflower.report.tuning import TUNING_FOLDER
from fedflower.runs.reader import load_run
from fedflower.studies.expansion import Study
from fedflower.studies.run_configs import DistinctRuns, identity_of
from fedflower.studies.stock import adopt_stored_names, run_folder, take_stock


def with_chosen_runs(study: Study, folder: Path) -> Study:
    """An arm stays among `searches` until each of its trials has finished or diverged."""
    if not study.searches:
        return study
    pending, _, broken = take_stock(study.trials, folder / TUNING_FOLDER)
    trial_names = {identity_of(config): name for name, config in study.trials.items()}
    runs, arm_names, waiting, chosen = DistinctRuns(), dict(study.arm_names), [], []
    for name, config in study.runs.items():
        runs.add(config, name)
    for search in study.searches:
        names = [trial_names[identity_of(candidate.trial)] for candidate in search.candidates]
        if any(name in pending or name in broken for name in names):
            waiting.append(search)
            continue
        best, tuning = search.choose([load_run(run_folder(folder / TUNING_FOLDER, name)) for name in names])
        own = search.runs_of(best)
        identities = list(map(identity_of, own.values()))
        for name, config in own.items():
            runs.add(config, name)
        if search.name:
            named = arm_names.get(identities[0], search.name)
            tuning.alike = [named, search.name] if named != search.name else []
            arm_names |= dict.fromkeys(identities, search.name if search.name == study.baseline else named)
        chosen.append((tuning, identities))
    adopt_stored_names(runs.configs, folder)
    run_names = {identity_of(config): name for name, config in runs.configs.items()}
    tunings = [tuning.model_copy(update={"runs": [run_names[each] for each in own]}) for tuning, own in chosen]
    return replace(study, runs=runs.configs, arm_names=arm_names, searches=waiting, tunings=tunings)
