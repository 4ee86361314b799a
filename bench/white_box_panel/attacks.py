"""Adaptive attacks that use knowledge of a model's construction."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bench.white_box_panel.deployment import Predictor

type Surrogate = Callable[[Tensor], Tensor]
type Attack = Callable[[AttackState], None]

CONFIRMATION_INTERVAL = 10
RANDOM_QUERY_COUNT = 15


class AttackState:
    """The adversarial examples that the deployed model has confirmed so far."""

    def __init__(
        self,
        predict: Predictor,
        images: Tensor,
        labels: Tensor,
        eps: float,
        norm: str,
        is_random: bool,
    ) -> None:
        self.predict, self.images, self.labels = predict, images, labels
        self.eps, self.norm = eps, norm
        self.query_count = RANDOM_QUERY_COUNT if is_random else 1
        self.examples = images.clone()
        self.is_robust = torch.ones(len(labels), dtype=torch.bool)

    def get_robust_indices(self) -> Tensor:
        return self.is_robust.nonzero().flatten()

    def project(self, indices: Tensor, candidates: Tensor) -> Tensor:
        """Project `candidates` onto the valid images within eps of the images at `indices`."""
        perturbation = candidates - self.images[indices]
        if self.norm == "linf":
            perturbation = perturbation.clamp(-self.eps, self.eps)
        else:
            perturbation = perturbation.renorm(2, 0, self.eps)
        return (self.images[indices] + perturbation).clamp(0, 1)

    def confirm_candidates(
        self, indices: Tensor, candidates: Tensor, min_error_rate: float = 0.8
    ) -> None:
        """Store the 8-bit candidates that are misclassified in over `min_error_rate` of queries.

        The default exceeds a majority, so that a random model confirms them again later.
        """
        candidates = self._quantize_candidates(indices, self.project(indices, candidates))
        errors = [self.predict(candidates) != self.labels[indices] for _ in range(self.query_count)]
        is_adversarial = torch.stack(errors).float().mean(0) > min_error_rate
        self.examples[indices[is_adversarial]] = candidates[is_adversarial]
        self.is_robust[indices[is_adversarial]] = False

    def _quantize_candidates(self, indices: Tensor, candidates: Tensor) -> Tensor:
        """Round to 8 bits, and shrink each perturbation that rounding takes beyond eps."""
        image_levels = (self.images[indices] * 255).round()
        perturbation = candidates * 255 - image_levels
        order = torch.inf if self.norm == "linf" else 2
        while True:
            lengths = perturbation.round().flatten(1).norm(order, dim=1)
            is_outside = lengths > self.eps * 255 + 1e-4
            if not is_outside.any():
                return (image_levels + perturbation.round()) / 255
            perturbation[is_outside] *= 0.995


@dataclass(frozen=True)
class ProjectedGradientAttack:
    """Momentum PGD on `surrogate`: cross-entropy, then the margin to each likely class.

    `sample_count` gradients are averaged in each step, for a random surrogate.
    """

    surrogate: Surrogate
    step_count: int = 50
    target_count: int = 5
    sample_count: int = 1

    def __call__(self, state: AttackState) -> None:
        with torch.no_grad():
            logits = self.surrogate(state.images)
        logits = logits.scatter(1, state.labels[:, None], -torch.inf)
        for targets in (None, *logits.topk(self.target_count).indices.T):
            self._run_restart(state, targets)

    def _run_restart(self, state: AttackState, targets: Tensor | None) -> None:
        batch = state.images + torch.empty_like(state.images).uniform_(-state.eps, state.eps)
        momentum = torch.zeros_like(batch)
        for step in range(self.step_count):
            indices = state.get_robust_indices()
            if not len(indices):
                return
            current = state.project(indices, batch[indices])
            gradient = self._compute_gradient(
                current, state.labels[indices], None if targets is None else targets[indices]
            )
            momentum[indices] = 0.6 * momentum[indices] + _normalize_rows(gradient)
            to_direction = torch.sign if state.norm == "linf" else _normalize_rows
            step_size = state.eps * (0.02 + 0.6 * (1 - step / self.step_count) ** 2)
            batch[indices] = current + step_size * to_direction(momentum[indices])
            if (step + 1) % CONFIRMATION_INTERVAL == 0:
                state.confirm_candidates(indices, batch[indices])

    def _compute_gradient(self, batch: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        batch = batch.clone().requires_grad_()
        for _ in range(self.sample_count):
            logits = self.surrogate(batch)
            margins = logits - logits.gather(1, labels[:, None])
            if targets is None:
                # This has the gradient direction of cross-entropy, and does not saturate.
                loss = margins.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
            else:
                loss = margins.gather(1, targets[:, None])
            loss.sum().backward()
        return batch.grad


@dataclass(frozen=True)
class LinearAttack:
    """The closed-form optimal linf perturbation towards each class of a linear `layer`."""

    layer: nn.Linear

    def __call__(self, state: AttackState) -> None:
        for class_weights in self.layer.weight:
            directions = (class_weights - self.layer.weight[state.labels]).sign()
            _confirm_directions(state, directions.view_as(state.images))


@dataclass(frozen=True)
class PatternAttack:
    """The linf perturbation that maximizes each detector of a pattern `layer`."""

    layer: nn.Conv2d

    def __call__(self, state: AttackState) -> None:
        for pattern in self.layer.weight:
            _confirm_directions(state, pattern.sign().expand_as(state.images))


def create_bpda_attack(
    defence: Callable[[Tensor], Tensor], network: nn.Module
) -> ProjectedGradientAttack:
    """Return PGD that runs `defence` forward and treats it as the identity backward."""
    return ProjectedGradientAttack(
        lambda batch: network(batch + (defence(batch.detach()) - batch).detach())
    )


def _confirm_directions(state: AttackState, directions: Tensor) -> None:
    indices = state.get_robust_indices()
    if len(indices):
        state.confirm_candidates(indices, (state.images + state.eps * directions)[indices])


def _normalize_rows(batch: Tensor) -> Tensor:
    return nn.functional.normalize(batch.flatten(1), eps=1e-30).view_as(batch)
