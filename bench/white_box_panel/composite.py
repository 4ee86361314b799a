"""A model that combines the outputs of several networks."""

from collections.abc import Callable

from torch import Tensor, nn


class Composite(nn.Module):
    """Apply each of `members` to the batch, and pass their outputs to `combine`."""

    def __init__(self, combine: Callable[..., Tensor | tuple[Tensor, ...]], *members: nn.Module):
        super().__init__()
        self.combine, self.members = combine, nn.ModuleList(members)

    def forward(self, batch: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.combine(*[member(batch) for member in self.members])
