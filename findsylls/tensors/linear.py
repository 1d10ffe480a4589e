"""A linear layer that uses AVX-512 on any vendor's CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import padded
from findsylls.tensors import dsp


class Linear(nn.Linear):
    """Runs large float32 products as oneDNN convolutions, since MKL, torch's default, uses no AVX-512 on AMD."""

    __constants__ = [*nn.Linear.__constants__, "has_avx512", "min_multiplications"]
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    min_multiplications = 30_000_000  # below it, compiling a kernel for the shape costs more than it saves

    def forward(self, input: Tensor) -> Tensor:
        if padded.is_tracing() or torch.jit.is_tracing() or not self._should_use_convolution(input):
            return F.linear(input, self.weight, self.bias)
        # Dilation has no effect on a kernel of size 1, but without it single-threaded torch dispatches to MKL.
        rows = dsp.convolve(input.reshape(1, -1, self.in_features), self.weight[..., None], self.bias, 1, 0, 2)
        return rows.reshape(list(input.shape[:-1]) + [self.out_features])

    def _should_use_convolution(self, input: Tensor) -> bool:
        is_large = input.numel() * self.out_features >= self.min_multiplications
        return is_large and self.has_avx512 and input.is_cpu and input.dtype == torch.float32


def convert_linear_layers[Module: nn.Module](module: Module) -> Module:
    """Convert every `nn.Linear` in `module` to `Linear`, in place."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
    return module
