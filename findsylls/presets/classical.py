"""The presets that segment an envelope, and need no weights."""

from findsylls.cues import LocalLevel
from findsylls.envelopes import RMS, SBS, Gammatone, GammatoneBank, Intensity, Periodicity, Stack, Theta
from findsylls.model.syllabifier import Syllabifier
from findsylls.segmenters import ConvexHull, IntensityPeaks, PeakDetect, PeakFlanks, RhythmGuided


# recipes/envelopes/search.py tuned `sbs` and `theta`, except `memory` and `floor` (speech at about -80 dBFS).
def sbs() -> Syllabifier:
    return Syllabifier(
        frontend=SBS(low=290, high=1100, normalize=False),
        cue=LocalLevel(window=2.7, noise_margin=1.8, depth=0.33, fullness=0.23, exponent=0.59, floor=0.02, memory=0.1),
        segmenter=PeakFlanks(
            delta=0.021, min_height=0.22, fall=0.38, rise=0.046, balance=0.5, min_pause=0.1, onset=0.0, coda=0.03
        ),
    )


def theta() -> Syllabifier:
    bank = GammatoneBank(bands=12, low=140, high=2400)
    return Syllabifier(
        frontend=Theta(frequency=11.0, quality=0.71, strongest=8, stride=10, normalize=False, bank=bank),
        cue=LocalLevel(window=2.0, noise_margin=2.5, depth=0.44, fullness=0.31, exponent=0.61, floor=1e-5, memory=0.05),
        segmenter=PeakFlanks(
            delta=0.041,
            min_height=0.35,
            fall=0.42,
            rise=0.21,
            balance=0.24,
            shift=-0.0092,
            min_pause=0.11,
            onset=0.043,
            coda=0.014,
        ),
    )


def paper_sbs() -> Syllabifier:
    return Syllabifier(frontend=SBS(), segmenter=PeakDetect())


def paper_theta() -> Syllabifier:
    return Syllabifier(frontend=Theta(), segmenter=PeakDetect())


def paper_mermelstein() -> Syllabifier:
    return Syllabifier(
        frontend=RMS(window=640, hop=160, db=True), segmenter=ConvexHull(depth=2.0, floor=-25.0, margin=0.02)
    )


def paper_xie_niyogi() -> Syllabifier:
    return Syllabifier(
        frontend=Stack(RMS(window=400, hop=160, center=False, db=True), Periodicity()),
        segmenter=ConvexHull(depth=4.5, floor=-30.0, margin=0.0125),
    )


def paper_zhang_glass() -> Syllabifier:
    return Syllabifier(frontend=Stack(Gammatone(equalize=True), Periodicity()), segmenter=RhythmGuided())


def paper_de_jong_wempe() -> Syllabifier:
    voicing = Periodicity(window=1536, hop=320, shortest=36, longest=512)
    return Syllabifier(frontend=Stack(Intensity(), voicing), segmenter=IntensityPeaks())
