"""What can be learnt from trained models. Each name is imported on first use, since most of them need torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedflower.analysis.cka_estimator import LayerSimilarity, cka
    from fedflower.analysis.cka_rounds import RoundSimilarity, compare_kept_models
    from fedflower.analysis.constants import estimate_constants
    from fedflower.analysis.inference import Evaluation, Prediction, evaluate, predict
    from fedflower.analysis.onnx_export import export_onnx

__all__ = [
    "Evaluation",
    "LayerSimilarity",
    "Prediction",
    "RoundSimilarity",
    "cka",
    "compare_kept_models",
    "estimate_constants",
    "evaluate",
    "export_onnx",
    "predict",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("cka_estimator", "cka_rounds", "constants", "inference", "onnx_export"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
