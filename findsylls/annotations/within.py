"""Constraining predicted syllables to the utterances or words of a transcription."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from findsylls.annotations.intervals import (
    NO_INTERVALS,
    compute_union,
    get_bounds,
    get_durations,
    subtract_intervals,
)
from findsylls.annotations.labels import TierKind
from findsylls.annotations.speakers import (
    Speaker,
    are_different_speakers,
    crop_speakers,
    find_overlaps,
    find_unselected_overlaps,
    match_results_to_speakers,
)
from findsylls.io.results import PER_SYLLABLE_FIELDS, Result
from findsylls.io.tiers import Interval

_MIN_SYLLABLE_SECONDS = 0.045
_MIN_VOWEL_SECONDS = 0.03
_MIN_CONFIDENCE = 0.45  # for a syllable that a word with other candidates shares with its neighbour


def constrain_to_speakers(results: Sequence[Result], speakers: Sequence[Speaker], tile: bool = True) -> list[Result]:
    """One result for each speaker, with only the syllables inside their intervals. No syllable is in two results.

    Args:
        results: those of one recording: a single one, or one for each channel or syllable tier.
        speakers: from `speakers.read_speakers`, in the time of the file.
        tile: whether to divide each word entirely into syllables. False for syllables that a user annotated.
    """
    speakers = crop_speakers(speakers, results[0])
    indices = match_results_to_speakers(results, speakers)
    constrained, overlaps = [], []
    for speaker, index in zip(speakers, indices, strict=True):
        result = results[index]
        sharing = [other for other, other_index in zip(speakers, indices, strict=True) if other_index == index]
        overlaps.append(find_overlaps(speaker, sharing))
        if tile and speaker.kind in (TierKind.WORDS, TierKind.SYLLABLES):
            result = constrain_to_words(_select_speaker_syllables(result, speaker, sharing), speaker.intervals)
        else:
            result = constrain_to_utterances(result, speaker.intervals, overlaps[-1])
        # "Ana - words" names a speaker; "words" and "transcript" do not.
        is_named = len(speakers) > 1 or speaker.identity not in ("", speaker.tier_name.strip())
        constrained.append(result._replace(speaker=speaker.name if is_named else None))
    if seconds := get_durations(compute_union(overlaps)).sum():
        logging.getLogger("findsylls").warning(
            f"{results[0].file}: speakers overlap for {seconds:.2f} s. There, a syllable counts for one word at most, "
            "and for no utterance or turn."
        )
    if tile and (seconds := get_durations(compute_union(map(find_unselected_overlaps, speakers))).sum()):
        logging.getLogger("findsylls").warning(
            f"{results[0].file}: an unselected speaker overlaps for {seconds:.2f} s, and their syllables may be "
            "counted there. Select their tier too, unless this audio has only the selected speaker."
        )
    return constrained


def constrain_to_utterances(
    result: Result, utterances: Sequence[Interval], excluded: np.ndarray = NO_INTERVALS
) -> Result:
    """The syllables whose nucleus lies in an utterance and outside `excluded`, clipped to that part of it."""
    bounds = subtract_intervals(_get_disjoint_bounds(utterances), excluded)
    indices = _find_containing_intervals(bounds, result.times[:, 1])
    return _clip_syllables(result.select(indices >= 0), bounds[indices[indices >= 0]])


def constrain_to_words(result: Result, words: Sequence[Interval]) -> Result:
    """Tile each word with at least one syllable. The syllables get labels such as `telephone 2/3`."""
    bounds = _get_disjoint_bounds(words)
    nuclei = result.times[:, 1]
    selected, rows, labels = [], [], []
    candidates_by_word = _iter_candidates(result, bounds)
    for word, (word_start, word_end), candidates in zip(words, bounds.tolist(), candidates_by_word, strict=True):
        indices, edges = _find_edges(result.times, candidates, word_start, word_end)
        for number, (index, (start, end)) in enumerate(zip(indices, pairwise([*edges, word_end]), strict=True), 1):
            nucleus = nuclei[index] if candidates else start
            if candidates and result.vowels is not None and not start < nucleus < end:
                nucleus = round(result.vowels[index].clip(start, end).mean(), 4)
            rows.append([start, nucleus if start < nucleus < end else round((start + end) / 2, 4), end])
            labels.append(f"{word.label} {number}/{len(indices)}")
        selected += indices
    times = np.reshape(rows, (-1, 3))
    tiled = _append_placeholder(result).select(np.array(selected, int))
    return _clip_syllables(tiled._replace(times=times, labels=np.array(labels, object)), times[:, ::2])


def _select_speaker_syllables(result: Result, speaker: Speaker, speakers: Sequence[Speaker]) -> Result:
    """Drop the syllables whose nucleus lies in another speaker's word. If it lies in several, the longest has it."""
    candidates = [other for other in speakers if other is speaker or are_different_speakers(speaker, other)]
    durations = []
    for candidate in candidates:
        bounds = _get_disjoint_bounds(candidate.intervals)
        durations.append(np.append(get_durations(bounds), 0)[_find_containing_intervals(bounds, result.times[:, 1])])
    is_speaker = np.array([candidate is speaker for candidate in candidates])
    return result.select(is_speaker[np.argmax(durations, 0)] | ~np.any(durations, 0))


