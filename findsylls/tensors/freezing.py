"""A base class for networks that stay in eval mode while frozen."""

from typing import Self

from torch import nn


class EvalWhenFrozen(nn.Module):
    """Ignores a parent module's `train()` unless a parameter requires a gradient."""

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and any(weight.requires_grad for weight in self.parameters()))
