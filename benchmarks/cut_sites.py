"""Cuts twelve imbalanced sites from CIFAR-10, as a folder per site and class.

    python -m benchmarks.cut_sites uoft-cs/cifar10 sites --images 6000

The commonest class has ten times the images of the rarest, the sites' weights span 1 to 8, and each class is dealt by a
Dirichlet draw with alpha 1.
"""

import argparse
from pathlib import Path

import datasets
import numpy as np

SITES = ["alder", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew"]


def cut_sites(dataset: str, out: Path, images: int, seed: int) -> None:
    train = datasets.load_dataset(dataset, split="train").cast_column("img", datasets.Image(decode=False))
    labels, classes, rng = np.array(train["label"]), train.features["label"].names, np.random.default_rng(seed)
    prior, weights = np.geomspace(1, 0.1, len(classes)), rng.permutation(np.geomspace(1, 8, len(SITES)))
    for label, name in enumerate(classes):
        rows = np.flatnonzero(labels == label)[: round(images * prior[label] / prior.sum())]
        shares = rng.dirichlet(np.ones(len(SITES))) * weights
        for row, site in zip(rows.tolist(), rng.choice(SITES, len(rows), p=shares / shares.sum()), strict=True):
            content = train[row]["img"]["bytes"]
            (folder := out / site / name).mkdir(parents=True, exist_ok=True)
            (folder / f"{row}.{'png' if content[1:4] == b'PNG' else 'jpg'}").write_bytes(content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    cut_sites(**vars(parser.parse_args()))
