"""python -m benchmarks.feature_pass DATASET [MODEL...]: a frozen backbone's features, against a plain timm loop."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import timm
import torch

from fedflower.base import machine
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Worker
from fedflower.models.names import timm_name, timm_weights

_PLAIN_BATCH = 32


def contenders(config: Config, images: int, precisions: list[str]) -> dict[str, Callable[[], object]]:
    """All start from the same decoded pixels, and use all cores."""
    inputs, name, rows = Inputs.load(config), str(timm_name(config.model)), np.arange(images)
    assert inputs.dataset is not None
    split, size = inputs.dataset.train, {"img_size": inputs.image_size} if timm_weights(name).fixed_input_size else {}
    model = timm.create_model(name, pretrained=True, num_classes=0, **size).eval()
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in inputs.normalization)

    @torch.no_grad()
    def plain() -> object:
        torch.set_num_threads(machine.cores())
        pixels = torch.from_numpy(split.images[rows]).permute(0, 3, 1, 2).contiguous()
        return [model((batch / 255 - mean) / std) for batch in pixels.split(_PLAIN_BATCH)]

    def ours(precision: str) -> Callable[[], object]:
        own = Inputs.load(config.replace(precision=precision))
        worker = Worker(own.config, Experiment.prepare(own, own.classes).network, inputs.dataset, *own.normalization)
        return lambda: worker.features.computed(split, rows, machine.cores())

    return {"plain": plain} | {precision: ours(precision) for precision in precisions}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("models", nargs="*", default=["resnet18.a1_in1k", "dinov2-small"])
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--bf16", action="store_true", help="also in bf16, which needs a processor that has it")
    arguments = parser.parse_args()
    for name in arguments.models:
        base = Config.parse({"dataset": arguments.dataset, "model": name, "train-only": "head", "device": "cpu"})
        runs = contenders(base, arguments.images, ["float32", *["bf16"] * arguments.bf16])
        seconds: dict[str, list[float]] = {each: [] for each in runs}
        for _ in range(4):
            for each, run in runs.items():
                began = time.perf_counter()
                run()
                seconds[each].append(time.perf_counter() - began)
        rates = {each: arguments.images / median(times[1:]) for each, times in seconds.items()}
        print(
            name,
            *(f"{each}: {rate:.1f} images/s, {rate / rates['plain']:.2f}x" for each, rate in rates.items()),
            sep="; ",
        )
