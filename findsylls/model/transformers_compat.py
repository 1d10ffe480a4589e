"""Compatibility with a parent `transformers.PreTrainedModel`.

Such a parent reinitializes every submodule that lacks the flag `_is_hf_initialized`. Its `from_pretrained` also builds
on the meta device, and leaves uninitialized each tensor that the checkpoint lacks: non-persistent buffers, and all of
a syllabifier that was added to a published model.
"""

import torch
from torch import Tensor, nn

from findsylls.model.config import get_constructor_arguments

_INITIALIZED_FLAG = "_is_hf_initialized"


class TransformersCompatibleModule(nn.Module):
    """Flags its submodules as initialized, and restores the tensors that the parent leaves uninitialized."""

    __jit_unused_properties__ = [_INITIALIZED_FLAG]
    __jit_ignored_attributes__ = ["_initial_tensors"]

    def _prepare_for_transformers(self) -> None:
        for module in self.modules():
            if module is not self:
                setattr(module, _INITIALIZED_FLAG, True)
        self._initial_tensors: dict[str, Tensor] = {}
        if torch.get_default_device().type == "meta":
            for stage in self.children():
                _materialize_stage(stage)
            self._initial_tensors = dict(self.named_parameters()) | dict(self.named_buffers())

    @property
    def _is_hf_initialized(self) -> bool:
        """The parent reads this flag after loading its checkpoint, so the getter restores the missing tensors."""
        if self._initial_tensors and torch.get_default_device().type != "meta":
            with torch.no_grad():
                for name, tensor in (*self.named_parameters(), *self.named_buffers()):
                    if name in self._initial_tensors and not self._initial_tensors[name].is_meta:
                        if not getattr(tensor, _INITIALIZED_FLAG, False):
                            tensor.copy_(self._initial_tensors[name])
                        tensor.requires_grad_(self._initial_tensors[name].requires_grad)
            self._initial_tensors = {}
        return True

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, _: bool) -> None:
        pass


def _materialize_stage(stage: nn.Module) -> None:
    """Replace the meta tensors of a stage by rerunning its constructor on the CPU."""
    if not any(tensor.is_meta for tensor in (*stage.parameters(), *stage.buffers())):
        return
    arguments = get_constructor_arguments(stage)
    for value in arguments.values():
        if isinstance(value, nn.Module):
            _materialize_stage(value)
    if not any(value is ... for value in arguments.values()):
        with torch.device("cpu"):
            rebuilt = type(stage)(**arguments)
        stage._parameters, stage._buffers = rebuilt._parameters, rebuilt._buffers
        for name in stage._modules.keys() & rebuilt._modules.keys():
            stage._modules[name] = rebuilt._modules[name]
        for module in stage.modules():
            setattr(module, _INITIALIZED_FLAG, True)
