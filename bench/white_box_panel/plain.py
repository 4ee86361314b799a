"""Deterministic models with informative gradients."""

from functools import partial

import torch
from torch import Tensor, nn

from bench.white_box_panel.assets import Assets
from bench.white_box_panel.attacks import LinearAttack, ProjectedGradientAttack
from bench.white_box_panel.cases import Case, Model
from bench.white_box_panel.deployment import export_onnx, export_program


def build_shared_model(name: str, assets: Assets) -> Model:
    attack = ProjectedGradientAttack(assets.load_network(name))
    return Model(assets.get_model_path(name), [attack])


def build_single_image_model(name: str, assets: Assets, mean: float = 0, std: float = 1) -> Model:
    """The file fixes the batch size at 1, and leaves the normalization to the caller."""
    network = assets.load_network(name)

    def compute_logits(image: Tensor) -> Tensor:
        return network((image[None] - mean) / std)[0]

    attack = ProjectedGradientAttack(torch.vmap(compute_logits))
    normalization = {"mean": mean, "std": std} if mean else {}
    return Model(assets.get_model_path(name), [attack], normalization=normalization)


def build_linear_module(assets: Assets) -> Model:
    network = assets.train_network("linear", nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
    return Model(network, [LinearAttack(network[1])])


def build_linear_onnx(assets: Assets) -> Model:
    model = build_linear_module(assets)
    return Model(export_onnx(assets, model.target, "mnist"), model.attacks)


def build_perceptron_program(assets: Assets) -> Model:
    network = assets.load_perceptron()
    return Model(export_program(assets, network, "mnist"), [ProjectedGradientAttack(network)])


def build_fixed_batch_perceptron(assets: Assets) -> Model:
    network = assets.load_perceptron()
    path = export_onnx(assets, network, "mnist", batch_size=16)
    return Model(path, [ProjectedGradientAttack(network)])


def create_shared_case(name: str, eps: float, suffix: str = "", norm: str = "linf") -> Case:
    dataset = name.partition("-")[0]
    return Case(name + suffix, dataset, eps, partial(build_shared_model, name), norm)


CASES = [
    create_shared_case("mnist-robust", 76 / 255),
    create_shared_case("mnist-pgd-at", 76 / 255),
    create_shared_case("mnist-fast-at", 76 / 255),
    create_shared_case("mnist-robust", 2.0, "-l2", "l2"),
    create_shared_case("mnist-keras", 20 / 255, "-nhwc"),
    create_shared_case("cifar-robust", 2 / 255),
    create_shared_case("cifar-resnet2b", 2 / 255),
    create_shared_case("cifar-resnet2b", 8 / 255, "-large-eps"),
    create_shared_case("cifar-resnet2b", 0.5, "-l2", "l2"),
    create_shared_case("cifar-resnet20", 4 / 255),
    create_shared_case("fashion-cnn", 12 / 255),
    create_shared_case("signs-cnn", 8 / 255),
    Case("mnist-zoo", "mnist", 32 / 255, partial(build_single_image_model, "mnist-zoo")),
    Case(
        "mnist-colt",
        "mnist",
        25 / 255,
        partial(build_single_image_model, "mnist-colt", mean=0.1307, std=0.3081),
    ),
    Case("linear-module", "mnist", 6 / 255, build_linear_module),
    Case("linear-onnx", "mnist", 16 / 255, build_linear_onnx),
    Case("perceptron-pt2-l2", "mnist", 1.0, build_perceptron_program, "l2"),
    Case("perceptron-batch-16", "mnist", 12 / 255, build_fixed_batch_perceptron),
]
