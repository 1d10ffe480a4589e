"""Frame-level training targets from a reference annotation."""

import numpy as np

from findsylls.annotations.intervals import contains_times, get_bounds
from findsylls.annotations.phones import Sonority
from findsylls.evaluation.references import Reference

# A cue predicts the first three or four tracks. The others, the phone boundary and one for each class of consonant,
# are auxiliary targets.
NUCLEUS, BOUNDARY, SPEECH, VOWEL, PHONE_BOUNDARY = range(5)
TRACK_COUNT = PHONE_BOUNDARY + len(Sonority)

_MIN_WIDTH, _MAX_WIDTH = 0.022, 0.05  # standard deviations of a peak, in seconds


def compute_tracks(reference: Reference, times: np.ndarray) -> np.ndarray:
    """(time, track) targets from 0 to 1, and NaN where the annotation does not determine them."""
    tracks = np.full((len(times), TRACK_COUNT), np.nan, np.float32)
    if reference.nuclei is not None:
        vowels = get_bounds(reference.nuclei)
        durations = np.ptp(vowels, axis=1)
        widths = (durations / 4).clip(_MIN_WIDTH, _MAX_WIDTH)
        # The centre of a long vowel lies outside the receptive field, so its peak has a flat top.
        tracks[:, NUCLEUS] = _compute_peaks(times, vowels.mean(1), widths, (durations / 2 - 2 * widths).clip(min=0))
        if durations.all():  # point annotations do not give a vowel's edges
            tracks[:, VOWEL] = contains_times(vowels, times)
    if reference.syllables is not None:
        syllables = get_bounds(reference.syllables)
        tracks[:, BOUNDARY] = _compute_peaks(times, syllables.ravel(), _MIN_WIDTH)
        tracks[:, SPEECH] = contains_times(syllables, times)
    if reference.phones:
        phones, classes = get_bounds(reference.phones), np.array(reference.classes)
        tracks[:, PHONE_BOUNDARY] = _compute_peaks(times, phones.ravel(), 0.012)
        for sonority in range(1, Sonority.NUCLEUS):
            tracks[:, PHONE_BOUNDARY + sonority] = contains_times(phones[classes == sonority], times)
    tracks[contains_times(reference.skipped, times)] = np.nan
    return tracks


def _compute_peaks(
    times: np.ndarray, centres: np.ndarray, widths: np.ndarray | float, plateaus: np.ndarray | float = 0.0
) -> np.ndarray:
    """A Gaussian of height 1 at each of the sorted `centres`, flat for `plateaus` seconds to each side."""
    if not len(centres):
        return np.zeros_like(times)
    nearest = (centres.searchsorted(times) + np.array([[-1], [0]])).clip(0, len(centres) - 1)
    distances = np.abs(times - centres[nearest]) - np.broadcast_to(plateaus, centres.shape)[nearest]
    scaled = distances.clip(min=0) / np.broadcast_to(widths, centres.shape)[nearest]
    return np.exp(-0.5 * scaled.min(0) ** 2)
