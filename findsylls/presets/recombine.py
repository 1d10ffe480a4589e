"""Stages by name, and the rules for combining them with each other and with presets."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from findsylls import SAMPLE_RATE, InputError, cues, poolers, segmenters
from findsylls.encoders import SpeechEncoder
from findsylls.features import MFCC
from findsylls.model.syllabifier import Syllabifier
from findsylls.presets.catalog import PRESETS
from findsylls.presets.frontends import CHECKPOINTS, ENVELOPES, build_frontend

CUES = {"cosine": cues.LocalCosine, "ssm": cues.FeatSSM, "cls": cues.CLSAttention, "norm": cues.FeatureNorm}
# These settings suit any trace in [0, 1], and any standardized features.
TRACE_SEGMENTERS = {
    "peaks": partial(segmenters.PeakDetect),
    "convex-hull": partial(segmenters.ConvexHull, depth=0.05),
    "prominence": partial(segmenters.BoundaryPeaks, prominence=0.1),
}
SEGMENTERS: dict[str, Any] = TRACE_SEGMENTERS | {
    "greedy-cosine": partial(segmenters.GreedyCosine, merge_threshold=0.2, norm_threshold=0.0),
    "mincut": partial(segmenters.MinCut),
    "least-squares": partial(segmenters.LeastSquares),
    "cls-threshold": partial(segmenters.CLSThreshold),
}
POOLERS = {
    "mean": poolers.MeanPooler,
    "max": poolers.MaxPooler,
    "median": poolers.MedianPooler,
    "onc": poolers.OnsetNucleusCoda,
}


def build_preset(
    name: str | None = None,
    encoder: str | Path | None = None,
    layer: int | None = None,
    cue: str | None = None,
    segmenter: str | None = None,
    pooler: str | None = None,
    features: str | Path | None = None,
    precision: str | None = None,
    revision: str | None = None,
) -> Syllabifier:
    """Build a preset, with any of its stages replaced by name. `findsylls presets` lists the names.

    Args:
        encoder: the frontend: an envelope, "mfcc", "log-mel", "sylber", "vg-hubert", "vg-hubert-word",
            or the hub id, directory or file of a speech encoder. For a preset that downloads one, a local copy.
        layer, precision: of that speech encoder, or else of the one that `features` names.
        revision: of the hub id in `features`, or in `encoder` when no preset is named.
        features: the pooler's input, named like `encoder`. The default is the frames of the preset's frontend,
            and MFCC for an envelope.
    """
    options: dict[str, Any] = {"layer": layer, "precision": precision, "revision": revision}
    options = {key: value for key, value in options.items() if value is not None}
    if name is None and encoder is not None:
        model, options = _compose_model(build_frontend(encoder, **options), encoder, cue, segmenter or "peaks"), {}
    else:
        constructor = _get_by_name(PRESETS, name or "tagger", "preset").constructor
        parameters = inspect.signature(constructor).parameters
        if encoder is not None and "encoder" not in parameters:
            raise InputError(
                f"The preset {name} has no encoder to replace. Drop the preset and choose a cue or segmenter, "
                "or use `features` to pool another encoder's frames over its syllables."
            )
        arguments = options | {"encoder": encoder, "embeddings": pooler is not None and features is None}
        arguments = {key: value for key, value in arguments.items() if key in parameters and value is not None}
        model = constructor(**arguments)
        options = {key: value for key, value in options.items() if key not in parameters}
        preset_encoder = parameters["encoder"].default if "encoder" in parameters else None
        model = _replace_stages(model, name or "tagger", preset_encoder, encoder, cue, segmenter)

    if features is not None:
        model = model.replace(features=build_frontend(features, **options), readout=None, pooler=None, codebook=None)
    elif options:
        raise InputError(f"{' and '.join(options)} would have no effect on this model.")
    if pooler is not None or features is not None:
        model = add_pooler(model.replace(codebook=None), pooler or "mean")
    return model.requires_grad_(False).eval()


def add_pooler(model: Syllabifier, pooler: str) -> Syllabifier:
    """Add a pooler by name. If the frontend is an envelope (one or two channels), the pooler reads MFCCs."""
    features = model.features
    if features is None:
        silence = torch.zeros(1, SAMPLE_RATE, device=model.device)
        with torch.no_grad():
            frames = model.frontend(silence, torch.tensor([SAMPLE_RATE], device=model.device))
        features = MFCC() if frames.values.size(2) <= 2 else None
    return model.replace(pooler=_get_by_name(POOLERS, pooler, "pooler")(), features=features)


def _replace_stages(
    model: Syllabifier, name: str, preset_encoder: Any, encoder: Any, cue: str | None, segmenter: str | None
) -> Syllabifier:
    """Return `model` itself if `cue`, `segmenter` and the encoder's family are the preset's, else compose a new one."""
    cue_stage = model.cue.then if isinstance(model.cue, cues.Channels) else model.cue
    preset_cue = next((key for key, kind in CUES.items() if isinstance(cue_stage, kind)), None)
    preset_segmenter = next((key for key in SEGMENTERS if isinstance(model.segmenter, SEGMENTERS[key].func)), None)
    same_stages = cue in (None, preset_cue) and segmenter in (None, preset_segmenter)
    if same_stages and (preset_encoder not in CHECKPOINTS or _get_family(model.frontend) == preset_encoder):
        return model
    if preset_encoder is None or preset_segmenter is None:
        raise InputError(f"The stages of the preset {name} are fixed; a cue or segmenter needs an encoder.")
    segmenter = segmenter or (preset_segmenter if cue is None or preset_segmenter in TRACE_SEGMENTERS else "peaks")
    cue = cue or (preset_cue if segmenter in TRACE_SEGMENTERS else None)
    return _compose_model(model.frontend, encoder, cue, segmenter)


def _compose_model(frontend: nn.Module, encoder: Any, cue: str | None, segmenter: str) -> Syllabifier:
    segmenter_stage, reads_trace = _get_by_name(SEGMENTERS, segmenter, "segmenter")(), segmenter in TRACE_SEGMENTERS
    if encoder in ENVELOPES:
        if cue or not reads_trace:
            raise InputError(f"{cue or segmenter} compares feature vectors, but {encoder} is a one-channel envelope.")
        return Syllabifier(frontend, segmenter_stage, cues.MinMax())
    if cue and not reads_trace:
        raise InputError(f"{segmenter} reads the features themselves, so it cannot follow the cue {cue}.")

    cue_stage: nn.Module | None = None
    if (cue or "norm", segmenter) == ("norm", "prominence"):
        cue_stage, segmenter_stage = cues.FeatureNorm("z-score"), segmenters.BoundaryPeaks()
    elif reads_trace:
        cue_stage = _get_by_name(CUES, cue or "cosine", "cue")()
    elif segmenter == "greedy-cosine" and _get_family(frontend) == "sylber":
        segmenter_stage = segmenters.GreedyCosine(merge_threshold=0.8, norm_threshold=2.6)
    elif segmenter != "cls-threshold":
        cue_stage = cues.Standardize()
    elif encoder == "vg-hubert-word":
        segmenter_stage = segmenters.CLSThreshold(quantile=0.7)  # as its authors recommend for that checkpoint

    uses_attention = cue == "cls" or segmenter == "cls-threshold"
    if not isinstance(frontend, SpeechEncoder):
        if uses_attention:
            raise InputError(f"CLS attention needs an encoder with a CLS token, such as VG-HuBERT; {encoder} has none.")
        return Syllabifier(frontend, segmenter_stage, cue_stage)
    frontend.set_attention_layer(frontend.layer if uses_attention else None)
    if not uses_attention and not frontend.second_layer:
        return Syllabifier(frontend, segmenter_stage, cue_stage)
    width = frontend.width
    end = 2 * width if frontend.second_layer else width
    first, last = (end, end + frontend.heads) if uses_attention else (0, width)
    return Syllabifier(
        frontend, segmenter_stage, cues.Channels(first, last, cue_stage), readout=cues.Channels(end - width, end)
    )


def _get_family(frontend: nn.Module) -> str | None:
    return frontend.architecture["family"] if isinstance(frontend, SpeechEncoder) else None


def _get_by_name[T](table: Mapping[str, T], name: str, kind: str) -> T:
    if name not in table:
        raise InputError(f"There is no {kind} {name!r}; choose from {', '.join(table)}.")
    return table[name]
