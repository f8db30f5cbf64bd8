"""Spoils a set of photos, and counts what `fedflower audit` finds.

    python -m benchmarks.audit_rates pacs.parquet

The file has the columns img, label and site. A twentieth of the labels change at random, and as many other images get a
copy at a random site, resized by 0.3 to 1.5 and saved at a JPEG quality of 30 to 90.
"""

import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fedflower.audit.copies import short_hashes_of
from fedflower.audit.findings import LIKELY
from fedflower.data.decode import Decoding, decode


def copy_of(content: bytes, rng: np.random.Generator) -> bytes:
    image, factor, stream = Image.open(io.BytesIO(content)), rng.uniform(0.3, 1.5), io.BytesIO()
    size = round(factor * image.width), round(factor * image.height)
    image.convert("RGB").resize(size).save(stream, "JPEG", quality=int(rng.integers(30, 91)))
    return stream.getvalue()


def measure(file: str) -> None:
    table, rng = pd.read_parquet(file), np.random.default_rng(0)
    count, classes = len(table) // 20, set(table.label)
    changed, copied = rng.permutation(len(table))[: 2 * count].reshape(2, -1)
    table["img"] = [{"bytes": cell["bytes"], "path": f"image-{row}"} for row, cell in enumerate(table.img)]
    table.loc[changed, "label"] = [rng.choice(sorted(classes - {label})) for label in table.label[changed]]
    copies = table.loc[copied].assign(site=rng.choice(sorted(set(table.site)), count))
    copies["img"] = [{"bytes": copy_of(cell["bytes"], rng), "path": cell["path"]} for cell in copies.img]
    with tempfile.TemporaryDirectory() as scratch:
        pd.concat([table, copies]).to_parquet(spoilt := Path(scratch, "spoilt.parquet"), index=False)
        command = [
            sys.executable,
            "-m",
            "fedflower",
            "audit",
            "--set",
            f"dataset={spoilt}",
            "--out",
            f"{scratch}/audit",
        ]
        subprocess.run(command, check=True)
        found = json.loads(Path(scratch, "audit", "audit.json").read_text())

    def row_of(name: str) -> int:
        return int(re.findall(r"image-(\d+)", name)[0])

    is_changed = np.isin([row_of(each["file"]) for each in found["suspect_labels"]], changed)
    likely = sum(each["doubt"] >= LIKELY for each in found["suspect_labels"])
    print(f"Of {count} changed labels, {is_changed[:count].sum()} are among as many top suspects.")
    print(f"{likely} labels count as likely wrong, and {is_changed[:likely].sum()} of those were changed.")
    groups = [set(map(row_of, files)) for files in found["duplicates"]]
    print(f"Of {count} copies, {sum(len(rows) == 1 for rows in groups)} are found.")
    print(f"{sum(len(rows) > 1 for rows in groups)} lists name distinct pictures.")

    def short(cells: pd.Series) -> set[bytes]:
        return short_hashes_of(decode(cell["bytes"], Decoding(224, "pad", "auto")).pixels for cell in cells)

    originals = short(table.img)
    print(f"Between devices, {len(originals & short(copies.img))} copies would be found,", end=" ")
    print(f"and {len(table) - len(originals)} distinct pictures have another's hash.")


if __name__ == "__main__":
    measure(sys.argv[1])
