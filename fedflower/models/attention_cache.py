"""LeViT, TinyViT and their kin in timm keep their attention biases from one evaluation to the next.

Here weights change under a model that stays in evaluation mode, so what they keep would be another model's.
"""

from functools import partial
from typing import Any

import torch
from torch import nn


def without_attention_cache(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if hasattr(module, "attention_bias_cache") and hasattr(module, "attention_bias_idxs"):
            module.get_attention_biases = partial(_present_biases, module)  # type: ignore[assignment]
    return model


def _present_biases(module: Any, device: torch.device) -> torch.Tensor:
    return module.attention_biases[:, module.attention_bias_idxs]
