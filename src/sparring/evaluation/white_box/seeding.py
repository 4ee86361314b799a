"""Reproducible randomness inside a user's model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators, and restore the caller's state afterwards."""
    accelerators = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(accelerators):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            torch.cuda.set_rng_state(
                torch.Generator(accelerator).manual_seed(seed).get_state(), accelerator
            )
        yield
