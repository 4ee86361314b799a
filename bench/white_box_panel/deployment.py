"""Export modules to model files, and query a deployed model without Sparring."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from bench.white_box_panel.assets import IMAGE_SHAPES, Assets

type Predictor = Callable[[Tensor], Tensor]


def export_onnx(
    assets: Assets,
    module: nn.Module,
    dataset: str,
    output_names: tuple[str, ...] = ("scores",),
    batch_size: int | None = None,
) -> Path:
    """Write `module` as an ONNX file, whose batch axis is dynamic unless `batch_size` is given."""
    path = assets.output_directory / "model.onnx"
    dynamic_axes = {name: {0: "batch"} for name in ("image", *output_names)}
    # The TorchScript exporter is deprecated, but needs no further package.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.rand(batch_size or 2, *IMAGE_SHAPES[dataset]),),
            path,
            input_names=["image"],
            output_names=list(output_names),
            dynamic_axes=None if batch_size else dynamic_axes,
            opset_version=20,
            dynamo=False,
        )
    return path


def export_program(assets: Assets, module: nn.Module, dataset: str) -> Path:
    """Write `module` as a .pt2 file with a dynamic batch axis."""
    path = assets.output_directory / "model.pt2"
    example = torch.rand(4, *IMAGE_SHAPES[dataset])
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module.eval(), (example,), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path)
    return path


def create_predictor(target: nn.Module | Path) -> Predictor:
    """Return a function from an NCHW batch to the labels that `target` predicts."""
    if isinstance(target, Path) and target.suffix == ".onnx":
        return _create_onnx_predictor(target)
    module = torch.export.load(target).module() if isinstance(target, Path) else target.eval()
    return torch.no_grad()(lambda batch: module(batch).argmax(1))


def _create_onnx_predictor(path: Path) -> Predictor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    (model_input,) = session.get_inputs()
    batch_size = model_input.shape[0] if isinstance(model_input.shape[0], int) else 1

    def predict_label(image: np.ndarray) -> int:
        """Query `image` alone, since some graphs' outputs depend on the rest of the batch."""
        if model_input.shape[-1] in (1, 3):
            image = image.transpose(1, 2, 0)
        output = session.run(None, {model_input.name: np.stack([image] * batch_size)})[0][0]
        return int(output.argmax() if output.ndim else output)

    return lambda batch: torch.tensor([predict_label(image) for image in batch.numpy()])