def _iter_candidates(result: Result, words: np.ndarray) -> Iterator[list[int]]:
    """The indices of each word's candidate syllables: those with their nucleus in it, or with part of their vowel."""
    starts, nuclei, ends = result.times.T
    word_indices = _find_containing_intervals(words, nuclei)
    ranges = zip(ends.searchsorted(words[:, 0]), starts.searchsorted(words[:, 1]), strict=True)
    for word_index, (first, last) in enumerate(ranges):
        mask = has_nucleus = word_indices[first:last] == word_index
        if result.vowels is not None:
            mask = mask | (get_durations(result.vowels[first:last].clip(*words[word_index])) > _MIN_VOWEL_SECONDS)
        if result.confidence is not None and mask.any():
            confidence = result.confidence[first:last]
            mask = has_nucleus | (mask & (confidence >= min(_MIN_CONFIDENCE, confidence[mask].max())))
        yield (first + np.flatnonzero(mask)).tolist()


def _find_edges(times: np.ndarray, candidates: list[int], start: float, end: float) -> tuple[list[int], list[float]]:
    """The syllables of the word from `start` to `end`, and their starts. The index -1 selects the placeholder row.

    A candidate whose nucleus is outside the word is dropped if its part of the word is too short for a syllable.
    """
    indices, edges = candidates[:1] or [-1], [start]
    for index in candidates[1:]:
        edge = round(float(times[indices[-1], 2] + times[index, 0]) / 2, 4)
        previous_minimum = _MIN_SYLLABLE_SECONDS if times[indices[-1], 1] < start else 0.0
        minimum = _MIN_SYLLABLE_SECONDS if times[index, 1] >= end else 0.0
        if edge <= edges[-1] + previous_minimum:
            indices[-1] = index
        elif edge < end - minimum:
            indices.append(index)
            edges.append(edge)
    return indices, edges


def _get_disjoint_bounds(intervals: Sequence[Interval]) -> np.ndarray:
    """Cut the union of the sorted `intervals` at their starts. They overlap if times were rounded, or are nested."""
    bounds = get_bounds(intervals)
    bounds[:, 1] = np.maximum.accumulate(bounds[:, 1])
    bounds[:-1, 1] = np.minimum(bounds[:-1, 1], bounds[1:, 0])
    return bounds


def _find_containing_intervals(bounds: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The index of the interval that contains each time, or -1."""
    indices = bounds[:, 0].searchsorted(times, "right") - 1
    return np.where((indices >= 0) & (times < np.append(bounds[:, 1], 0)[indices]), indices, -1)


def _append_placeholder(result: Result) -> Result:
    """Append a row for words without a predicted syllable: unit -1, and zeros in all other fields."""
    arrays: dict[str, Any] = {
        name: np.concatenate([array, np.full((1, *array.shape[1:]), -1 if name == "units" else 0, array.dtype)])
        for name in PER_SYLLABLE_FIELDS
        if (array := getattr(result, name)) is not None
    }
    return result._replace(**arrays)


def _clip_syllables(result: Result, limits: np.ndarray) -> Result:
    times = result.times.clip(limits[:, :1], limits[:, 1:])
    if result.vowels is None:
        return result._replace(times=times)
    start, nucleus, end = np.hsplit(times, 3)
    vowels = result.vowels.clip(start, end)
    # A clipped vowel that is empty or misses the nucleus becomes a minimal one around the nucleus.
    is_invalid = (vowels[:, :1] > nucleus) | (vowels[:, 1:] < nucleus) | (vowels[:, :1] == vowels[:, 1:])
    minimal = (nucleus + [-_MIN_VOWEL_SECONDS / 2, _MIN_VOWEL_SECONDS / 2]).round(4).clip(start, end)
    return result._replace(times=times, vowels=np.where(is_invalid, minimal, vowels))
