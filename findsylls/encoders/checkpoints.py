"""Strict loading of published checkpoints with transformers or fairseq key names, without running their code."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from findsylls import InputError
from findsylls.io.download import MissingFileError, fetch_file

_STANDARD_FILES = ("model.safetensors", "pytorch_model.bin")  # only these come with a config.json
_PUBLISHED_FILES = ("sylber.ckpt", "vg-hubert-syllable.pth")
_SUPPORTED_SETTINGS: dict[str, tuple] = {  # the first value is the default
    "model_type": ("hubert", "wav2vec2", "wavlm", "s5hubert"),
    "hidden_act": ("gelu",),
    "feat_extract_activation": ("gelu",),
    "layer_norm_eps": (1e-5,),
    "conv_pos_batch_norm": (False,),
    "adapter_attn_dim": (None,),
}
_CONTAINER_KEYS = ("dual_encoder", "audio_encoder", "model", "state_dict")
_FIRST_TENSOR = "feature_extractor.conv_layers.0."
_RENAMES = [
    # From fairseq to transformers.
    (r"(conv_layers\.\d+)\.0\.", r"\1.conv."),
    (r"(conv_layers\.\d+)\.2\.(1\.)?", r"\1.layer_norm."),
    (r"^layer_norm\.", "feature_projection.layer_norm."),
    (r"^post_extract_proj\.", "feature_projection.projection."),
    (r"^(encoder\.)?pos_conv\.0\.", "encoder.pos_conv_embed.conv."),
    (r"self_attn_layer_norm", "layer_norm"),
    (r"self_attn\.", "attention."),
    (r"\.fc1\.", ".feed_forward.intermediate_dense."),
    (r"\.fc2\.", ".feed_forward.output_dense."),
    (r"relative_attention_bias", "rel_attn_embed"),
    (r"grep_linear", "gru_rel_pos_linear"),
    (r"grep_a", "gru_rel_pos_const"),
    # From transformers to SpeechEncoder.
    (r"^feature_extractor\.conv_layers\.0\.", "convolutions.first."),
    (r"^feature_extractor\.conv_layers\.(\d+)", lambda match: f"convolutions.rest.{int(match[1]) - 1}"),
    (r"^feature_projection\.layer_norm", "projection_norm"),
    (r"^feature_projection\.projection", "projection"),
    (r"^encoder\.pos_conv_embed\.conv", "position"),
    (r"parametrizations\.weight\.original0", "weight_g"),
    (r"parametrizations\.weight\.original1", "weight_v"),
    (r"^encoder\.layer_norm", "norm"),
    (r"^encoder\.layers", "blocks"),
]


@dataclass
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    architecture: dict[str, Any]
    normalize: bool

    def get_state_dict(self, template: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a tensor for every key of `template`, with its shape and dtype, or raise an `InputError`."""
        state_dict = {}
        for name, expected in template.items():
            try:
                tensor = self._get_tensor(name)
            except KeyError as missing:
                raise InputError(f"{self.path}: the checkpoint lacks the tensor {missing}.") from None
            if tensor.shape != expected.shape:
                raise InputError(f"{self.path}: {name} has shape {list(tensor.shape)}, not {list(expected.shape)}.")
            if not tensor.isfinite().all():
                raise InputError(f"{self.path}: the tensor {name} contains NaN or infinity.")
            state_dict[name] = tensor.to(expected.dtype).contiguous()
        return state_dict

    def _get_tensor(self, name: str) -> Tensor:
        if name == "position.weight" and name not in self.tensors:
            gain, direction = self.tensors[name + "_g"].float(), self.tensors[name + "_v"].float()
            return gain * direction / direction.square().sum((0, 1), keepdim=True).sqrt()
        if name == "cls_token":
            return self.tensors[name].view(1, 1, -1)
        name = name.replace("attention.attention.", "attention.")  # torchaudio's WavLM nests and fuses these
        if "in_proj_" in name:
            return torch.cat([self.tensors[name.replace("in_proj_", f"{part}_proj.")] for part in "qkv"])
        return self.tensors[name]


def needs_transformers(source: str | Path, revision: str | None = None) -> bool:
    """Whether a directory or hub id has sharded weights, or a setting that `read_checkpoint` cannot load."""
    if Path(source).is_file() or not (config := _read_json(source, "config.json", revision)):
        return False
    if any(config.get(setting, values[0]) not in values for setting, values in _SUPPORTED_SETTINGS.items()):
        return True
    indices = (f"{name}.index.json" for name in _STANDARD_FILES)
    names = [name for pair in zip(_STANDARD_FILES, indices, strict=True) for name in pair]
    return fetch_file(source, *names, *_PUBLISHED_FILES, revision=revision).suffix == ".json"


