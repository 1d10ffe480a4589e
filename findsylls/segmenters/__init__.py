"""Segmenters: `Frames -> Syllables`."""

from findsylls.segmenters.greedy import GreedyCosine
from findsylls.segmenters.nuclei import IntensityPeaks, RhythmGuided
from findsylls.segmenters.partition import KnockoutMinCut, LeastSquares, MinCut
from findsylls.segmenters.peaks import PeakDetect, PeakFlanks
from findsylls.segmenters.thresholds import BoundaryPeaks, CLSThreshold, ConvexHull
from findsylls.tagger.decoder import TagDecoder

__all__ = [
    "BoundaryPeaks",
    "CLSThreshold",
    "ConvexHull",
    "GreedyCosine",
    "IntensityPeaks",
    "KnockoutMinCut",
    "LeastSquares",
    "MinCut",
    "PeakDetect",
    "PeakFlanks",
    "RhythmGuided",
    "TagDecoder",
]
