"""The one typed run config. Its descriptions are also the reference in docs/configuration.md."""

from collections.abc import Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from fedflower.base.errors import InputError, did_you_mean

Scalar = bool | int | float | str

MAX_CLIENTS = 20_000
MAX_ROUNDS = 1_000_000
DEVICE_DATA = "devices"
# These say how a run is carried out and watched, not what it computes.
OPERATIONAL_KEYS = frozenset({
    "checkpoint-every", "client-timeout", "device", "eval-every", "join-timeout", "keep-checkpoint", "output-dir",
    "queue", "quorum", "report", "resume", "resume-rounds", "round-timeout", "tensorboard", "threads", "transport",
    "workers",
})  # fmt: skip


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def kebab(name: str) -> str:
    return name.replace("_", "-")


class Config(BaseModel):
    """Everything that decides a run. Build one with `Config.parse`, which gives readable errors."""

    model_config = ConfigDict(alias_generator=kebab, extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Federation
    strategy: Literal["fedavg", "gossip", "cyclic", "pfedla"] = _key("fedavg", "How the clients' models meet")
    num_clients: int = _key(100, "Data owners, whatever the number of SuperNodes", ge=1, le=MAX_CLIENTS)
    num_server_rounds: int = _key(30, "Rounds of training", ge=1, le=MAX_ROUNDS)
    seed: int = _key(0, "Decides the split, the first model, sampling, batches and augmentation", ge=0, lt=2**32)
    fraction_train: float = _key(0.1, "Share of clients that `fedavg` and `pfedla` sample per round", gt=0, le=1)
    clients_per_round: int = _key(0, "Exact count; above 0 it wins over `fraction-train`", ge=0, le=MAX_CLIENTS)
    weighting: Literal["uniform", "examples"] = _key("uniform", "A client's weight in the `fedavg` average")
    topology: str = _key("exp", "The `gossip` graph: a kind, a file's path or `module:function`", min_length=1)
    topology_degree: int = _key(4, "Neighbours in `random-regular` and `small-world`", ge=1, le=MAX_CLIENTS)
    topology_rewiring: float = _key(0.1, "Chance that `small-world` moves an edge", ge=0, le=1)
    topology_data: str = _key("", "A graph file's content; fedflower fills it in, so that the run needs no file")
    gossip_steps: int = _key(1, "Mixing steps per round (multi-gossip)", ge=1, le=64)
    pfedla_learning_rate: float = _key(0.005, "Step size of pFedLA's hypernetworks", ge=0, le=100)

    # Data
    dataset: str = _key(
        "digits", "`digits`, `cifar10`, a Hub id, a local path, or `devices` when the server has none", min_length=1
    )
    image_size: int = _key(0, "Side in pixels at which images are cached; 0 chooses from the data", ge=0, le=1024)
    image_column: str = _key("", "Image column of a Hub, Parquet or CSV set; empty finds it")
    label_column: str = _key("", "Label column; empty finds it")
    test_share: float = _key(0.2, "Share held out where the data has no test split", ge=0, le=0.9)
    skip_unreadable: bool = _key(False, "Go on without images that cannot be decoded")
    classes: str = _key("", "With `dataset = devices`: comma-separated class names; empty takes all that devices have")
    normalization: Literal["dataset", "half", "imagenet"] = _key("dataset", "Source of the pixel mean and deviation")
    partition: Literal["dirichlet", "labels", "iid", "natural"] = _key("dirichlet", "How images are dealt to clients")
    dirichlet_alpha: float = _key(0.1, "Label skew of `dirichlet`: smaller is more skewed", ge=1e-4, le=1e6)
    dirichlet_disjoint: bool = _key(False, "Never give one image to two clients")
    labels_per_client: int = _key(4, "Consecutive labels per client in `labels`", ge=1, le=100_000)
    samples_per_client: int = _key(0, "Images per client; 0 is an equal share of all", ge=0, le=10**7)

    # Model
    model: str = _key(
        "cnn", "`cnn`, `resnet18-gn`, `resnet50`, `vit-small`, a timm name or `module:function`", min_length=1
    )
    pretrained: bool = _key(True, "Start a timm model from its published weights, with a new head")
    init_weights: str = _key("", "A safetensors state dict to start from; wins over `pretrained`")
    input_size: int = _key(0, "Side that the model sees; 0 is a timm model's own, else the cached size", ge=0, le=1024)

    # Local training
    local_epochs: int = _key(5, "Passes over a client's images per round", ge=1, le=10_000)
    batch_size: int = _key(10, "Images per step", ge=1, le=65_536)
    augment: Literal["none", "crop-flip", "resized-crop"] = _key("none", "Augmentation of training batches")
    optimizer: Literal["sgd", "adamw"] = _key("sgd", "The local optimizer")
    learning_rate: float = _key(0.1, "Step size before the schedule", ge=0, le=100)
    lr_schedule: Literal["exponential", "cosine", "inverse-step"] = _key("exponential", "How the step size changes")
    lr_decay: float = _key(0.998, "Factor per round of the `exponential` schedule", gt=0, le=1)
    warmup_steps: int = _key(100, "Warm-up of `cosine`; at most a tenth of all steps is used", ge=0, le=10**9)
    schedule_rounds: int = _key(0, "Rounds that `cosine` spans; 0 is `num-server-rounds`", ge=0, le=MAX_ROUNDS)
    momentum: float = _key(0.0, "Momentum of `sgd`", ge=0, lt=1)
    weight_decay: float = _key(0.001, "L2 term of `sgd`, decoupled decay of `adamw`", ge=0, le=10)
    clip_norm: float = _key(10.0, "Limit on the global gradient norm; 0 is off", ge=0, le=1e9)
    keep_optimizer: bool = _key(False, "Keep optimizer moments across rounds; under `cyclic` they travel")
    batchnorm_statistics: Literal["average", "local"] = _key("average", "Whether running statistics leave the client")

    # Local rules
    local_rule: str = _key(
        "plain",
        "`plain`, `fedprox`, `moon`, `fedala`, `sam`, `ditto`, `fedbn`, `fedbabu` or `module:Class`",
        min_length=1,
    )
    rule_options: str = _key("", "Free text for a rule of your own")
    fedprox_mu: float = _key(0.1, "Weight of FedProx's proximal term", ge=0, le=1e6)
    moon_mu: float = _key(5.0, "Weight of MOON's contrastive loss", ge=0, le=1e6)
    moon_temperature: float = _key(0.5, "Temperature of MOON's similarities", gt=0, le=1e6)
    moon_projection: int = _key(0, "Width of MOON's projection head; 0 keeps the stock architecture", ge=0, le=65_536)
    fedala_layers: int = _key(1, "Top layers that FedALA adapts", ge=1, le=100_000)
    fedala_unit: Literal["module", "tensor"] = _key("module", "What `fedala-layers` counts")
    fedala_share: float = _key(1.0, "Share of a client's images that FedALA adapts on", gt=0, le=1)
    fedala_eta: float = _key(1.0, "Step size of FedALA's blending weights", ge=0, le=1e6)
    fedala_threshold: float = _key(0.05, "Deviation of ten epochs' losses that ends the first phase", ge=0, le=1e6)
    fedala_max_epochs: int = _key(50, "Limit on FedALA's first phase", ge=1, le=10_000)
    sam_radius: float = _key(0.01, "Length of SAM's ascent step", ge=0, le=1e3)
    ditto_lambda: float = _key(0.1, "Pull of Ditto's personal model towards the received one", ge=0, le=1e6)
    ditto_epochs: int = _key(1, "Epochs of Ditto's personal model per round", ge=1, le=10_000)
    fedbabu_epochs: int = _key(10, "Fine-tuning epochs before FedBABU's personalised score", ge=0, le=10_000)

    # Evaluation
    eval_every: int = _key(1, "Rounds between evaluations; the last is always evaluated", ge=0, le=MAX_ROUNDS)
    eval_samples: int = _key(0, "Test images per evaluation, a fixed sample; 0 is all", ge=0, le=10**9)
    eval_clients: bool = _key(False, "Also score each trained client's model on the test images")
    personalised: Literal["auto", "on", "off"] = _key("auto", "Score personalised models; `auto` if a method has them")
    personalised_samples: int = _key(200, "Test images per client for that score", ge=1, le=10**6)
    keep_rounds: str = _key("", "Rounds whose models are kept for `fedflower cka`, such as `20,40,80` or `1-5`")
    keep_clients: str = _key("0-9", "Clients whose models are kept in those rounds")
    substitution: int = _key(0, "For twin runs: above 0, the seed that swaps one training image", ge=0, lt=2**32)

    # Faults
    dropout_rate: float = _key(0.0, "Seeded chance that a client misses a round", ge=0, lt=1)
    quorum: float = _key(0.5, "Share of the clients asked that must answer, or the run stops", ge=0, le=1)
    round_timeout: float = _key(0.0, "Seconds until a round (or `cyclic` hop) closes; 0 is no limit", ge=0, le=1e7)
    client_timeout: float = _key(3600.0, "Seconds that one client may work on one round", gt=0, le=1e7)
    join_timeout: float = _key(300.0, "Seconds to wait for devices at the start", gt=0, le=1e7)

    # Execution
    device: Literal["auto", "cpu", "cuda"] = _key("auto", "Where models train")
    precision: Literal["float32", "bf16", "float64"] = _key("float32", "`bf16` autocasts; `float64` is for checks")
    fast_path: bool = _key(True, "Skip work on padding; the mathematics is the same")
    threads: int = _key(1, "Threads per worker; the last bits of a result depend on it", ge=1, le=1024)
    workers: int = _key(0, "Ray workers that `fedflower run` starts; 0 sizes them to the machine", ge=0, le=4096)
    transport: Literal["auto", "arrays"] = _key("auto", "`arrays` sends models by value even where a disk is shared")

    # Output
    output_dir: str = _key("", "The run folder; empty makes a new one under `runs/`")
    checkpoint_every: int = _key(1, "Rounds between checkpoints; the last round always has one", ge=1, le=MAX_ROUNDS)
    keep_checkpoint: bool = _key(True, "Keep the last checkpoint of a finished run, so that it can be extended")
    report: bool = _key(True, "Write report.html when the run ends")
    tensorboard: bool = _key(False, "Also log to TensorBoard, in the run folder")
    resume: str = _key("", "A run folder to continue, with its own config")
    resume_rounds: int = _key(0, "With `resume`: extend the run to this many rounds in all", ge=0, le=MAX_ROUNDS)
    queue: str = _key("", "A list of runs for one Flower start; fedflower fills it in")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate keys as people type them: any letter case, `_` for `-`, `1` for `1.0` and the reverse."""
        tidied = {canonical_key(key): value for key, value in values.items()}
        try:
            return cls.model_validate({key: _tidy(key, value) for key, value in tidied.items()})
        except ValidationError as error:
            raise InputError("\n".join(_explain(problem) for problem in error.errors())) from None

    def replace(self, **changes: Scalar) -> Self:
        return self.parse({**self.to_dict(), **changes})

    def to_dict(self) -> dict[str, Scalar]:
        return self.model_dump(by_alias=True)

    def changes(self) -> dict[str, Scalar]:
        """The keys that differ from their defaults."""
        return self.model_dump(by_alias=True, exclude_defaults=True)

    @property
    def kept_rounds(self) -> list[int]:
        return parse_ranges("keep-rounds", self.keep_rounds)

    @property
    def kept_clients(self) -> list[int]:
        return [client for client in parse_ranges("keep-clients", self.keep_clients) if client < self.num_clients]

    def evaluates(self, server_round: int) -> bool:
        return server_round == self.num_server_rounds or (self.eval_every > 0 and server_round % self.eval_every == 0)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.clients_per_round > self.num_clients:
            raise ValueError(
                f"clients-per-round = {self.clients_per_round} exceeds num-clients = {self.num_clients}. Lower it."
            )
        if outside := [number for number in self.kept_rounds if not 1 <= number <= self.num_server_rounds]:
            raise ValueError(f"keep-rounds names round {outside[0]}. Choose from 1 to {self.num_server_rounds}.")
        parse_ranges("keep-clients", self.keep_clients)
        if self.momentum and self.optimizer != "sgd":
            raise ValueError("momentum belongs to optimizer = sgd. Set momentum = 0 for adamw.")
        return self


FIELDS = {kebab(name): field for name, field in Config.model_fields.items()}


def canonical_key(key: str) -> str:
    return kebab(key.strip().lower())


def choices(key: str) -> tuple[str, ...]:
    annotation = FIELDS[key].annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def parse_ranges(key: str, text: str) -> list[int]:
    """`"1,4-6"` gives [1, 4, 5, 6]."""
    numbers: set[int] = set()
    for part in filter(None, (part.strip() for part in text.split(","))):
        bounds = [bound.strip() for bound in part.split("-")]
        if len(bounds) > 2 or not all(bound.isdecimal() for bound in bounds):
            raise InputError(f"{key}: cannot read {part!r}. Write numbers and ranges, such as 1,5,10-12.")
        first, last = int(bounds[0]), int(bounds[-1])
        if not first <= last <= MAX_ROUNDS:
            raise InputError(f"{key}: {part!r} must rise, and end at or below {MAX_ROUNDS}.")
        numbers.update(range(first, last + 1))
    return sorted(numbers)


_BUILT_IN_NAMES = {"dataset": ("digits", "cifar10", DEVICE_DATA)}


def _tidy(key: str, value: Any) -> Any:
    if key not in FIELDS:
        return value
    if FIELDS[key].annotation is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if key in ("keep-rounds", "keep-clients", "classes") and not isinstance(value, str | bool):
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if key == "personalised" and isinstance(value, bool):
        return "on" if value else "off"
    if not isinstance(value, str):
        return value
    value = value.strip()
    name = kebab(value.lower())
    if name in choices(key) or name in _BUILT_IN_NAMES.get(key, ()):
        return name
    is_plain_name = not any(mark in value for mark in ":/\\.")
    if key in ("topology", "local-rule") and is_plain_name:
        return name
    return value.lower() if key == "model" and is_plain_name else value


def _explain(problem: ErrorDetails) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    key, value = str(problem["loc"][0]), problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"Unknown key {key!r}.{did_you_mean(key, FIELDS)} `fedflower keys` lists them all."
    if problem["type"] == "literal_error":
        return f"{key} = {value!r} is not one of {', '.join(choices(key))}.{did_you_mean(str(value), choices(key))}"
    requirement = problem["msg"].replace("Input should", "it must").replace("String should", "it must")
    is_quoted_number = isinstance(value, str) and value.replace(".", "", 1).isdecimal()
    remedy = " Write it without quotes." if is_quoted_number else ""
    return f"{key} = {value!r}: {requirement.replace('a valid ', 'of type ')}.{remedy}"
