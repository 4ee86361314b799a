"""Small ONNX classifiers for 3x8x8 images, as exporters and ONNX Runtime's tools write them."""

import warnings

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), dtype=np.uint8)
BATCH = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255


class ConvNet(nn.Module):
    """Has a residual, a depthwise and a squeeze-and-excitation layer, and three kinds of pool."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.residual = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU6(), nn.Conv2d(32, 32, 1)
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1), nn.Sigmoid())
        self.branch = nn.Sequential(nn.Conv2d(32, 20, 3, padding=1), nn.LeakyReLU(0.2))
        self.pool = nn.AvgPool2d(2)
        self.head = nn.Sequential(nn.Linear(208, 16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, batch):
        features = self.stem(batch - 0.5)
        features = (features + self.residual(features)).relu()
        features = features * self.gate(features)
        features = self.pool(torch.cat([features, self.branch(features)], dim=1))
        return self.head(features.reshape(features.size(0), -1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 4, stride=4)
        self.token = nn.Parameter(torch.randn(1, 1, 16))
        self.norms = nn.ModuleList(nn.LayerNorm(16) for _ in range(2))
        self.attention = nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.SiLU())
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        count = batch.shape[0]
        tokens = self.patches(batch - 0.5).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(count, -1, -1), tokens], dim=1)
        tokens = tokens + torch.arange(tokens.shape[1], device=batch.device)[:, None] / 10
        heads = self.attention(self.norms[0](tokens)).reshape(count, -1, 3, 2, 8)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        mixed = (query @ key.transpose(2, 3) / 8**0.5).softmax(-1) @ value
        tokens = tokens + mixed.transpose(1, 2).reshape(count, -1, 16)
        return self.head((tokens + self.mlp(self.norms[1](tokens))).mean(1))


def create_module(module_class):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = module_class().eval()
        for weight in module.parameters():
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight)
    return module


def export_module(module, path="model.onnx", batch_size=None):
    axes = None if batch_size else {"image": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        example = (BATCH[: batch_size or 2],)
        torch.onnx.export(
            module, example, path, input_names=["image"], dynamic_axes=axes, dynamo=False
        )
    return path


class CalibrationData(quantization.CalibrationDataReader):
    def __init__(self):
        self._inputs = iter([{"image": BATCH.numpy()}])

    def get_next(self):
        return next(self._inputs, None)


def quantize_model(path, method, **options):
    """Weights have 7 bits, since 8-bit products saturate on some processors."""
    options["reduce_range"] = True
    if method == "dynamic":
        quantization.quantize_dynamic(path, "quantized.onnx", **options)
    else:
        options["quant_format"] = quantization.QuantFormat[method]
        quantization.quantize_static(path, "quantized.onnx", CalibrationData(), **options)
    return "quantized.onnx"


def optimize_model(path, level="ORT_ENABLE_ALL"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = "optimized.onnx"
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return "optimized.onnx"
