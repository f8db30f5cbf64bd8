"""Learning-rate schedules."""

import math

from fedflower.config import Config


def learning_rate(config: Config, server_round: int, step: int, steps_per_round: int) -> float:
    """The rate for a round (from 1) and a step within it (from 0)."""
    if config.lr_schedule == "exponential":
        return config.learning_rate * config.lr_decay ** (server_round - 1)
    steps_so_far = (server_round - 1) * steps_per_round + step + 1
    if config.lr_schedule == "inverse-step":
        return config.learning_rate / steps_so_far
    all_steps = (config.schedule_rounds or config.num_server_rounds) * steps_per_round
    warmup = min(config.warmup_steps, all_steps / 10)
    if steps_so_far < warmup:
        return config.learning_rate * steps_so_far / warmup
    progress = min(1.0, (steps_so_far - warmup) / (all_steps - warmup))
    return config.learning_rate * 0.5 * (1 + math.cos(math.pi * progress))
