"""The name, constructor and metadata of every preset."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from findsylls.model.syllabifier import Syllabifier
from findsylls.presets import classical, published, trained


class Weights(StrEnum):
    """Where a preset's weights come from, as `findsylls presets` prints it."""

    NONE = "none"
    BUNDLED = "bundled"
    DOWNLOAD = "download"
    UNVERIFIED = "download; never run"  # tested only on random weights in the published layout


class Preset(NamedTuple):
    constructor: Callable[..., Syllabifier]
    description: str
    source: str
    weights: Weights


_TABLE_2 = "Vázquez Martínez, Table 2"

# Each row is a name, a constructor, a description and a source.
_ROWS: dict[Weights, list[tuple[str, Callable[..., Syllabifier], str, str]]] = {
    Weights.BUNDLED: [
        ("tagger", trained.tagger, "Small trained network; the default, in any language", "this package"),
    ],
    Weights.DOWNLOAD: [
        ("tagger-large", trained.tagger_large, "Trained head on Whisper's encoder; the most accurate", "this package"),
        ("units", trained.units, "The syllables of tagger-large, with learned embeddings and units", "this package"),
    ],
    Weights.NONE: [
        ("sbs", classical.sbs, "Band envelope at the local level, without pauses; the fastest", "after Liberman 2020"),
        ("theta", classical.theta, "Theta oscillator at the local level, without pauses", "after Räsänen et al. 2018"),
        ("paper-sbs", classical.paper_sbs, "Spectral band subtraction, peak detection", _TABLE_2),
        ("paper-theta", classical.paper_theta, "Theta oscillator, peak detection", _TABLE_2),
        ("paper-mermelstein", classical.paper_mermelstein, "Convex hull of loudness", "Mermelstein 1975"),
        ("paper-xie-niyogi", classical.paper_xie_niyogi, "Convex hull of periodic energy", "Xie and Niyogi 2006"),
        ("paper-zhang-glass", classical.paper_zhang_glass, "Rhythm-guided gammatone peaks", "Zhang and Glass 2009"),
        ("paper-de-jong-wempe", classical.paper_de_jong_wempe, "Voiced intensity peaks", "de Jong and Wempe 2009"),
    ],
    Weights.UNVERIFIED: [
        ("sylber", published.sylber, "Sylber with its greedy cosine merge", "Cho et al. 2024"),
        ("vg-hubert", published.vg_hubert, "VG-HuBERT with MinCut and merging", "Peng et al. 2023"),
        ("sd-hubert", published.sd_hubert, "SD-HuBERT with MinCut; needs a local checkpoint", "Cho et al. 2023"),
        ("s5-hubert", published.s5_hubert, "S5-HuBERT with MinCut and merging", "ryota-komatsu/s5-hubert"),
        ("zerosyl", published.zerosyl, "Peaks of WavLM Large's frame norm", "ZeroSyl"),
        ("paper-sylber", published.sylber, "Sylber, greedy cosine", _TABLE_2),
        ("paper-vg-hubert-mincut", published.paper_vg_hubert_mincut, "VG-HuBERT, MinCut", _TABLE_2),
        ("paper-vg-hubert-cls", published.paper_vg_hubert_cls, "VG-HuBERT, CLS threshold", _TABLE_2),
        ("paper-sylber-cosine-peaks", published.sylber_cosine_peaks, "Sylber, local cosine peaks", _TABLE_2),
        ("paper-vg-hubert-cosine-peaks", published.vg_hubert_cosine_peaks, "VG-HuBERT, local cosine peaks", _TABLE_2),
        ("paper-vg-hubert-cls-peaks", published.vg_hubert_cls_peaks, "VG-HuBERT, CLS attention peaks", _TABLE_2),
        ("paper-vg-hubert-ssm-peaks", published.vg_hubert_ssm_peaks, "VG-HuBERT, featSSM peaks", _TABLE_2),
        ("paper-sylber-ssm-peaks", published.sylber_ssm_peaks, "Sylber, featSSM peaks", _TABLE_2),
    ],
}
PRESETS = {row[0]: Preset(*row[1:], weights) for weights, rows in _ROWS.items() for row in rows}
