"""Syllabification of phones by the maximal onset principle."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

from findsylls.annotations.phones import Alphabet, Sonority, strip_phone_suffixes
from findsylls.io.tiers import Interval

_ENGLISH_ONSET = re.compile(
    "(p|t|k|b|d|g|f|th|sh)r|[pkbgfs]l|(t|k|d|g|s|th)w|(p|b|k|g|m|f|v|hh)y|s[ptkmnf]|s[ptk]r|s[pk][ly]|skw"
)
_MAX_ONSET_PHONES = 8


def derive_syllables(
    phones: Sequence[Interval], classes: Sequence[Sonority], words: Sequence[Interval], alphabet: Alphabet
) -> list[Interval]:
    """Apply maximal onset within each word. A word without a nucleus joins an adjacent syllable."""
    labels = [phone.label for phone in phones]
    word_starts = [word.start for word in words]
    word_ids = [bisect_right(word_starts, (phone.start + phone.end) / 2) for phone in phones]
    run_ids = list(accumulate((right.start - left.end > 1e-3 for left, right in pairwise(phones)), initial=0))

    syllables = []
    for _, run in groupby(range(len(phones)), run_ids.__getitem__):  # the phones between two pauses
        indices = list(run)
        nuclei = [index for index in indices if classes[index] == Sonority.NUCLEUS]
        boundaries = [indices[0]]
        for left, right in pairwise(nuclei):
            if word_ids[left] != word_ids[right]:
                boundaries.append(word_ids.index(word_ids[right], left))
            else:
                cluster = slice(left + 1, right)
                boundaries.append(right - _count_onset_phones(labels[cluster], classes[cluster], alphabet))
        for first, last in pairwise([*boundaries, indices[-1] + 1] if nuclei else []):
            syllables.append(Interval(phones[first].start, phones[last - 1].end, " ".join(labels[first:last])))
    return syllables


def _count_onset_phones(labels: Sequence[str], classes: Sequence[Sonority], alphabet: Alphabet) -> int:
    """The length of the longest legal onset at the end of a consonant cluster."""
    for first in range(max(len(labels) - _MAX_ONSET_PHONES, 0), len(labels)):
        if _is_english_onset(labels[first:]) if alphabet == Alphabet.ARPABET else _has_rising_sonority(classes[first:]):
            return len(labels) - first
    return 0


def _is_english_onset(labels: Sequence[str]) -> bool:
    phones: list[str] = []
    for phone in map(strip_phone_suffixes, labels):
        # TIMIT labels a stop as a closure and a release, and epenthetic silence in a cluster as `epi`.
        if phones and phones[-1].endswith("cl") and phone in (phones[-1][0], "ch", "jh"):
            phones.pop()
        if phone != "epi":
            phones.append(phone)
    phones = [phone.removesuffix("cl") for phone in phones]
    return phones != ["ng"] and (len(phones) == 1 or bool(_ENGLISH_ONSET.fullmatch("".join(phones))))


def _has_rising_sonority(classes: Sequence[Sonority]) -> bool:
    """Each step must rise to at least a liquid: `pl` and `nj` are onsets, `ks` and `tm` are not."""
    return all(left < right and right >= Sonority.LIQUID for left, right in pairwise(classes))
