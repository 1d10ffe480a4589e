"""The module that composes the stages."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import findsylls
from findsylls import SAMPLE_RATE, InputError
from findsylls.ipa import decode_letters
from findsylls.model import serialization, validation
from findsylls.model.config import get_config, get_constructor_arguments, get_stage_class, get_stage_classes
from findsylls.model.declarations import Declarations, collect_declarations
from findsylls.model.fingerprint import check_fingerprints_match, compute_fingerprint
from findsylls.model.transformers_compat import TransformersCompatibleModule
from findsylls.tensors.batch import Frames, Syllables, clip_to_duration, replace_letters, replace_tokens

_EMBEDDING_STAGES = ("frontend", "features", "readout", "pooler", "codebook")


class Syllabifier(TransformersCompatibleModule):
    """Maps `(batch, time)` samples and `(batch,)` lengths to `Syllables`.

    ```text
    waveform ─ frontend ─┬─ cue ─ segmenter ─ pooler ─ codebook
                         └─ readout ───────────┘
    ```

    Any module with the right signature is a stage. `from_preset` builds the named methods.

    >>> from findsylls import load_audio
    >>> out = Syllabifier.from_preset()(load_audio("samples/speech.flac"))
    >>> out.start.shape, out.counts
    (torch.Size([1, 56]), tensor([56]))

    Args:
        frontend: `(waveform, lengths) -> Frames`, an envelope or an encoder.
        segmenter: `Frames -> Syllables`.
        cue: `Frames -> Frames`, between the two.
        pooler: `(Frames, Syllables) -> (batch, syllable, channel)`. It reads the frontend's frames.
        features: `(waveform, lengths) -> Frames`, for the pooler to read instead.
        readout: `Frames -> Frames`, applied to what the pooler reads.
        codebook: `Syllables -> Syllables`, adding units.
        context: seconds of audio after a nucleus that can change its syllable (twice as many before it).
            Long recordings and streams overlap their chunks by this much, so raise it for a wider receptive field.
        transcriber: `(Frames, Syllables) -> (batch, syllable, letter)` code points. It reads the frontend's frames.
    """

    streamable = True
    __jit_unused_properties__ = [
        "device",
        "context",
        "declarations",
        *TransformersCompatibleModule.__jit_unused_properties__,
    ]
    _anchor: Tensor

    def __init__(
        self,
        frontend: nn.Module,
        segmenter: nn.Module,
        cue: nn.Module | None = None,
        pooler: nn.Module | None = None,
        features: nn.Module | None = None,
        readout: nn.Module | None = None,
        codebook: nn.Module | None = None,
        context: float = 3.0,
        transcriber: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= context <= 600:
            raise ValueError(f"context={context} is outside the range 0 to 600 seconds.")
        self.frontend, self.cue, self.segmenter = frontend, cue, segmenter
        self.features, self.readout, self.pooler, self.codebook = features, readout, pooler, codebook
        self.transcriber = transcriber
        self.register_buffer("_anchor", torch.empty(0), persistent=False)  # the device of a model without parameters
        self.context_argument, self.sample_rate = context, SAMPLE_RATE
        _check_codebook(self._get_embedding_stages())
        self._prepare_for_transformers()

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), self._anchor).device

    @property
    def declarations(self) -> Declarations:
        return collect_declarations(self, self.context_argument)

    @property
    def context(self) -> float:
        """The most seconds of audio after a nucleus that can change its syllable, and so the most that a stream waits.

        It is the argument `context` or the stages' declared lookahead, if that is longer, plus an encoder's window.
        """
        declarations = self.declarations
        return declarations.lookahead + declarations.window_delay

    @context.setter
    def context(self, seconds: float) -> None:
        self.context_argument = seconds

    @staticmethod
    def from_preset(name: str | None = None, **changes: Any) -> "Syllabifier":
        """A named method, frozen and in eval mode. `findsylls.presets.build_preset` lists the `changes`."""
        with torch.device("cpu"):
            model = findsylls.presets.build_preset(name, **changes)  # a higher layer, imported lazily
        model._prepare_for_transformers()
        return model

    @classmethod
    def from_pretrained(
        cls, source: str | Path, stages: tuple[type[nn.Module], ...] = (), encoder: str | Path | None = None
    ) -> "Syllabifier":
        """Load a saved model from a directory or a hub id, frozen.

        Args:
            stages: the custom stage classes that the model uses.
            encoder: a local copy of the hub encoder that the model references, to avoid the download.
        """
        classes = get_stage_classes((cls, *stages))
        config = serialization.read_config(source, classes)
        if not issubclass(get_stage_class(config, classes), cls):
            raise InputError(f"{source} contains a {config['stage']}, not a Syllabifier.")
        # The constructor would check the codebook before the weights are loaded. Digests are not compared afterwards
        # either, since training or a cast may have changed the weights.
        codebook = config.get("codebook")
        fingerprint = codebook.get("source") if isinstance(codebook, dict) else None
        if isinstance(codebook, dict) and fingerprint is not None:
            codebook["source"] = None
        model = serialization.load_module(source, config, classes, encoder)
        if fingerprint is not None:
            model.codebook.source = fingerprint
            _check_codebook(model._get_embedding_stages(), ignore=("weights", "precision", "origin"))
        model._prepare_for_transformers()
        return model

    def save_pretrained(self, folder: str | Path) -> None:
        """Write `config.json` and `model.safetensors`. An unmodified hub encoder is referenced, not copied."""
        config = get_config(self)
        if getattr(self.codebook, "source", None) is not None:
            config["codebook"]["source"] = self.get_embedding_source()
        serialization.save_module(self, folder, config)

    def replace(self, **stages: Any) -> "Syllabifier":
        """Return a new model with the given stages or arguments. Its other stages are shared with this one."""
        arguments = get_constructor_arguments(self) | stages
        if stages.keys().isdisjoint(_EMBEDDING_STAGES):  # the embeddings are unchanged, so skip the codebook check
            codebook = arguments.pop("codebook")
            nn.Module.__setattr__(model := Syllabifier(**arguments), "codebook", codebook)
        else:
            model = Syllabifier(**arguments)
        model.training = self.training
        return model.to(self.device)

    def get_embedding_source(self) -> dict[str, Any]:
        """Return the fingerprints of the stages that compute the embeddings. A codebook stores them."""
        return _compute_embedding_source(self._get_embedding_stages())

    def decode_units(self, unit_ids: Tensor | Sequence[int]) -> list[str]:
        """The IPA transcription of each id in a one-dimensional tensor, array or list."""
        letters = getattr(self.codebook, "letters", None)
        if letters is None:
            raise InputError("decode_units needs a model whose codebook is a TranscribedCodebook.")
        ids = torch.as_tensor(unit_ids).cpu()
        if ids.dim() != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
            raise InputError(f"unit_ids must be one-dimensional integers, not {ids.dtype} of shape {list(ids.shape)}.")
        ids = ids.long()
        if len(invalid := ids[(ids < 0) | (ids >= len(letters))]):
            raise InputError(f"unit_ids contains {int(invalid[0])}, outside the range 0 to {len(letters) - 1}.")
        return decode_letters(letters[ids].tolist())

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = hasattr(self, "sample_rate")
        if is_built and name in _EMBEDDING_STAGES:
            _check_codebook(self._get_embedding_stages() | {name: value})
        super().__setattr__(name, value)
        if is_built and isinstance(value, nn.Module):
            self._prepare_for_transformers()

    def _get_embedding_stages(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _EMBEDDING_STAGES}

    def forward(self, waveform: Tensor, lengths: Tensor | None = None, sample_rate: int = SAMPLE_RATE) -> Syllables:
        """Syllabify float samples: `(batch, time)` with optional `lengths` in samples, or `(time,)`.

        Audio at another `sample_rate` than 16 kHz is resampled on its device. Times are always in seconds.
        """
        if not torch.jit.is_scripting():
            if torch.compiler.is_dynamo_compiling():  # data-dependent shapes would cause recompilation
                return torch.compiler.disable(self.forward)(waveform, lengths, sample_rate)
            waveform, lengths = validation.convert_to_tensors(waveform, lengths)
            sample_rate = int(sample_rate)
        waveform, lengths = validation.validate_batch(waveform, lengths)
        duration = lengths / sample_rate
        if sample_rate != self.sample_rate:
            waveform, lengths = validation.resample(waveform, lengths, sample_rate, self.sample_rate)

        frames = self.frontend(waveform, lengths)
        syllables = clip_to_duration(self._run_segmenter(frames if self.cue is None else self.cue(frames)), duration)
        if self.transcriber is not None:
            syllables = replace_letters(syllables, self.transcriber(frames, syllables))
        if self.pooler is not None and self.features is not None:
            frames = self.features(waveform, lengths)
        return self.add_tokens(frames, syllables)

    def add_tokens(self, frames: Frames, syllables: Syllables) -> Syllables:
        """Run the readout, pooler and codebook, where present, to add embeddings and units to `syllables`."""
        if self.pooler is not None:
            if self.readout is not None:
                frames = self.readout(frames)
            syllables = replace_tokens(syllables, self.pooler(frames, syllables), None)
        if self.codebook is not None:
            syllables = self.codebook(syllables)
        return syllables

    def _run_segmenter(self, frames: Frames) -> Syllables:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact test)
            frozen = not frames.values.requires_grad and next(self.segmenter.parameters(), None) is None
            if frozen and not torch.compiler.is_compiling():
                # A segmenter runs hundreds of small operations, whose overhead is lower in inference mode.
                with torch.inference_mode():
                    syllables = self.segmenter(frames)
                confidence = None if syllables.confidence is None else syllables.confidence.clone()
                # clip_to_duration copies the times
                return syllables._replace(counts=syllables.counts.clone(), confidence=confidence)
        return self.segmenter(frames)


def _compute_embedding_source(stages: dict[str, Any]) -> dict[str, Any]:
    stages = stages | {"features": stages["features"] or stages["frontend"]}
    return {
        role: compute_fingerprint(stages[role])
        for role in ("features", "readout", "pooler")
        if stages[role] is not None
    }


def _check_codebook(stages: dict[str, Any], ignore: Collection[str] = ()) -> None:
    if stages["codebook"] is not None and stages["pooler"] is None:
        raise ValueError("A codebook needs a pooler, which computes its input embeddings.")
    source = getattr(stages["codebook"], "source", None)
    if source is not None:
        current = _compute_embedding_source(stages)
        check_fingerprints_match(source, current, "The codebook was fitted on other embeddings", ignore)
