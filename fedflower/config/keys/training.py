"""How a client trains."""

from typing import Literal

from fedflower.config.keys.declaration import MAX_ROUNDS, Keys, When, key, when

_COSINE = when("lr-schedule", "cosine")


def _under(*rules: str) -> When:
    return when("local-rule", *rules, plugins=True)


class TrainingKeys(Keys):
    owner = "training"

    local_epochs: int = key(
        5, "Passes over a client's images per round",
        read=When("`local-steps` is 0", lambda config, _: not config.local_steps),
        ge=1, le=10_000, changes_step_cost=False,
    )  # fmt: skip
    local_steps: int = key(
        0, "Steps per round; above 0 it wins over `local-epochs`", ge=0, le=10**7, changes_step_cost=False
    )
    batch_size: int = key(10, "Images per step", ge=1, le=65_536)
    loss: Literal["cross-entropy", "balanced"] = key(
        "cross-entropy", "`balanced` corrects for how rare each class is among a client's images"
    )
    train_only: Literal["all", "head", "lora"] = key(
        "all", "`head` freezes the rest of the model, BatchNorm's statistics too; `lora` also trains small adapters"
    )
    lora_rank: int = key(
        0, "Rank of the adapters; 0 is up to 64, as far as they stay within 4% of the model",
        read=when("train-only", "lora"), ge=0, le=1024,
    )  # fmt: skip
    head_start: Literal["random", "ridge"] = key(
        "random", "`ridge` fits the head in closed form before the first round"
    )
    augment: Literal["none", "crop-flip", "resized-crop"] = key("none", "Augmentation of training batches")
    lr_schedule: Literal["exponential", "cosine", "inverse-step"] = key("exponential", "How the step size changes")
    lr_decay: float = key(0.998, "Factor per round", read=when("lr-schedule", "exponential"), gt=0, le=1)
    warmup_steps: int = key(100, "Warm-up; at most a tenth of all steps is used", read=_COSINE, ge=0, le=10**9)
    schedule_rounds: int = key(
        0, "Rounds that the schedule spans; 0 is `num-server-rounds`", read=_COSINE, ge=0, le=MAX_ROUNDS
    )
    clip_norm: float = key(10.0, "Limit on the global gradient norm; 0 is off", ge=0, le=1e9)
    keep_optimizer: bool = key(False, "Keep optimizer moments across rounds; under `cyclic` they travel")
    batchnorm_statistics: Literal["average", "local", "frozen"] = key(
        "average",
        "What becomes of running statistics; `auto` is frozen under a head start, else average",
        is_automatic=True,
    )


class OptimizerKeys(Keys):
    owner = "optimizer"

    optimizer: Literal["sgd", "adamw"] = key(
        "sgd", "The local optimizer; `auto` is adamw to fine-tune trained weights, else sgd", is_automatic=True
    )
    learning_rate: float = key(
        0.1, "Step size before the schedule; `auto` suits the optimizer and the model", is_automatic=True, ge=0, le=100
    )
    momentum: float = key(0.0, "Momentum", read=when("optimizer", "sgd"), ge=0, lt=1)
    weight_decay: float = key(0.001, "L2 term of `sgd`, decoupled decay of `adamw`", ge=0, le=10)


class RuleKeys(Keys):
    owner = "rule"

    local_rule: str = key(
        "plain", "`plain`, `fedprox`, `moon`, `fedala`, `sam`, `ditto`, `fedbn` or `fedbabu`",
        plugin="class", names_itself=True, min_length=1,
    )  # fmt: skip
    rule_options: str = key("", "Options of a rule of your own", read=_under())
    fedprox_mu: float = key(0.1, "Weight of the proximal term", read=_under("fedprox"), ge=0, le=1e6)
    moon_mu: float = key(5.0, "Weight of the contrastive loss", read=_under("moon"), ge=0, le=1e6)
    moon_temperature: float = key(0.5, "Temperature of the similarities", read=_under("moon"), gt=0, le=1e6)
    moon_projection: int = key(
        0, "Width of the projection head; 0 keeps the stock architecture", read=_under("moon"), ge=0, le=65_536
    )
    fedala_layers: int = key(1, "Top layers that are adapted", read=_under("fedala"), ge=1, le=100_000)
    fedala_unit: Literal["module", "tensor"] = key("module", "What `fedala-layers` counts", read=_under("fedala"))
    fedala_share: float = key(1.0, "Share of a client's images to adapt on", read=_under("fedala"), gt=0, le=1)
    fedala_eta: float = key(1.0, "Step size of the blending weights", read=_under("fedala"), ge=0, le=1e6)
    fedala_threshold: float = key(
        0.05, "Deviation of ten epochs' losses that ends the first phase", read=_under("fedala"), ge=0, le=1e6
    )
    fedala_max_epochs: int = key(50, "Limit on the first phase", read=_under("fedala"), ge=1, le=10_000)
    sam_radius: float = key(0.01, "Length of the ascent step", read=_under("sam"), ge=0, le=1e3)
    ditto_lambda: float = key(
        0.1, "Pull of the personal model towards the received one", read=_under("ditto"), ge=0, le=1e6
    )
    ditto_epochs: int = key(1, "Epochs of the personal model per round", read=_under("ditto"), ge=1, le=10_000)
    fedbabu_epochs: int = key(
        10, "Fine-tuning epochs before the personalised score", read=_under("fedbabu"), ge=0, le=10_000
    )
