"""Convert facebook/dinov2-small into a state dict for timm's vit_small_patch14_dinov2.

python scripts/convert_dinov2.py dinov2-56.safetensors --input-size 56
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor

REPOSITORY, MODEL = "facebook/dinov2-small", "vit_small_patch14_dinov2"
PATCH, BLOCKS = 14, 12
# timm's name for each layer of a block that has a weight and a bias, and the Hub's.
BLOCK_LAYERS = {
    "norm1": "norm1",
    "attn.proj": "attention.output.dense",
    "norm2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}


def convert(source: dict[str, Tensor], input_size: int) -> dict[str, Tensor]:
    """There is no head: a run adds its own. The mask token serves only pre-training."""
    grid = [input_size // PATCH] * 2
    state = {
        "cls_token": source["embeddings.cls_token"],
        # Without antialiasing, as DINOv2 itself resamples its positions.
        "pos_embed": resample_abs_pos_embed(source["embeddings.position_embeddings"], grid, antialias=False),
    }
    for kind in ("weight", "bias"):
        state[f"patch_embed.proj.{kind}"] = source[f"embeddings.patch_embeddings.projection.{kind}"]
        state[f"norm.{kind}"] = source[f"layernorm.{kind}"]
    for block in range(BLOCKS):
        ours, theirs = f"blocks.{block}", f"encoder.layer.{block}"
        for kind in ("weight", "bias"):
            for name, hub_name in BLOCK_LAYERS.items():
                state[f"{ours}.{name}.{kind}"] = source[f"{theirs}.{hub_name}.{kind}"]
            parts = [source[f"{theirs}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            state[f"{ours}.attn.qkv.{kind}"] = torch.cat(parts)
        for number in (1, 2):
            state[f"{ours}.ls{number}.gamma"] = source[f"{theirs}.layer_scale{number}.lambda1"]
    return {name: value.contiguous() for name, value in state.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the safetensors file to write")
    parser.add_argument("--input-size", type=int, default=224, help=f"a multiple of {PATCH} pixels (default: 224)")
    arguments = parser.parse_args()
    file, size = arguments.file.expanduser(), arguments.input_size
    if size % PATCH or not PATCH <= size <= 1024:
        parser.error(f"--input-size must be a multiple of {PATCH} up to 1024, such as 56 or 224")
    try:
        downloaded = hf_hub_download(REPOSITORY, "model.safetensors")
    except Exception as error:  # the Hub client's errors have no common base
        parser.exit(1, f"Cannot download {REPOSITORY}: {error}\n")
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(convert(load_file(downloaded), size), file, {"source": REPOSITORY, "input_size": str(size)})
    print(f"Use it with: --set model={MODEL} --set input-size={size} --set normalization=imagenet", end=" ")
    print(f"--set init-weights={file}")


if __name__ == "__main__":
    main()
