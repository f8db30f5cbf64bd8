"""Image folders."""

import numpy as np
from PIL import Image


def write_images(folder, counts, size):
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (size, size, 3), dtype=np.uint8)).save(folder / name / f"{index}.png")
    return str(folder)
