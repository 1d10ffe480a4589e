"""Presets on third-party encoders. `encoder` may be a local copy of the published checkpoint."""

from functools import partial
from pathlib import Path

from torch import nn

from findsylls.cues import Channels, CLSAttention, FeatSSM, FeatureNorm, LocalCosine
from findsylls.model.syllabifier import Syllabifier
from findsylls.presets.frontends import build_frontend
from findsylls.segmenters import BoundaryPeaks, GreedyCosine, KnockoutMinCut, MinCut, PeakDetect

Source = str | Path


def sylber(encoder: Source = "sylber", layer: int = 9, precision: str | None = None) -> Syllabifier:
    frontend = build_frontend(encoder, layer, precision, published="sylber")
    return Syllabifier(frontend, GreedyCosine(merge_threshold=0.8, norm_threshold=2.6))


def vg_hubert(encoder: Source = "vg-hubert", layer: int = 9, precision: str | None = None) -> Syllabifier:
    frontend = build_frontend(encoder, layer, precision, published="vg-hubert")
    segmenter = MinCut(seconds_per_syllable=0.2, merge_threshold=0.3, min_frames=1, max_frames=150, margin=0.005)
    return Syllabifier(frontend, segmenter)


def sd_hubert(encoder: Source = "sd-hubert", layer: int = 9, precision: str | None = None) -> Syllabifier:
    frontend = build_frontend(encoder, layer, precision, published="sd-hubert", second_layer=11)
    segmenter = KnockoutMinCut(norm_threshold=2.0, seconds_per_syllable=0.2, merge_threshold=0.3)
    return Syllabifier(frontend, segmenter, readout=Channels(0, frontend.width))


def s5_hubert(encoder: Source = "ryota-komatsu/s5-hubert", layer: int = 8, precision: str | None = None) -> Syllabifier:
    frontend = build_frontend(encoder, layer, precision, normalize=False)
    return Syllabifier(frontend, MinCut(seconds_per_syllable=0.15, merge_threshold=0.7, min_frames=3, max_frames=35))


def zerosyl(
    encoder: Source = "microsoft/wavlm-large", layer: int = 13, precision: str | None = None, embeddings: bool = False
) -> Syllabifier:
    """The embeddings come from block 22, so blocks after `layer` are built only if `embeddings` is true."""
    second_layer = 22 if embeddings else None
    frontend = build_frontend(encoder, layer, precision, second_layer=second_layer, normalize=True, margin=40)
    cue, peaks = FeatureNorm(scale="z-score", smoothing=3), BoundaryPeaks(prominence=0.45)
    if not embeddings:
        return Syllabifier(frontend, peaks, cue)
    width = frontend.width
    return Syllabifier(frontend, peaks, Channels(0, width, cue), readout=Channels(width, 2 * width))


def paper_vg_hubert_mincut(encoder: Source = "vg-hubert", layer: int = 9, precision: str | None = None) -> Syllabifier:
    frontend = build_frontend(encoder, layer, precision, published="vg-hubert")
    return Syllabifier(frontend, MinCut(seconds_per_syllable=0.22, merge_threshold=None, cosine=True, round_up=False))


def paper_vg_hubert_cls(encoder: Source = "vg-hubert", layer: int = 9, precision: str | None = None) -> Syllabifier:
    peaks = BoundaryPeaks(prominence=0.0, height=0.1, edge_nucleus=True)
    return vg_hubert_cls_peaks(encoder, layer, precision).replace(segmenter=peaks)


def vg_hubert_cls_peaks(encoder: Source = "vg-hubert", layer: int = 9, precision: str | None = None) -> Syllabifier:
    frontend = build_frontend(encoder, layer, precision, published="vg-hubert", attention_layer=layer)
    attention = Channels(frontend.width, frontend.width + frontend.heads, CLSAttention())
    return Syllabifier(frontend, PeakDetect(), attention, readout=Channels(0, frontend.width))


def _build_cue_peaks(
    family: str, cue: type[nn.Module], encoder: Source, layer: int = 9, precision: str | None = None
) -> Syllabifier:
    return Syllabifier(build_frontend(encoder, layer, precision, published=family), PeakDetect(), cue())


sylber_cosine_peaks = partial(_build_cue_peaks, "sylber", LocalCosine, encoder="sylber")
sylber_ssm_peaks = partial(_build_cue_peaks, "sylber", FeatSSM, encoder="sylber")
vg_hubert_cosine_peaks = partial(_build_cue_peaks, "vg-hubert", LocalCosine, encoder="vg-hubert")
vg_hubert_ssm_peaks = partial(_build_cue_peaks, "vg-hubert", FeatSSM, encoder="vg-hubert")
