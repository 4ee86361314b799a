"""A photo task for `harden`: a ResNet-18 that tells stop signs from other crops, at 224 pixels."""

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

SIDE = 224
_MIN_SIGN_PIXELS = 40
_CROPS_PER_CLASS = 2  # for each source photo
_EPOCHS = 3
_BATCH_SIZE = 16


def _read_boxes(path, size):
    """Return the rows (centre x, centre y, width, height) of a YOLO label file, in pixels."""
    return np.loadtxt(path, ndmin=2)[:, 1:5] * np.tile(size, 2)


def _sample_crops(photo, boxes, rng):
    """Yield (box, label) for squares around the largest sign, and for squares without a sign."""
    size, sign = np.array(photo.size), boxes[boxes[:, 2].argmax()]
    if sign[2:].max() < _MIN_SIGN_PIXELS:
        return
    for _ in range(_CROPS_PER_CLASS):
        side = min(size.min(), sign[2:].max() * rng.uniform(1.5, 4))
        corner = (sign[:2] - side * rng.uniform(0.35, 0.65, 2)).clip(0, size - side)
        yield (*corner, *(corner + side)), 1
        for _ in range(50):
            side = size.min() * rng.uniform(0.25, 0.6)
            corner = rng.uniform(0, size - side)
            overlaps = np.abs(corner + side / 2 - boxes[:, :2]) < (side + boxes[:, 2:]) / 2
            if not overlaps.all(axis=1).any():
                yield (*corner, *(corner + side)), 0
                break


def make_splits(shared_directory):
    """Return (images, labels) for "train", "tune" and "test", from disjoint source photos."""
    root, rng = shared_directory / "data/detection/stop-signs", np.random.default_rng(0)
    samples = {"train": [], "tune": [], "test": []}
    for path in sorted(root.glob("images/*/*.jpg")):
        split = rng.choice(list(samples), p=[0.6, 0.12, 0.28])
        photo = Image.open(path).convert("RGB")
        boxes = _read_boxes(root / "labels" / path.parent.name / f"{path.stem}.txt", photo.size)
        for box, label in _sample_crops(photo, boxes, rng):
            crop = photo.crop(tuple(map(round, box))).resize((SIDE, SIDE))
            samples[split].append((np.array(crop), label))
    return {
        split: tuple(np.array(part)[order] for part in zip(*pairs, strict=True))
        for split, pairs in samples.items()
        for order in [rng.permutation(len(pairs))]
    }


class _Normalize(nn.Module):
    def __init__(self, config):
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(3, 1, 1))

    def forward(self, batch):
        return (batch - self.mean) / self.std


def export_fine_tuned_model(images, labels, path):
    """Fine-tune the last stage and the head of an ImageNet ResNet-18, and write it as ONNX."""
    torch.manual_seed(0)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2).eval()
    layers = list(resnet.children())
    frozen = nn.Sequential(_Normalize(resnet.pretrained_cfg), *layers[:-3])
    trained = nn.Sequential(*layers[-3:])
    pixels, labels = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels)
    with torch.no_grad():
        features = torch.cat([frozen(batch / 255) for batch in pixels.split(_BATCH_SIZE)])
    optimizer = torch.optim.Adam(trained.parameters(), 2e-4)
    for _ in range(_EPOCHS):
        for indices in torch.randperm(len(labels)).split(_BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(trained(features[indices]), labels[indices]).backward()
            optimizer.step()
    model, example = nn.Sequential(frozen, trained).eval(), (pixels[:2] / 255).contiguous()
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, (example,), path, dynamo=False, dynamic_axes=axes, **names)
