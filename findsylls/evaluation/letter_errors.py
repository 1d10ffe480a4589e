"""Letter error rate: the edit distance between predicted and reference IPA, divided by the reference length."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from rapidfuzz.distance import Levenshtein

from findsylls import InputError
from findsylls.annotations.transcription import convert_to_letters, detect_transcription_alphabet
from findsylls.evaluation.references import Reference
from findsylls.io.tiers import Interval

RATE_NAMES = ("letter_error_rate", "unit_letter_error_rate")


def transcribe_references(references: Sequence[Reference]) -> list[str | InputError]:
    """The normalized letters of each reference, from its syllable labels or else its phones; or why it has none.

    The references must share their labelling conventions: the alphabet is detected from all of them together.
    """
    from_syllables = _transcribe_level([reference.syllables or () for reference in references], is_phone_tier=False)
    from_phones = _transcribe_level([reference.phones for reference in references], is_phone_tier=True)
    return [
        phones if reference.phones and isinstance(syllables, InputError) else syllables
        for reference, syllables, phones in zip(references, from_syllables, from_phones, strict=True)
    ]


def count_letter_errors(ipa: Sequence[str], is_annotated: np.ndarray, expected: str) -> tuple[int, int]:
    """The edit distance between the `ipa` of the annotated syllables and `expected`, and the length of `expected`."""
    predicted = convert_to_letters(list(compress(ipa, is_annotated)))
    return Levenshtein.distance(predicted, expected), len(expected)


def _transcribe_level(tiers: Sequence[Sequence[Interval]], is_phone_tier: bool) -> list[str | InputError]:
    labels = [[interval.label for interval in intervals] for intervals in tiers]
    try:
        alphabet = detect_transcription_alphabet(set().union(*labels), is_phone_tier)
    except InputError as error:
        return [error] * len(tiers)
    transcriptions: list[str | InputError] = []
    for tier_labels in labels:
        try:
            transcriptions.append(convert_to_letters(tier_labels, alphabet))
        except InputError as error:
            transcriptions.append(error)
    return transcriptions
