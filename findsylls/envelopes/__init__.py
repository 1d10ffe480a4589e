"""Differentiable front-ends: `(waveform, lengths) -> Frames`."""

from findsylls.envelopes.amplitude import RMS, Hilbert, Intensity, LowPass
from findsylls.envelopes.gammatone import Gammatone, GammatoneBank
from findsylls.envelopes.periodicity import Periodicity
from findsylls.envelopes.sbs import SBS
from findsylls.envelopes.stack import Stack
from findsylls.envelopes.theta import Theta

__all__ = [
    "RMS",
    "SBS",
    "Gammatone",
    "GammatoneBank",
    "Hilbert",
    "Intensity",
    "LowPass",
    "Periodicity",
    "Stack",
    "Theta",
]