def read_checkpoint(source: str | Path, filename: str | None, revision: str | None = None) -> Checkpoint:
    names = [filename] if filename else [*_STANDARD_FILES, *_PUBLISHED_FILES]
    path = Path(source) if Path(source).is_file() else fetch_file(source, *names, revision=revision)
    stored = _load_tensors(path)
    while nested := [key for key in _CONTAINER_KEYS if isinstance(stored.get(key), dict)]:
        stored = stored[nested[0]]
    prefixes = [name.partition(_FIRST_TENSOR)[0] for name in map(str, stored) if _FIRST_TENSOR in name]
    if not prefixes:
        raise InputError(f"{path}: not a HuBERT, wav2vec 2.0 or WavLM checkpoint (no {_FIRST_TENSOR}* in it).")
    tensors = {
        _rename_key(name.removeprefix(prefixes[0])): t for name, t in stored.items() if name.startswith(prefixes[0])
    }
    if prefixes[0].endswith("speech_model."):  # SD-HuBERT stores its CLS token outside the network
        token = prefixes[0].removesuffix("speech_model.") + "cls_token"
        if token not in stored:
            raise InputError(f"{path}: the checkpoint lacks the tensor {token!r}.")
        tensors["cls_token"] = stored[token].flatten()

    location, is_standard = path.parent if Path(source).exists() else source, path.name in _STANDARD_FILES
    config = _read_json(location, "config.json", revision) if is_standard else {}
    if is_standard and not config:
        raise InputError(f"{location}: config.json is missing.")
    try:
        architecture = _infer_architecture(tensors, config)
    except KeyError as missing:
        raise InputError(f"{path}: the checkpoint lacks the tensor {missing}.") from None
    if is_standard:
        _check_config_supported(config, path)
        # transformers stores do_normalize in either file, and its default is true.
        extractor = _read_json(location, "preprocessor_config.json", revision)
        extractor = extractor or _read_json(location, "processor_config.json", revision).get("feature_extractor", {})
        normalize = extractor.get("do_normalize", bool(extractor))
    else:  # these and the large models were trained on z-scored audio; VG-HuBERT and the base models were not
        normalize = architecture["family"] in ("sylber", "sd-hubert") or architecture["pre_norm"]
    return Checkpoint(path, tensors, architecture, normalize)


def _load_tensors(path: Path) -> dict[str, Any]:
    # VG-HuBERT checkpoints include a NumPy array of indices. Numeric arrays are safe to unpickle.
    rebuild = np.zeros(0).__reduce__()[0]
    safe_globals: list[Any] = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype]
    safe_globals += [type(np.dtype(kind)) for kind in ("i4", "i8", "f4", "f8")]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(safe_globals):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: corrupt, or it contains objects that need unpickling, which can run code. "
            "If you trust the file, save its tensors alone and load those."
        ) from error
    except (RuntimeError, EOFError, OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable checkpoint ({error}).") from error


def _read_json(location: str | Path, name: str, revision: str | None) -> dict[str, Any]:
    """Return `{}` if the file does not exist. A failed download raises an error."""
    try:
        return dict(json.loads(fetch_file(location, name, revision=revision).read_bytes()))
    except MissingFileError:
        return {}
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{location}: {name} is not valid JSON ({error}).") from error


def _rename_key(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name


def _check_config_supported(config: dict[str, Any], path: Path) -> None:
    for setting, values in _SUPPORTED_SETTINGS.items():
        if config.get(setting, values[0]) not in values:
            raise InputError(f"{path}: {setting} is {config[setting]!r}; supported are {values}.")


def _infer_architecture(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Any]:
    """Infer sizes from the tensors. Other options come from `config`, or default to the published models'."""

    def count_layers(prefix: str) -> int:
        indices = (int(name[len(prefix) :].split(".")[0]) for name in tensors if name.startswith(prefix))
        return 1 + max(indices, default=-1)

    names = ["first", *(f"rest.{index}" for index in range(count_layers("convolutions.rest.")))]
    shapes = [tensors[f"convolutions.{name}.conv.weight"].shape for name in names]
    width = len(tensors["projection.weight"])
    position = tensors["position.weight" if "position.weight" in tensors else "position.weight_v"]
    layer_norm = config.get("feat_extract_norm") == "layer" or "convolutions.rest.0.layer_norm.weight" in tensors
    blocks = config.get("num_hidden_layers", count_layers("blocks."))
    table = tensors.get("blocks.0.attention.rel_attn_embed.weight")
    relative = None
    if config.get("model_type") == "wavlm" or "blocks.0.attention.gru_rel_pos_const" in tensors:
        buckets = 320 if table is None else len(table)
        relative = {"num_buckets": buckets, "max_distance": config.get("max_bucket_distance", 800)}

    if "cls_token" in tensors:
        family = "sd-hubert" if tensors["cls_token"].dim() == 1 else "vg-hubert"
    elif relative:
        family = "wavlm"
    else:  # Sylber is a HuBERT state dict with nine blocks and no config
        family = config.get("model_type", "sylber" if count_layers("blocks.") == 9 else "hubert")
    return {
        "family": family,
        "convolutions": {
            "channels": [shape[0] for shape in shapes],
            "kernels": [shape[2] for shape in shapes],
            "strides": config.get("conv_stride", [5] + [2] * (len(shapes) - 1)),
            "bias": config.get("conv_bias", "convolutions.first.conv.bias" in tensors),
            "layer_norm": layer_norm,
        },
        "projection_norm": config.get("feat_proj_layer_norm", True),
        "width": width,
        "heads": config.get("num_attention_heads", max(width // 64, 1) if table is None else table.size(1)),
        "inner": len(tensors["blocks.0.feed_forward.intermediate_dense.weight"]),
        "blocks": blocks,
        "pre_norm": config.get("do_stable_layer_norm", layer_norm),
        "position_kernel": position.size(2),
        "position_groups": width // position.size(1),
        "relative_positions": relative,
        "cls_token": "cls_token" in tensors,
    }
