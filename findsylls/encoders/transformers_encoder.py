"""Any speech model of transformers as a stage. transformers is imported lazily."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from findsylls import SAMPLE_RATE, InputError, padded
from findsylls.encoders.whisper import Whisper
from findsylls.encoders.windows import WindowedEncoder
from findsylls.io.download import fetch_model
from findsylls.tensors.digest import compute_digest
from findsylls.tensors.precision import get_dtype


class TransformersEncoder(WindowedEncoder):
    """Concatenated blocks of a transformers model: `(batch, time) -> Frames` of `len(layers) * width` channels.

    Blocks past the last one read are never built. Whisper runs on whole padded batches, and can be scripted and
    exported. Other models run item by item, since many of them let padding change their result.

    Args:
        config: the model's configuration, as `from_pretrained` reads it.
        layers: the blocks to read, counting from 1. Later blocks are more lexical, and earlier ones more acoustic.
        extractor: the settings of the model's feature extractor. Whisper needs none.
        grid: the first frame's size and the hop, in samples.
        normalize: remove the DC offset and normalize Whisper's log-mel level. If false, use its published features.
        window: longer items are encoded in overlapping windows of this many seconds; at most 30 for Whisper.
        precision: "float32", "bfloat16" or "float16", for the weights. Frames are float32.
        origin: the hub id, commit and digest of the weights. While they are unchanged, a saved model
            references them instead of storing a copy.
    """

    __jit_ignored_attributes__ = ["config", "extractor", "origin"]

    def __init__(
        self,
        config: dict[str, Any],
        layers: Sequence[int],
        extractor: dict[str, Any] | None = None,
        grid: Sequence[int] = (1, 320),
        normalize: bool = True,
        window: float = 12.0,
        precision: str = "float32",
        origin: dict[str, str] | None = None,
    ) -> None:
        is_whisper = config["model_type"] == "whisper"
        super().__init__(window, grid[0], grid[1], 0.0 if is_whisper else grid[0] / 2 / SAMPLE_RATE)
        self.config, self.layers, self.extractor, self.grid = config, list(layers), extractor, list(grid)
        self.normalize, self.precision, self.origin = normalize, precision, origin
        if is_whisper and self.window_frames > config.get("max_source_positions", 1500):
            raise InputError(f"Whisper's position table is too short for window={window} seconds.")
        # Whisper has no non-persistent buffers, so random initialization can be skipped.
        with _isolate_transformers(), torch.device("meta" if is_whisper else "cpu"):
            model = _get_model_class(config)._from_config(_truncate_config(config, self.layers))
        self.width = model.config.hidden_size
        self.network = self._wrap_model(model.to_empty(device="cpu") if is_whisper else model)

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path | nn.Module,
        layers: int | Sequence[int] | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> "TransformersEncoder":
        """Load a hub id (at `revision`) or a directory, or copy a loaded model; the result is frozen.

        By default the last block is read. For a loaded model other than Whisper that did not come from a hub id or
        a directory, pass its feature extractor's `to_dict()` as `extractor`.
        """
        import transformers

        if isinstance(source, nn.Module):
            loaded: Any = source
            hf_config, location, commit = loaded.config, loaded.config.name_or_path, None
        else:
            location, commit = fetch_model(source, revision)
            with _wrap_load_errors(source):
                hf_config = transformers.AutoConfig.from_pretrained(location)
        config = _filter_config(hf_config.to_diff_dict())
        layers = [layers] if isinstance(layers, int) else list(layers or [hf_config.num_hidden_layers])
        if isinstance(source, nn.Module):
            model = loaded.base_model.encoder if _is_whisper_with_decoder(loaded) else loaded.base_model
        else:
            model = _load_model(location, config, layers, source)
        if config["model_type"] != "whisper":
            if "extractor" not in options:
                with _wrap_load_errors(location or "the model"):
                    extractor = transformers.AutoFeatureExtractor.from_pretrained(location)
                options["extractor"] = _filter_config(extractor.to_dict())
            options["grid"] = _PerItemEncoder(model, layers, options["extractor"]).measure_framing()
        encoder = cls(config, layers, **options)
        encoder._copy_weights(model)
        if commit:
            digest = compute_digest(encoder.state_dict())
            encoder.origin = {"source": str(source), "revision": commit, "weights": digest}
        return encoder.requires_grad_(False).eval()

    def has_published_weights(self) -> bool:
        if self.origin is None or {weight.dtype for weight in self.parameters()} != {get_dtype(self.precision)}:
            return False
        return self.origin.get("weights") == compute_digest(self.state_dict())

    def load_published_weights(self, copy: str | Path | None = None) -> dict[str, Tensor]:
        """The state dict that `origin` references, from the hub or from a local `copy`."""
        if self.origin is None:
            raise InputError("The saved model lacks its encoder's weights.")
        source = copy or self.origin["source"]
        model = _load_model(fetch_model(source, self.origin["revision"])[0], self.config, self.layers, source)
        tensors = self._wrap_model(model).state_dict(prefix="network.")
        if compute_digest(tensors) != self.origin["weights"]:
            raise InputError(f"{source}: these are not the weights of {self.origin['source']} that the model needs.")
        return tensors

    def set_precision(self, precision: str) -> None:
        """Cast the network's weights, and nothing else, in place."""
        origin = self.origin if self.has_published_weights() else None
        self._get_weight_module().to(get_dtype(precision))
        self.precision, self.origin = precision, origin and origin | {"weights": compute_digest(self.state_dict())}

    def encode(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        # Digital silence gives zeros, not the response to the position embeddings.
        return self.network(waveform, lengths) * padded.is_nonconstant(waveform, lengths)[:, None, None]

    def _wrap_model(self, model: Any) -> nn.Module:
        model = model.to(get_dtype(self.precision)).eval()
        if self.extractor is not None:
            return _PerItemEncoder(model, self.layers, self.extractor, self.size, self.hop)
        return Whisper(model, self.layers, max(self.layers) == _get_depth(self.config), self.normalize)

    def _get_weight_module(self) -> Any:
        return self.network.blocks if self.extractor is None else self.network.model

    def _copy_weights(self, model: Any) -> None:
        target, tensors = self._get_weight_module(), model.state_dict()
        target.load_state_dict({name: tensors[name] for name in target.state_dict()})


class _PerItemEncoder(nn.Module):
    def __init__(self, model: Any, layers: list[int], extractor: dict[str, Any], size: int = 0, hop: int = 0) -> None:
        import transformers

        super().__init__()
        self.model, self.layers, self.size, self.hop = model, layers, size, hop
        self.extract = getattr(transformers, extractor["feature_extractor_type"]).from_dict(dict(extractor))
        if self.extract.sampling_rate != SAMPLE_RATE:
            raise InputError(
                f"Unsupported feature extractor: sampling_rate={self.extract.sampling_rate}, expected 16000."
            )

    def forward(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        rows = [self._encode_item(row[: max(n, self.size)]) for row, n in zip(waveform, lengths.tolist(), strict=True)]
        total = (waveform.size(1) - self.size) // self.hop + 1
        return padded.pad_to_length(pad_sequence(rows, batch_first=True), total)[:, :total]

    def measure_framing(self) -> list[int]:
        """Measure the first frame's size and the hop by bisection, since configs have no common key for strides."""
        noise = torch.randn(48_000, generator=torch.Generator().manual_seed(0)) / 10

        @torch.no_grad()
        def count_frames(samples: int) -> int:
            return len(self._encode_item(noise[:samples]))

        def find_min_samples(frames: int, low: int, high: int) -> int:
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if count_frames(middle) >= frames else (middle, high)
            return high

        frames = count_frames(4000) + 1
        step = find_min_samples(frames, 4000, 8000)
        hop = find_min_samples(frames + 1, step, step + 4000) - step
        size = step - (frames - 1) * hop
        if size < 1 or count_frames(len(noise)) != (len(noise) - size) // hop + 1:
            raise InputError(f"{type(self.model).__name__} does not have a constant frame rate.")
        return [size, hop]

    def _encode_item(self, samples: Tensor) -> Tensor:
        # Spectral extractors divide by each band's standard deviation, which needs several frames.
        name = self.model.main_input_name
        samples = samples if name == "input_values" else padded.pad_to_length(samples[None], 800)[0]
        inputs = self.extract(samples.detach().cpu().numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        arguments = {name: inputs[name].to(self.model.device, self.model.dtype)}
        if "attention_mask" in inputs and not inputs["attention_mask"].all():  # Wav2Vec2-BERT pads to pairs of frames
            arguments["attention_mask"] = inputs["attention_mask"].to(self.model.device)
        out = self.model(**arguments, output_hidden_states=True)
        return torch.cat([out.hidden_states[number][0].float() for number in self.layers], 1)

    def __prepare_scriptable__(self) -> None:
        raise InputError(f"transformers' {type(self.model).__name__} cannot be exported; only Whisper can.")


def _is_whisper_with_decoder(model: Any) -> bool:
    return model.config.model_type == "whisper" and hasattr(model.base_model, "encoder")


def _filter_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that depend on the transformers version, or that only a text decoder uses."""
    dropped = ("transformers_version", "architectures", "dtype", "torch_dtype", "processor_class")
    return {
        key: value
        for key, value in settings.items()
        if key not in dropped and not key.startswith("_") and not key.endswith(("_tokens", "_ids"))
    }


def _build_hf_config(config: dict[str, Any]) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(**config)


def _get_depth(config: dict[str, Any]) -> int:
    return _build_hf_config(config).num_hidden_layers


def _truncate_config(config: dict[str, Any], layers: list[int]) -> Any:
    """Return a config with only the blocks that `layers` needs, and without LayerDrop or SpecAugment."""
    hf_config = _build_hf_config(config)
    if not layers or not 1 <= min(layers) <= max(layers) <= hf_config.num_hidden_layers:
        raise InputError(f"This encoder's layers are 1 to {hf_config.num_hidden_layers}, not {layers}.")
    # Some models normalize their last block's output, so they need one more block than is read.
    extra_blocks = getattr(hf_config, "do_stable_layer_norm", False) or hasattr(hf_config, "position_embeddings_type")
    hf_config.num_hidden_layers = min(max(layers) + extra_blocks, hf_config.num_hidden_layers)
    hf_config.layerdrop, hf_config.apply_spec_augment, hf_config.mask_time_prob = 0.0, False, 0.0
    return hf_config


def _get_model_class(config: dict[str, Any]) -> Any:
    import transformers
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    if config["model_type"] == "whisper":
        return WhisperEncoder
    model_class: Any = transformers.MODEL_MAPPING[type(_build_hf_config(config))]
    if model_class.main_input_name not in ("input_values", "input_features") or config.get("is_encoder_decoder"):
        raise InputError(f"{model_class.__name__} is not a speech encoder.")
    return model_class


def _load_model(directory: str | Path, config: dict[str, Any], layers: list[int], name: object) -> Any:
    key_mapping = {r"^(model\.)?encoder\.": ""} if config["model_type"] == "whisper" else None
    with _wrap_load_errors(name), _isolate_transformers():
        hf_config = _truncate_config(config, layers)
        model, report = _get_model_class(config).from_pretrained(
            directory, config=hf_config, dtype=torch.float32, key_mapping=key_mapping, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"{name}: the checkpoint lacks the tensor {min(report['missing_keys'])}.")
    if not all(tensor.isfinite().all() for tensor in model.parameters()):
        raise InputError(f"{name}: its weights contain NaN or infinity.")
    return model


@contextmanager
def _wrap_load_errors(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers propagates its parsers' exceptions
        raise InputError(f"{name}: transformers cannot load it ({str(error).splitlines()[0]}).") from error


@contextmanager
def _isolate_transformers() -> Iterator[None]:
    """Suppress progress bars and the warning about the blocks dropped on purpose, and restore the RNG state."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
