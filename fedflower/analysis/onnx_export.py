"""A run's model as an ONNX file, with its preprocessing inside."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.analysis.photo_fitting import fitted
from fedflower.analysis.run_data import as_run
from fedflower.base.errors import InputError, RunError
from fedflower.models.linear_head import LinearHead
from fedflower.models.stored import load_model, novelty_of, preprocessor
from fedflower.ridge.novelty import Novelty
from fedflower.runs.outputs import write_output
from fedflower.runs.reader import Run

_TOLERANCE = 1e-3


class _WithPreprocessing(nn.Module):
    mean: Tensor
    std: Tensor
    resizing: Tensor
    novelty_head: Tensor
    whitening: Tensor
    novelty: Novelty | None
    head: LinearHead | None

    def __init__(self, model: nn.Module, run: Run, best: bool) -> None:
        super().__init__()
        self.fit, (self.novelty, self.head) = run.config.image_fit, novelty_of(run, model, best) or (None, None)
        if self.novelty:
            self.register_buffer("novelty_head", torch.from_numpy(self.novelty.head))
            self.register_buffer("whitening", torch.from_numpy(self.novelty.whitening))
        self.model, self.side, self.input_size = model, run.info["image_size"], run.info["input_size"]
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(run.info["normalization"][name]).view(1, 3, 1, 1))
        # Resizing is linear in each axis. As two products, it comes out the same in every ONNX runtime.
        size, shrinks = (self.side, self.input_size), self.side > self.input_size
        resizing = functional.interpolate(torch.eye(self.side)[None, None], size, mode="bilinear", antialias=shrinks)
        self.register_buffer("resizing", resizing[0, 0])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        images = (fitted(images, self.side, self.fit) - self.mean) / self.std
        if self.side != self.input_size:
            images = self.resizing.T @ images @ self.resizing
        if not (self.novelty and self.head):
            return (logits := self.model(images)), logits.softmax(1)
        features, logits = self.head.features_and_logits(self.model, images)
        scores = (features @ self.novelty_head).amax(1) / (features @ self.whitening).square().sum(1).sqrt().clamp(
            min=1e-15
        )
        return logits, logits.softmax(1), scores < max(self.novelty.threshold, -1e30)


def export_onnx(run: Run | str | Path, file: str | Path, best: bool = False) -> Path:
    """Write the model, once onnxruntime has given the logits that `predict` works from.

    The input `images` is N x 3 x H x W floats in 0..1, of any size.
    """
    run, file = as_run(run), Path(file).expanduser()
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Exporting needs the extra `onnx`. In fedflower's folder, run: pip install '.[onnx]'")
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise InputError(f"{file} must be a file whose name ends in .onnx.")
    model, side = load_model(run, best=best), run.info["image_size"]
    content = _converted(_WithPreprocessing(model, run, best).eval(), run)

    import onnxruntime

    pixels = torch.randint(256, (3, 3, side, side), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(preprocessor(run).test(pixels)).numpy()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (found,) = session.run(["logits"], {"images": (pixels / 255).numpy()})
    if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE * max(1, np.abs(expected).max())):
        raise RunError(f"The ONNX model's logits differ by {np.abs(found - expected).max():.2g}. Nothing was written.")
    write_output(file, content)
    return file


def _converted(model: _WithPreprocessing, run: Run) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # they concern the exporter's insides
        try:
            program = torch.onnx.export(
                model,
                (torch.zeros(2, 3, model.side + 5, model.side + 9),),
                input_names=["images"],
                output_names=["logits", "probabilities", *["unknown"] * bool(model.novelty)],
                dynamic_shapes=({axis: torch.export.Dim(name) for axis, name in ((0, "N"), (2, "H"), (3, "W"))},),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise InputError(f"PyTorch cannot export {run.config.model} to ONNX: {cause}") from None
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props["classes"] = json.dumps(run.info["classes"])
    program.model.metadata_props["image_fit"] = run.config.image_fit
    return bytes(program.model_proto.SerializeToString())
