"""Where a run computes, and how."""

from typing import Literal

from fedflower.config.keys.declaration import MAX_CLIENTS, Keys, Role, key


class ExecutionKeys(Keys):
    owner = "execution"

    device: Literal["auto", "cpu", "cuda"] = key("auto", "Where models train", Role.OPERATION)
    precision: Literal["float32", "bf16", "float64"] = key("float32", "`bf16` autocasts; `float64` is for checks")
    fast_path: bool = key(True, "Skip work on padding; the mathematics is the same")
    threads: int = key(1, "Threads per worker; the rounding of sums depends on it", Role.OPERATION, ge=1, le=1024)
    workers: int = key(
        0, "Ray workers that `fedflower run` starts; 0 sizes them to the machine", Role.OPERATION, ge=0, le=4096
    )
    transport: Literal["auto", "arrays"] = key(
        "auto", "`arrays` sends models by value even where a disk is shared", Role.OPERATION
    )
    resident: Literal["auto", "on", "off"] = key(
        "auto", "Gossip's models stay in the workers between rounds; `auto` on GPUs that hold them", Role.OPERATION
    )
    cohort_size: int = key(0, "Clients that a worker trains as one batch; 0 chooses", ge=0, le=MAX_CLIENTS)
    checkpoint_seconds: float = key(
        0.0,
        "Least time between checkpoints; above 0, the next round need not wait for one",
        Role.OPERATION,
        ge=0,
        le=1e9,
    )
