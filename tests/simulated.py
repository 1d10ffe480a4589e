"""A simulated accelerator, with which a CPU-only machine tests the accelerator code paths.

It computes on the CPU, and rejects what CUDA or MPS would: mixed devices, NumPy access and float64.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE_TYPE = "lazy"  # a device type that every torch build has, and that nothing else uses
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # indices may stay on the host
# Operations that force a host synchronization.
SYNCHRONIZING = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
}
COUNTS = Counter()


@contextmanager
def count_operations():
    """Yield a dict that, on exit, has the counts of device `operations` and of `reads` (host synchronizations)."""
    before, counts = COUNTS.copy(), {}
    yield counts
    counts.update({name: COUNTS[name] - before[name] for name in ("operations", "reads")})


def is_synchronizing(function, args, kwargs):
    packet = function.overloadpacket
    by_mask = packet in INDEXING and any(torch.is_tensor(index) and index.dtype == torch.bool for index in args[1])
    return (
        packet in SYNCHRONIZING or by_mask or (packet is aten.repeat_interleave and kwargs.get("output_size") is None)
    )


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        assert cpu_tensor.dtype not in (torch.float64, torch.complex128), "MPS has no float64"
        shape = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        with torch.inference_mode(cpu_tensor.is_inference()):
            wrapper = cls._make_wrapper_subclass(cls, *shape, dtype=cpu_tensor.dtype, device=DEVICE_TYPE)
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    def __repr__(self):
        return f"SimulatedTensor({self.cpu_tensor})"

    def tolist(self):
        COUNTS["reads"] += 1
        return self.cpu_tensor.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch_operation(function, args, kwargs or {})


class SimulatedDeviceMode(TorchDispatchMode):
    """Also intercepts factory functions, which have no tensor argument."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch_operation(function, args, kwargs or {})


def dispatch_operation(function, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = list(filter(torch.is_tensor, leaves))
    wrappers = {id(tensor.cpu_tensor): tensor for tensor in tensors if isinstance(tensor, SimulatedTensor)}
    on_device = bool(wrappers)
    if function.overloadpacket is aten.copy_:
        on_device = isinstance(args[0], SimulatedTensor)
    elif wrappers and not (function.overloadpacket in INDEXING and isinstance(args[0], SimulatedTensor)):
        assert all(isinstance(tensor, SimulatedTensor) or not tensor.dim() for tensor in tensors), (
            f"{function} mixes devices"
        )
    for target in (leaf for leaf in leaves if isinstance(leaf, torch.device)):
        on_device = target.type == DEVICE_TYPE

    COUNTS.update(operations=int(on_device), reads=int(bool(wrappers) and is_synchronizing(function, args, kwargs)))

    def wrap_tensor(cpu_tensor):
        # An in-place operation returns its input.
        return wrappers[id(cpu_tensor)] if id(cpu_tensor) in wrappers else SimulatedTensor(cpu_tensor)

    args, kwargs = tree_map_only(SimulatedTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    out = function(*args, **kwargs)
    return tree_map_only(torch.Tensor, wrap_tensor, out) if on_device else out
