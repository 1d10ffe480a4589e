"""The optimizer of the taggers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class MuonAdamW(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for parameter groups with `use_muon`, and AdamW for the others.

    In a short run, Muon on the hidden matrices gains about two points of boundary F1 over AdamW. torch's own Muon
    works in bfloat16, which most CPUs only emulate, and on one matrix at a time.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0, "use_muon": False, "step": 0})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    group["step"] += 1
                    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                    (self._step_muon if group["use_muon"] else self._step_adam)(weights, group)
        return loss

    def _get_buffers(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def _step_muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        for shape, matrices in by_shape.items():
            gradients, momenta = [matrix.grad for matrix in matrices], self._get_buffers(matrices, "momentum")
            torch._foreach_lerp_(momenta, gradients, 0.05)
            updates = _orthogonalize(torch.stack(gradients).lerp_(torch.stack(momenta), 0.95))
            # This scale gives the updates the RMS of AdamW's, so that one learning rate serves both.
            torch._foreach_sub_(matrices, updates.unbind(), alpha=group["lr"] * 0.2 * max(shape) ** 0.5)

    def _step_adam(self, weights: list[Any], group: dict[str, Any]) -> None:
        gradients, (beta1, beta2) = [weight.grad for weight in weights], (0.9, 0.98)
        means, variances = self._get_buffers(weights, "mean"), self._get_buffers(weights, "variance")
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_lerp_(variances, torch._foreach_mul(gradients, gradients), 1 - beta2)
        scale = (1 - beta2 ** group["step"]) ** 0.5 / (1 - beta1 ** group["step"])
        denominators = torch._foreach_add(torch._foreach_sqrt(variances), 1e-8)
        torch._foreach_addcdiv_(weights, means, denominators, -group["lr"] * scale)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz iterations on (batch, row, column) matrices."""
    if matrices.size(1) > matrices.size(2):
        return _orthogonalize(matrices.mT).mT.contiguous()
    matrices = F.normalize(matrices.flatten(1), dim=1).view(matrices.shape)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
