"""What a run measures, and what it writes."""

from typing import Literal

from fedflower.config.keys.declaration import MAX_ROUNDS, Keys, Role, key


class EvaluationKeys(Keys):
    owner = "evaluation"

    eval_every: int = key(
        1, "Rounds between evaluations; the last is always evaluated", Role.OPERATION, ge=0, le=MAX_ROUNDS
    )
    eval_last: int = key(
        0, "Rounds at the end that are all evaluated, whatever `eval-every` says", Role.OPERATION, ge=0, le=MAX_ROUNDS
    )
    eval_samples: int = key(0, "Test images per evaluation, a fixed sample; 0 is all", ge=0, le=10**9)
    eval_clients: bool = key(False, "Also score each trained client's model on the test images", Role.RECORD)
    personalised: Literal["auto", "on", "off"] = key(
        "auto", "Score personalised models; `auto` if a method has them", Role.RECORD
    )
    personalised_samples: int = key(200, "Test images per client for that score", ge=1, le=10**6)
    extra_metrics: str = key(
        "", "A function of yours that adds numbers to each evaluation", Role.RECORD,
        plugin="function", stays_on_server=True, changes_step_cost=False,
    )  # fmt: skip
    keep_rounds: str = key(
        "", "Rounds whose models are kept for `fedflower cka`, such as `20,40,80` or `1-5`", Role.RECORD,
        is_list=True, changes_step_cost=False,
    )  # fmt: skip
    keep_clients: str = key(
        "0-9", "Clients whose models are kept in those rounds", Role.RECORD, is_list=True, changes_step_cost=False
    )
    substitution: int = key(
        0, "For twin runs: above 0, the seed that swaps one training image", ge=0, lt=2**32, changes_step_cost=False
    )


class OutputKeys(Keys):
    owner = "output"

    output_dir: str = key("", "The run folder; empty makes a new one under `runs/`", Role.LAUNCH)
    checkpoint_every: int = key(
        1, "Rounds between checkpoints; the last round always has one", Role.OPERATION, ge=1, le=MAX_ROUNDS
    )
    keep_checkpoint: bool = key(
        True, "Keep the last checkpoint of a finished run, so that it can be extended", Role.OPERATION
    )
    report: bool = key(True, "Write report.html when the run ends", Role.OPERATION)
    tensorboard: bool = key(False, "Also log to TensorBoard, in the run folder", Role.OPERATION)
    tracker: Literal["none", "mlflow", "wandb"] = key(
        "none", "Also log to MLflow or to Weights & Biases", Role.OPERATION, stays_on_server=True
    )
    resume: str = key("", "A run folder to continue, with its own config", Role.LAUNCH)
    resume_rounds: int = key(
        0, "With `resume`: extend the run to this many rounds in all", Role.LAUNCH, ge=0, le=MAX_ROUNDS
    )
    accept_changed_code: bool = key(
        False, "Go on with stored runs although your plug-ins were edited since", Role.LAUNCH
    )
    queue: str = key("", "A list of runs for one Flower start; fedflower fills it in", Role.LAUNCH)
    survey: str = key("", "Questions for the sites, or a wish for a run's records; fedflower fills it in", Role.LAUNCH)
    emit_events: bool = key(False, "Log progress as JSON, for a program to follow; fedflower fills it in", Role.LAUNCH)
